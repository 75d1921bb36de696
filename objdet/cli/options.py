"""The options that several commands share, under their Python names."""

import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, CallbackParam, Option
from typer.core import TyperCommand

import objdet
from objdet.errors import ObjdetError

if TYPE_CHECKING:
    from objdet.detector import Detector

_GIGAPIXEL = 1_000_000_000


class OnceOnlyCommand(TyperCommand):
    """Refuses an option that is given twice, of which the parser would keep just the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, times in Counter(given).items():
            if times > 1 and not option.multiple:
                raise ObjdetError(
                    f"{max(option.opts, key=len)} was given {times} times; give it once"
                )
        return super().parse_args(ctx, args)


def _fraction(parameter: CallbackParam, value: float | None) -> float | None:
    from objdet.options import fraction

    return None if value is None else fraction(parameter.opts[0], value)


def _min_scores(text: str) -> float | dict[str, float]:
    """From `0.5`, `person=0.9,car=0.5`, or `0.5,person=0.9`, where 0.5 is for the other classes."""
    from objdet.options import fraction
    from objdet.scoring.rows import OTHER_CLASSES

    min_scores: dict[str, float] = {}
    for part in text.split(","):
        name, _, number = (piece.strip() for piece in part.rpartition("="))
        try:
            score = float(number)
        except ValueError:
            raise BadParameter(f"{part!r} is neither a number nor CLASS=NUMBER.") from None
        if (key := name or OTHER_CLASSES) in min_scores:
            raise BadParameter(f"{text!r} gives {name or 'the classes'} two thresholds.")
        min_scores[key] = fraction("--min-score", score)
    return min_scores[OTHER_CLASSES] if min_scores.keys() == {OTHER_CLASSES} else min_scores


def _file(description: str) -> Any:
    return Option(help=description, exists=True, dir_okay=False, metavar="FILE")


def _threshold(description: str) -> Any:
    return Option(help=description, callback=_fraction, metavar="0..1")


def count(description: str) -> Any:
    return Option(help=description, min=1, metavar="N")


MODEL_HELP = "A zoo name, a checkpoint's path, or hf:ID_OR_FOLDER."

# The default is spelt out because reading the manifest would double the time that --help takes.
Model = Annotated[
    str | None,
    Option("--model", "-m", help=f"{MODEL_HELP} [default: detr_resnet50]", metavar="MODEL"),
]
Weights = Annotated[
    Path | None,
    Option(help="Your own weights for a zoo model: a file or folder.", exists=True, metavar="PATH"),
]
Config = Annotated[
    str | None,
    Option(
        help="The checkpoint's training config: a file, inline JSON, or `defaults`.",
        metavar="CONFIG",
    ),
]
Labels = Annotated[Path | None, _file("Class names: one a line, or a COCO annotation file.")]
ImageSize = Annotated[int | None, count("The side of a square input, or else the shorter side.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.", metavar="NAME")]
Precision = Annotated[str, Option(help="auto, fp32, fp16, bf16 or int8.", metavar="NAME")]
Backend = Annotated[str, Option(help="auto, torch or openvino.", metavar="NAME")]
Calibration = Annotated[
    Path | None,
    Option(
        help="Typical images, for --precision int8.", exists=True, file_okay=False, metavar="DIR"
    ),
]

MinScore = Annotated[
    Any,  # A float, or a mapping from classes to floats; typer takes no unions.
    Option(
        help="Keep detections that score above this. Classes may have their own: 0.5,person=0.9.",
        parser=_min_scores,
        metavar="SCORES",
    ),
]
OneMinScore = Annotated[float | None, _threshold("Keep detections that score above this.")]
IouThreshold = Annotated[float | None, _threshold("The overlap at which NMS removes a box.")]
MaxDetections = Annotated[int | None, count("The most detections in one image.")]
Classes = Annotated[
    list[str] | None,
    Option(help="Keep only these names or ids: separate by commas, or repeat.", metavar="NAMES"),
]
MergeClasses = Annotated[
    bool, Option("--merge-classes", help="One box for each object, whatever its class.")
]
Tile = Annotated[int | None, count("Also look at overlapping tiles of N pixels a side.")]
BatchSize = Annotated[int | None, count("Images in one batch.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Discard what the output holds.")]


def loader(model: str | None, **options: Any) -> Callable[[], "Detector"]:
    """A function that loads the model, for a command to call once its other input has passed."""
    name = model_name(model)
    return lambda: objdet.load(name, **options)


def model_name(model: str | None) -> str:
    """What `--model` names, for a command that is about to read images with it."""
    from objdet.zoo.manifest import DEFAULT_MODEL, find_model

    name = DEFAULT_MODEL if model is None else model
    # A misspelt zoo name is refused here, seconds before torch would have been imported.
    if name.replace("-", "_").isidentifier() and not Path(name).exists():
        find_model(name)
    _allow_a_gigapixel()
    return name


def model_files(*sources: str | Path | None) -> list[Path]:
    """The files that these model options name, which no output may replace."""
    paths = [Path(str(source).removeprefix("hf:")) for source in sources if source]
    return [*paths, *(file for path in paths for file in path.glob("*config.json"))]


def _allow_a_gigapixel() -> None:
    """The command line owns its process, so it may change Pillow's limit."""
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = _GIGAPIXEL
    # Pillow would only warn, up to twice its limit.
    warnings.simplefilter("error", Image.DecompressionBombWarning)
