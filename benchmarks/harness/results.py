"""The results in docs/benchmarks.md that a benchmark can replace. Each stands between two comments that name it."""

import re
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).parents[2] / "docs/benchmarks.md"
TABLE = re.compile(r"(?:^\|.*\n)+", re.MULTILINE)
BLOCK = re.compile(r"<!-- result (\S+) -->\n`([^`]+)`, on ([^\n]+):\n\n(.*?)<!-- end -->", re.DOTALL)

Row = dict[str, str]


def result_names() -> list[str]:
    return [block[1] for block in BLOCK.finditer(PAGE.read_text())]


def find_block(page: str, name: str) -> re.Match[str]:
    [block] = (block for block in BLOCK.finditer(page) if block[1] == name)
    return block


class Result(NamedTuple):
    command: str
    machine: str
    output: str  # Only its Markdown tables are published.

    @classmethod
    def load(cls, name: str) -> "Result":
        return cls(*find_block(PAGE.read_text(), name).groups()[1:])

    def save(self, name: str) -> None:
        tables = "\n".join(TABLE.findall(self.output))
        if not tables:
            raise ValueError(f"{self.command} printed no table")
        page = PAGE.read_text()
        start, end = find_block(page, name).span()
        block = f"<!-- result {name} -->\n`{self.command}`, on {self.machine}:\n\n{tables}\n<!-- end -->"
        PAGE.write_text(page[:start] + block + page[end:])

    def rows(self) -> list[Row]:
        """Return the first table's rows, each keyed by the columns' titles."""
        lines = TABLE.findall(self.output)[0].splitlines()
        titles, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
        return [dict(zip(titles, row, strict=True)) for row in rows]
