"""What the commands print: results on standard output, messages on standard error."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from objdet.evaluation.evaluate import Evaluation
    from objdet.scoring.summary import Summary

_FAILURES_SHOWN = 20


def say(message: str) -> None:
    print(_one_line(message), file=sys.stderr)


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Plain columns that are never wrapped or cut, so that `grep` and `cut` work on them."""
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def report_summary(summary: "Summary") -> None:
    failures = summary.failures
    if summary.scored or summary.resumed or len(failures) > 1:
        parts = [f"Scored {_counted(summary.scored, 'image')} in {summary.seconds:.1f} s"]
        if summary.scored > 1:
            parts[0] += f" ({summary.scored / summary.seconds:.1f} a second)"
        if summary.resumed:
            parts.append(f"{summary.resumed:,} done before")
        if failures:
            parts.append(f"{len(failures):,} failed")
        say("; ".join([*parts, _counted(summary.detections, "detection")]))
    for label, count in summary.counts.items():
        say(f"{count:>9,}  {label}")
    if kept := summary.kept_labels:
        say(f"Left {_counted(len(kept), 'edited or foreign label file')} alone, such as {kept[0]}")
    _report_passed_over(summary)
    for image, error in failures[:_FAILURES_SHOWN]:
        say(f"objdet: {image}: {error}")
    if len(failures) > _FAILURES_SHOWN:
        say(f"objdet: and {len(failures) - _FAILURES_SHOWN:,} more, in the rows with an error")


def _report_passed_over(summary: "Summary") -> None:
    if videos := summary.skipped_videos:
        say(
            f"Passed over {_counted(len(videos), 'video')}, such as {videos[0]}; "
            'to include videos, name them, or give "FOLDER/**/*" as the source'
        )
    if summary.skipped_pages:
        say(
            f"Passed over {_counted(summary.skipped_pages, 'further page')} of TIFFs or "
            "animations; to include them, add --pages"
        )
    if files := summary.unsupported_files:
        say(
            f"Passed over {_counted(len(files), 'file')} in unsupported formats, such as "
            f"{files[0]}; to include them, convert them to JPEG, PNG or TIFF"
        )
    if summary.lost_frames:
        say(f"Lost {_counted(summary.lost_frames, 'video frame')}, too damaged to decode")


def print_evaluation(evaluation: "Evaluation") -> None:
    kinds = {"box": evaluation.box} | ({"mask": evaluation.mask} if evaluation.mask else {})
    overall = [
        (kind, ap.ap, ap.ap50, ap.ap75, ap.small, ap.medium, ap.large) for kind, ap in kinds.items()
    ]
    print_table([("", "AP", "AP50", "AP75", "small", "medium", "large"), *overall])
    print()
    per_class = [
        (name, *(ap.per_class[name] for ap in kinds.values())) for name in evaluation.box.per_class
    ]
    print_table([("class", *(f"{kind} AP" for kind in kinds)), *per_class])


def report_evaluation(evaluation: "Evaluation") -> None:
    classes = len(evaluation.box.per_class)
    say(f"Measured on {_counted(evaluation.images, 'image')}; classes with annotations: {classes}")
    if names := evaluation.unmatched_categories:
        say(f"Left out, as they match no class of the model: {', '.join(names)}")
    if names := evaluation.unmatched_labels:
        say(f"Classes of the model that match no category: {', '.join(names)}")
    if count := evaluation.boxes_without_masks:
        say(f"No mask AP, because of {_counted(count, 'annotation')} without a mask")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if isinstance(value, float) else _one_line(str(value))


def _one_line(text: str) -> str:
    """Line breaks become spaces, and a name's control characters cannot drive the terminal."""
    joined = " ".join(text.splitlines())
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in joined)
