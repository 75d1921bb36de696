"""The image ids of a COCO output. Other files refer to them, so an id never changes."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import count, dropwhile, islice, takewhile
from pathlib import Path
from typing import TypeAlias

# A file's name, and the frame if it has several.
ImageKey: TypeAlias = tuple[str, int | None]

# Beside numbered files, the others count from here: clear of the numbers that a dataset is likely
# to use for images that come later, and within 32 bits.
_FIRST_SPARE_ID = 1_000_000_001
_MAX_DIGITS = 15  # JSON readers round longer numbers.


def assign_ids(images: Sequence[ImageKey], earlier: Mapping[ImageKey, int]) -> list[int]:
    """Each image's earlier id; or else the number that is its name, as in COCO; or a spare one."""
    numbers = [None if image in earlier else _own_number(image) for image in images]
    claims = Counter(numbers)
    taken = set(earlier.values())
    own = {n for n, times in claims.items() if n is not None and times == 1 and n not in taken}
    taken |= own
    is_numbered = own or any(_own_number(image) == id_ for image, id_ in earlier.items())
    spare = (id_ for id_ in count(_FIRST_SPARE_ID if is_numbered else 1) if id_ not in taken)

    ids = []
    for image, number in zip(images, numbers, strict=True):
        if image in earlier:
            ids.append(earlier[image])
        else:
            ids.append(number if number is not None and number in own else next(spare))
    return ids


def written_ids(output: Path) -> dict[ImageKey, int]:
    """The ids in an output that objdet wrote, which has an image a line and may be huge."""
    if not output.exists():
        return {}
    with output.open("rb") as file:
        section = islice(dropwhile(lambda line: not line.startswith(b'"images"'), file), 1, None)
        lines = takewhile(lambda line: line.startswith(b"{"), section)
        images = (json.loads(line.rstrip(b"],\r\n")) for line in lines)
        return {(image["file_name"], image.get("frame")): image["id"] for image in images}


def _own_number(image: ImageKey) -> int | None:
    name, frame = image
    stem = name.rpartition("/")[2].rpartition(".")[0]
    return int(stem) if frame is None and stem.isdecimal() and len(stem) <= _MAX_DIGITS else None
