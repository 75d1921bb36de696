"""What a model found in one image."""

import io
import math
import operator
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, SupportsIndex, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from objdet.errors import ImageError, ObjdetError, import_extra
from objdet.images import ImageSource, Pixels, read_image
from objdet.results import coco, rows
from objdet.results.drawing import draw_detections
from objdet.results.fields import field_schema
from objdet.results.masks import Mask

if TYPE_CHECKING:
    import supervision
    from pydantic import GetCoreSchemaHandler
    from pydantic_core import CoreSchema

# Wider than a notebook's cell, and small enough to keep the notebook's file light.
_NOTEBOOK_SIDE = 1280
_CLASSES_IN_REPR = 8


class Box(NamedTuple):
    """Corners in pixels of the upright image."""

    x1: float
    y1: float
    x2: float
    y2: float

    @property
    def width(self) -> float:
        return self.x2 - self.x1

    @property
    def height(self) -> float:
        return self.y2 - self.y1

    @property
    def area(self) -> float:
        return self.width * self.height

    @property
    def center(self) -> tuple[float, float]:
        """x, y."""
        return (self.x1 + self.x2) / 2, (self.y1 + self.y2) / 2

    @property
    def centre(self) -> tuple[float, float]:
        """`center`, in its other spelling."""
        return self.center


@dataclass(frozen=True, slots=True)
class Detection:
    """One object. `mask_score` is the model's own rating of the mask, where it gives one."""

    label: str
    class_id: int
    score: float
    box: Box
    mask: Mask | None = None
    mask_score: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """The detection as a row holds it, with its numbers in float32."""
        *box, score = rows.decimals(np.array([*self.box, self.score], np.float32))
        fields = {"class_id": self.class_id, "label": self.label, "score": score, "box": box}
        if self.mask is not None:
            fields["mask"] = self.mask.to_rle()
        if self.mask_score is not None:
            fields["mask_score"] = rows.decimals(np.array(self.mask_score, np.float32))
        return fields

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Detection":
        """The detection that one item of a row's `detections` holds."""
        with rows.reading("a detection"):
            *box, score = rows.boxes_and_scores([fields])[0].tolist()
            mask_score = rows.optional_number(fields, "mask_score")
            return cls(
                fields["label"],
                operator.index(fields["class_id"]),
                score,
                Box(*box),
                None if fields.get("mask") is None else Mask.from_rle(fields["mask"]),
                None if mask_score is None else float(np.float32(mask_score)),
            )

    @classmethod
    def __get_pydantic_core_schema__(cls, _: type, handler: "GetCoreSchemaHandler") -> "CoreSchema":
        plain = handler.generate_schema(rows.DetectionRow)
        return field_schema(cls, plain, cls.from_dict, cls.to_dict)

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

    @property
    def counts(self) -> Counter[str]:
        """How many detections each label has, the most frequent first."""
        counts = Counter(self.labels[class_id] for class_id in self.class_ids.tolist())
        return Counter(dict(counts.most_common()))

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
        image = operator.attrgetter("source", "frame", "time", "width", "height")
        return image(self) == image(other) and list(self) == list(other)

    def __repr__(self) -> str:
        found = [f"{count} {label}" for label, count in self.counts.items()]
        if len(found) > _CLASSES_IN_REPR:
            found[_CLASSES_IN_REPR:] = ["..."]
        name = self.source or "an image"
        if self.frame is not None:
            name = f"frame {self.frame}" + (f" of {self.source}" if self.source else "")
        image = f"{name} ({self.width} x {self.height})"
        return f"<Result: {', '.join(found) or 'nothing'} in {image}>"

    def to_dict(self) -> dict[str, Any]:
        """One row of a results file: plain JSON types, from which `from_dict` loses nothing."""
        columns: dict[str, list[Any]] = {
            "class_id": self.class_ids.tolist(),
            "label": [self.labels[class_id] for class_id in self.class_ids],
            "score": rows.decimals(self.scores),
            "box": rows.decimals(self.boxes),
        }
        if self.masks is not None:
            columns["mask"] = [mask.to_rle() for mask in self.masks]
        if self.mask_scores is not None:
            columns["mask_score"] = rows.decimals(self.mask_scores)
        detections = zip(*columns.values(), strict=True)
        return {
            "image": self.source,
            **({} if self.frame is None else {"frame": self.frame, "time": self.time}),
            "width": self.width,
            "height": self.height,
            "detections": [dict(zip(columns, values, strict=True)) for values in detections],
        }

    @classmethod
    def from_dict(cls, row: Any) -> "Result":
        """The result that a row of a results file holds: a mapping, or a row of a pandas table."""
        with rows.reading("a row of results"):
            if isinstance(row, tuple):  # From pandas' `itertuples`.
                row = row._asdict()  # type: ignore[attr-defined]
            if (error := rows.optional_text(row, "error")) is not None:
                raise ObjdetError(f"the row of {row.get('image')} holds an error: {error}")
            result = cls._from_row(row)
            if (frame := rows.optional_number(row, "frame")) is None:
                return result
            return result._replace(frame=int(frame), time=rows.optional_number(row, "time"))

    @classmethod
    def _from_row(cls, row: Mapping[str, Any]) -> "Result":
        found = sorted(row["detections"], key=lambda detection: -detection["score"])
        width, height = row["width"], row["height"]
        numbers = rows.boxes_and_scores(found)
        masks = [Mask.from_rle(d["mask"]) for d in found if d.get("mask") is not None]
        if any((mask.width, mask.height) != (width, height) for mask in masks):
            raise ValueError("a mask's size is not the image's")
        mask_scores = [rows.optional_number(detection, "mask_score") for detection in found]
        return cls(
            numbers[:, :4],
            numbers[:, 4],
            [detection["class_id"] for detection in found],
            labels=rows.labels_of(found),
            width=width,
            height=height,
            source=rows.optional_text(row, "image"),
            masks=masks or None,
            mask_scores=[score for score in mask_scores if score is not None] or None,
        )

    @classmethod
    def __get_pydantic_core_schema__(cls, _: type, handler: "GetCoreSchemaHandler") -> "CoreSchema":
        plain = handler.generate_schema(rows.ResultRow)
        return field_schema(cls, plain, cls.from_dict, cls.to_dict)

    def to_coco(
        self,
        image_id: int | str,
        category_ids: Mapping[str, int] | None = None,
        *,
        polygons: bool = False,
    ) -> list[dict[str, Any]]:
        """Entries of a COCO results file. Masks are RLE or, with `polygons`, simplified outlines.

        `category_ids` maps names to ids: by default COCO's for COCO models, else `class_id + 1`.
        """
        detections, categories = self.to_dict()["detections"], self._categories(category_ids)
        return [
            coco.entry(detection, image_id, category, polygons=polygons)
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

    def draw(
        self,
        image: ImageSource | None = None,
        *,
        labels: Literal["auto"] | bool = "auto",
        line_width: int | None = None,
        font: str | os.PathLike[str] | None = None,
    ) -> Image.Image:
        """A new picture with the detections on it: of `image`, or else of the one predicted on.

        With `labels="auto"`, a label that would hide objects is left out. `line_width` is in
        pixels, and `font` is a font file.
        """
        picture = Image.fromarray(self._pixels(image, "draw"))
        draw_detections(picture, list(self), labels=labels, line_width=line_width, font=font)
        return picture

    def crops(self, image: ImageSource | None = None) -> list[Image.Image]:
        """An RGB picture of each detection's box, from the image that `draw` would use."""
        return self._crops(image, "crops")

    def cutouts(self, image: ImageSource | None = None) -> list[Image.Image]:
        """The `crops` in RGBA, each transparent outside its detection's mask."""
        if self.masks is None and len(self):
            raise ObjdetError("cutouts need a model with masks; for boxes, call crops()")
        pictures = self._crops(image, "cutouts")
        for picture, box, mask in zip(pictures, self._pixel_boxes(), self.masks or (), strict=True):
            window, left, top = mask.to_window()
            alpha = Image.new("L", picture.size)
            if window.size:
                alpha.paste(255, (left - box[0], top - box[1]), Image.fromarray(window))
            picture.putalpha(alpha)
        return pictures

    def _crops(self, image: ImageSource | None, method: str) -> list[Image.Image]:
        if not len(self):
            return []
        pixels = self._pixels(image, method)
        return [Image.fromarray(pixels[y1:y2, x1:x2]) for x1, y1, x2, y2 in self._pixel_boxes()]

    def _pixel_boxes(self) -> Iterator[tuple[int, int, int, int]]:
        """Each box grown to whole pixels, at least one of them, inside the image."""
        for x1, y1, x2, y2 in self.boxes.tolist():
            left = min(max(math.floor(x1), 0), self.width - 1)
            top = min(max(math.floor(y1), 0), self.height - 1)
            right = min(max(math.ceil(x2), left + 1), self.width)
            bottom = min(max(math.ceil(y2), top + 1), self.height)
            yield left, top, right, bottom

    def _pixels(self, image: ImageSource | None, method: str) -> Pixels:
        """Those of `image`, or else of the one predicted on. Errors name the calling `method`."""
        if image is None and self._file_has_changed():
            raise ImageError(
                f"{self.source} has changed since this result was made; "
                f"if it is still the same picture, call {method}(path)"
            )
        # The file of a frame or a page would be read as another picture: its first.
        if image is None and self.frame and isinstance(self._image, Path):
            raise ImageError(f"this result is of frame {self.frame}: call {method}(frame)")
        image = self._image if image is None else image
        if image is None:
            raise ImageError(f"this result has neither pixels nor a path: call {method}(image)")
        pixels = read_image(image)
        height, width = pixels.shape[:2]
        if (width, height) != (self.width, self.height):
            raise ImageError(
                f"cannot use a result for {self.width} x {self.height} pixels on an image of "
                f"{width} x {height}"
            )
        return pixels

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
