"""What a model found in one image."""

import io
import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from objdet.errors import ImageError, ObjdetError, import_extra
from objdet.images import ImageSource, Pixels, read_image
from objdet.results import coco
from objdet.results.drawing import draw_detections
from objdet.results.masks import Mask

if TYPE_CHECKING:
    import supervision

_MAX_CLASSES = 100_000
_NOTEBOOK_SIDE = 1280


class Box(NamedTuple):
    """Corners in pixels of the upright image."""

    x1: float
    y1: float
    x2: float
    y2: float


@dataclass(frozen=True, slots=True)
class Detection:
    """One object. `mask_score` is the model's own rating of the mask, where it gives one."""

    label: str
    class_id: int
    score: float
    box: Box
    mask: Mask | None = None
    mask_score: float | None = None

    def __repr__(self) -> str:
        box = ", ".join(f"{value:.1f}" for value in self.box)
        mask = "" if self.mask is None else f", mask={self.mask}"
        return f"Detection({self.label!r}, score={self.score:.3f}, box=({box}){mask})"


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Result(Sequence[Detection]):
    """An immutable sequence of detections, by falling score.

    `labels` are the model's class names, which `class_ids` index. For a frame of a video, `frame`
    is its index and `time` its time in seconds.
    """

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    class_ids: NDArray[np.int64]
    masks: tuple[Mask, ...] | None
    mask_scores: NDArray[np.float32] | None
    labels: tuple[str, ...]
    width: int
    height: int
    source: str | None
    _image: Pixels | Path | None
    frame: int | None = None
    time: float | None = None
    _file_state: tuple[int, int] | None = None

    def __init__(
        self,
        boxes: ArrayLike,
        scores: ArrayLike,
        class_ids: ArrayLike,
        *,
        labels: Sequence[str],
        width: int,
        height: int,
        source: str | None = None,
        masks: Sequence[Mask] | None = None,
        mask_scores: ArrayLike | None = None,
        pixels: Pixels | None = None,
    ) -> None:
        """Takes sorted, clipped detections. `draw` uses `pixels`, or else reads `source` again."""
        self.__setstate__({
            "boxes": np.array(boxes, np.float32).reshape(-1, 4),
            "scores": np.array(scores, np.float32),
            "class_ids": np.array(class_ids, np.int64),
            "masks": None if masks is None else tuple(masks),
            "mask_scores": None if mask_scores is None else np.array(mask_scores, np.float32),
            "labels": tuple(labels),
            "width": int(width),
            "height": int(height),
            "source": source,
            # Absolute, so that a change of working directory cannot swap the picture.
            "_image": Path(source).absolute() if pixels is None and source else pixels,
            "_file_state": _state_of(source) if pixels is None and source else None,
        })  # fmt: skip
        columns = (self.boxes, self.class_ids, self.masks, self.mask_scores)
        if any(column is not None and len(column) != len(self) for column in columns):
            raise ObjdetError("a result needs one box, class and, if any, mask for each score")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for array in (self.boxes, self.scores, self.class_ids, self.mask_scores):
            if array is not None:
                array.flags.writeable = False

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        return map(self._detection, range(len(self)))

    def __contains__(self, wanted: object) -> bool:
        """Whether there is a detection with this class name or class id, or equal to this one."""
        return any(self._matches(wanted))

    def count(self, value: object) -> int:
        """How many detections have this class name or class id, or equal this one."""
        return sum(self._matches(value))

    def index(self, value: object, start: int = 0, stop: int | None = None) -> int:
        """The position of the first detection that `count` would count."""
        try:
            return self._matches(value).index(True, start, len(self) if stop is None else stop)
        except ValueError:
            raise ValueError(f"{value!r} is not in the result") from None

    def _matches(self, wanted: object) -> list[bool]:
        if isinstance(wanted, str):
            return [self.labels[class_id] == wanted for class_id in self.class_ids.tolist()]
        if isinstance(wanted, int | np.integer):
            return [class_id == int(wanted) for class_id in self.class_ids.tolist()]
        return [detection == wanted for detection in self]

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> Detection: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | NDArray[Any]) -> "Result": ...
    def __getitem__(self, index: Any) -> "Detection | Result":
        if isinstance(index, SupportsIndex) and np.ndim(index) == 0:  # type: ignore[arg-type]
            if not -len(self) <= (position := operator.index(index)) < len(self):
                raise IndexError(f"no detection {position} in a result of {len(self)}")
            return self._detection(position)
        chosen = np.arange(len(self))[index]
        return self._replace(
            boxes=self.boxes[chosen],
            scores=self.scores[chosen],
            class_ids=self.class_ids[chosen],
            masks=None if self.masks is None else tuple(self.masks[i] for i in chosen),
            mask_scores=None if self.mask_scores is None else self.mask_scores[chosen],
        )

    def without_image(self) -> "Result":
        """The same detections without the pixels kept for `draw`, for holding many results."""
        return self._replace(_image=None) if isinstance(self._image, np.ndarray) else self

    def at_frame(self, frame: int, time: float) -> "Result":
        """The same detections, as those of one frame of a video."""
        return self._replace(frame=frame, time=time)

    def _replace(self, **changes: object) -> "Result":
        result = Result.__new__(Result)
        result.__setstate__(vars(self) | changes)
        return result

    def _detection(self, index: int) -> Detection:
        class_id = int(self.class_ids[index])
        return Detection(
            self.labels[class_id],
            class_id,
            float(self.scores[index]),
            Box(*self.boxes[index].tolist()),
            None if self.masks is None else self.masks[index],
            None if self.mask_scores is None else float(self.mask_scores[index]),
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Result):
            return NotImplemented
        image = operator.attrgetter("source", "width", "height")
        return image(self) == image(other) and list(self) == list(other)

    def __repr__(self) -> str:
        counts = Counter(self.labels[class_id] for class_id in self.class_ids).most_common()
        found = [f"{count} {label}" for label, count in counts[:8]] + ["..."] * (len(counts) > 8)
        image = f"{self.source or 'an image'} ({self.width} x {self.height})"
        return f"<Result: {', '.join(found) or 'nothing'} in {image}>"

    def to_dict(self) -> dict[str, Any]:
        """One row of a results file: plain JSON types, from which `from_dict` loses nothing."""
        columns: dict[str, list[Any]] = {
            "class_id": self.class_ids.tolist(),
            "label": [self.labels[class_id] for class_id in self.class_ids],
            "score": _decimals(self.scores),
            "box": _decimals(self.boxes),
        }
        if self.masks is not None:
            columns["mask"] = [mask.to_rle() for mask in self.masks]
        if self.mask_scores is not None:
            columns["mask_score"] = _decimals(self.mask_scores)
        rows = zip(*columns.values(), strict=True)
        return {
            "image": self.source,
            "width": self.width,
            "height": self.height,
            "detections": [dict(zip(columns, row, strict=True)) for row in rows],
        }

    @classmethod
    def from_dict(cls, row: Mapping[str, Any]) -> "Result":
        """The result that a row of a results file holds."""
        try:
            if row.get("error") is not None:
                raise ObjdetError(f"the row of {row.get('image')} holds an error: {row['error']}")
            return cls._from_row(row)
        except KeyError as error:
            raise ObjdetError(f"not a row of results: it has no {error}") from error
        except (AttributeError, OverflowError, TypeError, ValueError) as error:
            raise ObjdetError(f"not a row of results: {error}") from error

    @classmethod
    def _from_row(cls, row: Mapping[str, Any]) -> "Result":
        found = sorted(row["detections"], key=lambda detection: -detection["score"])
        width, height = row["width"], row["height"]
        if any(len(detection["box"]) != 4 for detection in found):
            raise ValueError("a box must have four numbers")
        numbers = np.array([[*d["box"], d["score"]] for d in found], np.float32).reshape(-1, 5)
        if not np.isfinite(numbers).all():
            raise ValueError("boxes and scores must be finite numbers")
        masks = [Mask.from_rle(d["mask"]) for d in found if d.get("mask") is not None]
        if any((mask.width, mask.height) != (width, height) for mask in masks):
            raise ValueError("a mask's size is not the image's")
        return cls(
            numbers[:, :4],
            numbers[:, 4],
            [detection["class_id"] for detection in found],
            labels=_labels_of(found),
            width=width,
            height=height,
            source=row.get("image"),
            masks=masks or None,
            mask_scores=[d["mask_score"] for d in found if d.get("mask_score") is not None] or None,
        )

    def to_coco(
        self, image_id: int | str, category_ids: Mapping[str, int] | None = None
    ) -> list[dict[str, Any]]:
        """Entries of a COCO results file.

        `category_ids` maps names to ids: by default COCO's for COCO models, else `class_id + 1`.
        """
        detections, categories = self.to_dict()["detections"], self._categories(category_ids)
        return [
            coco.entry(detection, image_id, category)
            for detection, category in zip(detections, categories, strict=True)
        ]

    def _categories(self, category_ids: Mapping[str, int] | None) -> list[int]:
        if category_ids is None:
            by_class = coco.category_ids(self.labels)
            return [by_class[class_id] for class_id in self.class_ids.tolist()]
        try:
            return [category_ids[self.labels[class_id]] for class_id in self.class_ids]
        except KeyError as error:
            raise ObjdetError(f"category_ids has no id for the class {error}") from error

    def to_supervision(self) -> "supervision.Detections":
        """The detections for supervision's trackers, zones and annotators."""
        library = import_extra("supervision", "supervision", "to_supervision()")
        masks = None
        if self.masks:
            masks = np.zeros((len(self), self.height, self.width), bool)
            for plane, mask in zip(masks, self.masks, strict=True):
                window, left, top = mask.to_window()
                plane[top : top + window.shape[0], left : left + window.shape[1]] = window
        data = {"class_name": np.array([self.labels[i] for i in self.class_ids], str)}
        if self.mask_scores is not None:
            data["mask_score"] = self.mask_scores.copy()
        detections: supervision.Detections = library.Detections(
            xyxy=self.boxes.copy(),
            mask=masks,
            confidence=self.scores.copy(),
            class_id=self.class_ids.copy(),
            data=data,
        )
        return detections

    def draw(self, image: ImageSource | None = None) -> Image.Image:
        """A new picture with the detections on it: of `image`, or else of the one predicted on."""
        if image is None and self._file_has_changed():
            raise ImageError(
                f"{self.source} has changed since this result was made; "
                "if it is still the same picture, call draw(path)"
            )
        image = self._image if image is None else image
        if image is None:
            raise ImageError("this result has neither pixels nor a path: call draw(image)")
        picture = Image.fromarray(read_image(image))
        if picture.size != (self.width, self.height):
            raise ImageError(
                f"cannot draw a result for {self.width} x {self.height} pixels on an image of "
                f"{picture.width} x {picture.height}"
            )
        draw_detections(picture, list(self))
        return picture

    def _file_has_changed(self) -> bool:
        if self._file_state is None or not isinstance(self._image, Path):
            return False
        return _state_of(self._image) not in (None, self._file_state)

    def _repr_jpeg_(self) -> bytes | None:
        """The picture that a notebook shows; None leaves it with the text."""
        try:
            picture = self.draw()
        except ImageError:
            return None
        picture.thumbnail((_NOTEBOOK_SIDE, _NOTEBOOK_SIDE))
        picture.save(file := io.BytesIO(), "JPEG", quality=90, subsampling=0)
        return file.getvalue()


def _state_of(path: str | Path) -> tuple[int, int] | None:
    """A file's time and size, which show that a camera, say, has since written over it."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_size


def _decimals(values: NDArray[np.float32]) -> list[Any]:
    """Floats that print with the fewest digits that still read back as the same float32."""
    numbers: list[Any] = values.astype("S16").astype(np.float64).tolist()
    return numbers


def _labels_of(detections: Sequence[Mapping[str, Any]]) -> Sequence[str]:
    """A model's class names, as far as one row shows them."""
    names: dict[int, str] = {}
    for detection in detections:
        class_id, label = operator.index(detection["class_id"]), detection["label"]
        if not 0 <= class_id < _MAX_CLASSES:
            raise ValueError(f"class_id {class_id} is not from 0 to {_MAX_CLASSES - 1}")
        if not isinstance(label, str) or names.setdefault(class_id, label) != label:
            raise ValueError(f"class_id {class_id} must have one label, a string")
    if all(coco.LABELS[i : i + 1] == (name,) for i, name in names.items()):
        return coco.LABELS
    return [names.get(class_id, f"class_{class_id}") for class_id in range(max(names) + 1)]
