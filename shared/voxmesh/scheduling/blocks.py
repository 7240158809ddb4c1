"""Accounting for the paged KV cache, with reuse of shared prefixes."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

BLOCK_TOKENS = 16


def block_digest(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Hash a full block's tokens and, through `parent`, all the tokens before it."""
    return hashlib.blake2b(parent + array("q", tokens).tobytes(), digest_size=16).digest()


class BlockPool:
    """A block is held, by one sequence or several, or free. A free block may still be cached."""

    def __init__(self, num_blocks: int) -> None:
        self.size = num_blocks
        self._ref_counts = [0] * num_blocks
        # Free blocks are kept in the order of eviction: uncached ones, then cached ones from the least recently used.
        self._free = OrderedDict.fromkeys(range(num_blocks))
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    def find(self, digest: bytes) -> int | None:
        return self._by_digest.get(digest)

    def count_free(self, blocks: Iterable[int]) -> int:
        return sum(block in self._free for block in blocks)

    def acquire(self, block: int) -> None:
        self._free.pop(block, None)
        self._ref_counts[block] += 1

    def allocate(self) -> int:
        block = next(iter(self._free))
        if block in self._digests:
            del self._by_digest[self._digests.pop(block)]
        self.acquire(block)
        return block

    def publish(self, block: int, digest: bytes) -> None:
        """Offer a full block, whose contents are final, to later sequences."""
        if digest not in self._by_digest:
            self._by_digest[digest] = block
            self._digests[block] = digest

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # This order evicts a prefix from its end.
            self._ref_counts[block] -= 1
            assert self._ref_counts[block] >= 0, "a block was released twice"
            if self._ref_counts[block] == 0:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._digests)
