"""Running a launcher in the foreground."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress

from voxmesh.core.settings import Settings
from voxmesh_services.host.monitoring import set_up_logs
from voxmesh_services.launch.launcher import Launcher


def run_until_stopped(launcher: Launcher, settings: Settings, announce: Callable[[Launcher], None]) -> None:
    """Run the mesh until Ctrl-C, which stops it at once, or SIGTERM, which drains it."""
    set_up_logs("launcher", settings)
    with suppress(KeyboardInterrupt), launcher:
        try:
            announce(launcher)
            while True:
                time.sleep(3600)
        except SystemExit:  # The handler of SIGTERM raises this.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            launcher.drain()
