"""Runs programs, and says what is going on."""

import os
import shutil
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HERE = ROOT / "tests/cluster"
CACHE = Path(os.environ.get("CLUSTER_CACHE", ROOT / "build/cluster"))  # kept between runs


def log(message):
    print(f"{time.strftime('%H:%M:%S')} {message}", flush=True)


def run(*command, **options):
    """Returns the standard output. A failure raises an error that quotes both outputs."""
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    if result.returncode:
        raise RuntimeError(f"{' '.join(result.args)} failed:\n{result.stdout[-4000:]}{result.stderr[-4000:]}")
    return result.stdout


def wait_for(what, condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(2)


def debian(name, packages):
    """Returns a folder with a minimal Debian 12 and these packages."""
    folder, unfinished = CACHE / name, CACHE / f"{name}.unfinished"
    if not folder.exists():
        log(f"Installing Debian in {folder}")
        shutil.rmtree(unfinished, ignore_errors=True)
        run("debootstrap", "--variant=minbase", f"--include={','.join(packages)}", "bookworm", unfinished)
        for package in unfinished.glob("var/cache/apt/archives/*.deb"):
            package.unlink()
        unfinished.rename(folder)
    return folder
