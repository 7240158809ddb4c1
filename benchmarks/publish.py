"""Run a benchmark, put its tables into docs/benchmarks.md, and draw the page's plots. With no arguments, only draw.

For example: python -m publish --machine "Zen 4" load serving.capacity --listeners 8 16 24
"""

import argparse
import itertools
import shlex
import subprocess
import sys
from pathlib import Path

from harness.plots import draw_all
from harness.results import Result, result_names


def without_paths(command: list[str]) -> str:
    """Write PATH in place of each run of absolute paths, which mean nothing on another machine."""
    runs = itertools.groupby(command, lambda word: Path(word).is_absolute())
    return " ".join("PATH" if is_path else shlex.join(words) for is_path, words in runs)


def run(command: list[str]) -> str:
    """Return the benchmark's output, and show it as it comes."""
    output = ""
    with subprocess.Popen([sys.executable, "-u", "-m", *command], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            output += line
    if process.returncode:
        raise SystemExit(f"{command[0]} failed, so the page is unchanged")
    return output


def main() -> None:
    names = result_names()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--machine", help="its name in the page's table of machines")
    parser.add_argument("name", nargs="?", choices=names, metavar="NAME", help=f"one of {', '.join(names)}")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a benchmark's module, and its options")
    arguments = parser.parse_args()
    if arguments.name:
        if not (arguments.machine and arguments.command):
            parser.error("a result needs --machine and a command")
        Result(without_paths(arguments.command), arguments.machine, run(arguments.command)).save(arguments.name)
    draw_all()


if __name__ == "__main__":
    main()
