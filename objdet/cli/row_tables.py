"""Rows as a person reads them, for when standard output is a terminal."""

import io
import json
from typing import TYPE_CHECKING, TextIO

from objdet.cli.report import one_line, table_lines
from objdet.results import Result

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class RowPrinter(io.BytesIO):
    """A stream that prints the JSON Lines written to it, which must come in whole lines.

    With `in_detail`, a photo gets a table of its objects. Otherwise each image or frame gets one
    line of counts. Errors are left to the summary.
    """

    def __init__(self, terminal: TextIO, *, in_detail: bool) -> None:
        super().__init__()
        self._terminal, self._in_detail = terminal, in_detail

    def write(self, data: "ReadableBuffer", /) -> int:
        lines = bytes(data)
        for row in map(json.loads, lines.splitlines()):
            if "error" not in row:
                print(*self._describe(Result.from_dict(row)), sep="\n", file=self._terminal)
        return len(lines)

    def _describe(self, result: Result) -> list[str]:
        if self._in_detail and result:
            return [
                one_line(f"{result.source} ({result.width} x {result.height})"),
                *_table(result),
            ]
        found = ", ".join(f"{count} {label}" for label, count in result.counts.items())
        place = "" if result.frame is None else f", frame {result.frame} at {result.time:.2f} s"
        return [one_line(f"{result.source}{place}: {found or 'nothing found'}")]


def _table(result: Result) -> list[str]:
    header = ["class", "score", "x1", "y1", "x2", "y2", *(["mask px"] if result.masks else [])]
    rows = [
        [d.label, d.score, *map(round, d.box), *([d.mask.area] if d.mask else [])] for d in result
    ]
    return table_lines([header, *rows], right_aligned=range(1, len(header)))
