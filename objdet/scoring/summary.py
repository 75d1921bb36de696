"""What a scoring run reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Failure(NamedTuple):
    image: str
    error: str


@dataclass(frozen=True)
class Summary:
    """The whole output, with the rows of earlier runs. A video's frame counts as an image.

    `scored` images got their detections in this run, and `resumed` ones had them already. `counts`
    has the detections per class, most frequent first. `kept_labels` are the YOLO label files that
    were left alone, because someone else wrote or edited them. `seconds` leaves out loading.

    What got no row: `skipped_videos` lay in a folder, `unsupported_files` are pictures in formats
    that objdet does not read, `skipped_pages` follow a file's first, and `lost_frames` of videos
    were too damaged to decode.
    """

    scored: int
    resumed: int
    failures: tuple[Failure, ...]
    counts: Mapping[str, int]
    seconds: float
    kept_labels: tuple[str, ...] = field(default=(), repr=False)
    skipped_videos: tuple[str, ...] = ()
    unsupported_files: tuple[str, ...] = field(default=(), repr=False)
    skipped_pages: int = 0
    lost_frames: int = 0

    @property
    def detections(self) -> int:
        return sum(self.counts.values())
