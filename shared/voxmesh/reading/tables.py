"""Markdown tables, read with the name of its column before each cell."""

import re
from collections.abc import Sequence

from voxmesh.reading.rules import apply_rules

PIPE = re.compile(r"(?<!\\)\|")
DELIMITER_ROW = re.compile(r"(?=.*\|)(?=.*-)[\s|:-]+", re.DOTALL)
MAX_COLUMN_NAME_CHARACTERS = 80  # A longer heading is not repeated in every row.


class TableText(str):
    """This is a part of a table's row. Each of its pipes starts a cell of the next of `column_names`."""

    column_names: Sequence[str] = ()


class TableTracker:
    """The tracker sees each line and each clause, and so knows the column that a clause starts in."""

    def __init__(self) -> None:
        self._previous_line = ""
        self._column_names: list[str] = []
        self._has_leading_pipes = True
        self._num_cells = 0  # This many cells of the current row have started.

    def end_line(self, line: str) -> None:
        if "|" not in line:
            self._column_names = []
        elif not self._column_names and "|" in self._previous_line and DELIMITER_ROW.fullmatch(line):
            self._has_leading_pipes = self._previous_line.lstrip().startswith("|")
            names = PIPE.split(self._previous_line.strip().removeprefix("|").removesuffix("|"))
            self._column_names = [
                name.strip() if len(name.strip()) <= MAX_COLUMN_NAME_CHARACTERS else "" for name in names
            ]
        self._previous_line = line
        self._num_cells = 0

    def annotate(self, clause: str, line: str) -> str:
        """Return the clause as `TableText` if its line is a row."""
        is_row = line.lstrip().startswith("|") or (self._column_names and not self._has_leading_pipes)
        if not is_row:
            return clause
        text = TableText(clause)
        text.column_names = self._column_names[self._num_cells :]
        self._num_cells += len(PIPE.findall(_with_leading_pipe(clause)))
        return text


def _with_leading_pipe(clause: str) -> str:
    return re.sub(r"^\n+(?=\s*[^\s|])", r"\g<0>|", clause)


def read_row(text: str, column_names: Sequence[str], starts_line: bool) -> str:
    first, *cells = PIPE.split(_with_leading_pipe("\n" * starts_line + text))
    parts = [first.strip()]
    for index, cell in enumerate(cells):
        name = column_names[index] if index < len(column_names) else ""
        name = "" if name == "#" else name
        cell = apply_rules([(r"^\s*\[[xX]\]\s*$", "✅"), (r"^\s*\[ \]\s*$", "❌"), (r"^[\s:–—-]*$", "")], cell).strip()
        parts.append(f"{name}: {cell}" if name and cell else cell)
    return ", ".join(part for part in parts if part and part != "#")
