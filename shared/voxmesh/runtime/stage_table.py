"""The table in which the stages of one machine tell each other what they are running."""

import mmap
import zlib

NUM_SLOTS = 64  # a row for each stage's replica, and one for the gateway
BUSY, PRIORITY, HANDOFF_UNTIL, DEVICE, POSITION = COLUMNS = range(5)
SLOT_BYTES = 8 * len(COLUMNS)
TABLE_BYTES = NUM_SLOTS * SLOT_BYTES


class StageTable:
    """Shared memory: an unnamed file that each process inherits from the launcher. Without a launcher it is private.

    Each stage writes its own row, and the launcher zeroes the row of one that has died.
    """

    def __init__(self, fd: int = -1) -> None:
        cells = memoryview(mmap.mmap(fd, TABLE_BYTES)).cast("d")
        self.busy = cells[BUSY :: len(COLUMNS)]  # 1 while the stage computes on the CPU's cores
        self.priority = cells[PRIORITY :: len(COLUMNS)]  # the highest of its steps in flight, or 0 when idle
        self.handoff_until = cells[HANDOFF_UNTIL :: len(COLUMNS)]  # see `StepQueue.hand_off`
        self.device = cells[DEVICE :: len(COLUMNS)]  # see `device_number`
        self.position = cells[POSITION :: len(COLUMNS)]  # in the pipeline, from 1


def device_number(device: str) -> int:
    return 1 + zlib.crc32(device.encode())
