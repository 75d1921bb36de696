"""What the commands print: results on standard output, messages on standard error."""

import sys
from collections.abc import Container, Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from objdet.scoring.summary import Summary

_FAILURES_SHOWN = 20  # About a screenful.


def say(message: str) -> None:
    print(one_line(message), file=sys.stderr)


def print_table(rows: Iterable[Sequence[object]], right_aligned: Container[int] = ()) -> None:
    print(*table_lines(rows, right_aligned), sep="\n")


def table_lines(
    rows: Iterable[Sequence[object]], right_aligned: Container[int] = (), gap: str = "  "
) -> list[str]:
    """Plain columns that are never wrapped or cut, so that `grep` and `cut` work on them."""
    from rich.cells import cell_len  # A Chinese character takes two cells.

    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, text: str) -> str:
        padding = " " * (widths[column] - cell_len(text))
        return padding + text if column in right_aligned else text + padding

    return [gap.join(padded(*pair) for pair in enumerate(row)).rstrip() for row in cells]


def report_summary(summary: "Summary", *, with_counts: bool) -> None:
    failures = summary.failures
    if summary.scored or summary.resumed or len(failures) > 1:
        parts = [f"Scored {counted(summary.scored, 'image')} in {summary.seconds:.1f} s"]
        if summary.scored > 1:
            parts[0] += f" ({summary.scored / summary.seconds:.1f} a second)"
        if summary.resumed:
            parts.append(f"{summary.resumed:,} done before")
        if failures:
            parts.append(f"{len(failures):,} failed")
        say("; ".join([*parts, counted(summary.detections, "detection")]))
    if with_counts:
        for label, count in summary.counts.items():
            say(f"{count:>9,}  {label}")
    if kept := summary.kept_labels:
        say(f"Left {counted(len(kept), 'edited or foreign label file')} alone, such as {kept[0]}")
    _report_passed_over(summary)
    for image, error in failures[:_FAILURES_SHOWN]:
        say(f"objdet: {image}: {error}")
    if len(failures) > _FAILURES_SHOWN:
        say(f"objdet: and {len(failures) - _FAILURES_SHOWN:,} more, in the rows with an error")


def _report_passed_over(summary: "Summary") -> None:
    if videos := summary.skipped_videos:
        say(
            f"Passed over {counted(len(videos), 'video')}, such as {videos[0]}; "
            'to include videos, name them, or give "FOLDER/**/*" as the source'
        )
    if summary.skipped_pages:
        say(
            f"Passed over {counted(summary.skipped_pages, 'further page')} of TIFFs or "
            "animations; to include them, add --pages"
        )
    if files := summary.unsupported_files:
        say(
            f"Passed over {counted(len(files), 'file')} in unsupported formats, such as "
            f"{files[0]}; to include them, convert them to JPEG, PNG or TIFF"
        )
    if summary.lost_frames:
        say(f"Lost {counted(summary.lost_frames, 'video frame')}, too damaged to decode")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if isinstance(value, float) else one_line(str(value))


def one_line(text: str) -> str:
    """Line breaks become spaces, and a name's control characters cannot drive the terminal."""
    joined = " ".join(text.splitlines())
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in joined)
