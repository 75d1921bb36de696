"""Models that transformers implements: `hf:ID_OR_FOLDER`, and the zoo names that stand for one."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from objdet import specs
from objdet.checkpoints.containers.reading import read_checkpoint
from objdet.checkpoints.origins.transformers.processor import read_processor
from objdet.checkpoints.origins.transformers.renaming import find_places, take_places
from objdet.checkpoints.recipe import Recipe, Sources
from objdet.errors import CheckpointError, ObjdetError, first_line
from objdet.files.digests import file_digest
from objdet.files.paths import expand_home
from objdet.models.transformers.memo import Memo
from objdet.models.transformers.original import KEY_PREFIX, build_config, check_extra, model_class
from objdet.results import coco
from objdet.zoo import download
from objdet.zoo.manifest import SETTINGS_FILES, ModelEntry
from objdet.zoo.verification import check_kind

PREFIX = "hf:"

_SOURCE = "its transformers configs"
_LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
_SOFTMAX_TYPES = ("detr", "table-transformer", "yolos")
# Their processors return the best 100 pairs; the others, as many as there are queries.
_CAPPED_TYPES = ("conditional_detr", "dab-detr", "deformable_detr", "lw_detr")
# Many COCO checkpoints spell six classes as Pascal VOC does.
_VOC_SPELLINGS = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}


@dataclass(frozen=True)
class _Files:
    weights: Path  # A file, or a folder that transformers can read.
    settings: Path
    fetched: bool  # Whether the settings are the publisher's, and not the user's.

    @property
    def came_alone(self) -> bool:
        """Whether the weights are the user's, and the settings the publisher's."""
        return self.fetched and self.weights != self.settings

    @property
    def only_weights(self) -> Path | None:
        """The one file that transformers would read, unless a folder has shards or an adapter."""
        if not self.weights.is_dir():
            return self.weights
        if any(self.weights.glob("*.index.json")) or any(self.weights.glob("adapter_*")):
            return None
        candidates = (self.weights / name for name in download.TRANSFORMERS_WEIGHTS)
        return next(filter(Path.is_file, candidates), None)


class _Model(NamedTuple):
    spec: specs.ModelSpec
    labels: list[str]
    tensors: dict[str, Tensor]


def read(name: str, entry: ModelEntry | None, weights: Path | None) -> tuple[str, Path, Recipe]:
    """With a zoo entry, `weights` is a weights file, or a folder that `save_pretrained` wrote."""
    check_extra()  # Before any download.
    files = _zoo_files(entry, weights) if entry else _own_files(name.removeprefix(PREFIX))
    if entry is None and not files.fetched:
        # A saved model should not tell where this one lay.
        name = PREFIX + files.weights.resolve().name
    try:
        spec, labels, tensors = _remembered_model(name, files)
    except Exception as error:  # transformers raises a dozen types for a faulty folder.
        raise CheckpointError(
            f"cannot load {name} from {files.weights}: {first_line(error)}"
        ) from error
    recipe = Recipe(
        spec,
        Sources.all(_SOURCE),
        names=tuple(re.sub(r"^LABEL_(\d+)$", r"class_\1", label) for label in labels),
        names_source=_SOURCE,
        coco_outputs=_coco_outputs(labels, is_published=entry is not None and files.fetched),
        tensors=tensors,
    )
    return name, files.weights, recipe


def select(spec: specs.ModelSpec, outputs: Sequence[int]) -> specs.ModelSpec:
    return spec.replace(network=spec.network.replace(outputs=outputs), classes=len(outputs))


def _zoo_files(entry: ModelEntry, path: Path | None) -> _Files:
    if path is None:
        folder = download.fetch(entry)
        return _Files(folder, folder, fetched=True)
    if not path.exists():
        raise CheckpointError(f"cannot load {entry.name}: there is no file or folder {path}")
    folder = path if path.is_dir() else path.parent
    if any((folder / name).is_file() for name in SETTINGS_FILES):
        return _Files(path, folder, fetched=False)
    return _Files(path, download.fetch_settings(entry, folder), fetched=True)


def _own_files(source: str) -> _Files:
    folder = expand_home(source)
    if folder.is_dir():
        return _Files(folder, folder, fetched=False)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise ObjdetError(f"{folder} is not a folder, such as save_pretrained writes")
    folder = download.fetch_repository(source)
    return _Files(folder, folder, fetched=True)


def _network(files: _Files, config: Any, masks: bool) -> tuple[Any, dict[str, Any]]:
    """The model with its weights, and transformers' report on them."""
    import transformers

    if files.weights.is_dir():
        if file := files.only_weights:
            check_kind(file, file.name)
        builder, folder, tensors = model_class(masks), files.weights, None
    else:
        # The automatic classes insist on a folder.
        builders = (
            transformers.MODEL_FOR_INSTANCE_SEGMENTATION_MAPPING
            if masks
            else transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING
        )
        builder, folder = builders[type(config)], None
        tensors = read_checkpoint(files.weights).state_dict()
    with torch.random.fork_rng(devices=[]), _quietly():
        network, report = builder.from_pretrained(
            folder,
            config=config,
            state_dict=tensors,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # Its own error only points to the table that is hidden.
            **_LOCAL,
        )
    return network, report


def _unused_tensors(files: _Files, report: dict[str, Any]) -> list[str]:
    """Refuses weights that do not fit their config."""
    config = files.settings / "config.json"
    advice = "put the config.json that it was trained with beside it"
    if misfits := sorted(report["mismatched_keys"]):
        key, found, expected = misfits[0]
        raise CheckpointError(
            f"{key} has the shape {tuple(found)}, but {config} asks for {tuple(expected)}; {advice}"
        )
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"the checkpoint lacks the tensor {missing[0]}")
    unused = sorted(key for key in report["unexpected_keys"] if "num_batches" not in key)
    # A deeper model of the same width loads into a shallower one's settings, and answers wrongly.
    if files.came_alone and (layers := [key for key in unused if re.search(r"layers?\.\d", key)]):
        raise CheckpointError(f"it has more layers than {config}, such as {layers[0]}; {advice}")
    return unused


def _remembered_model(name: str, files: _Files) -> _Model:
    """Only the first load of these files asks transformers to read them."""
    for needed in SETTINGS_FILES:
        if not (files.settings / needed).is_file():
            raise CheckpointError(f"it has no {needed}; save the model and its image processor")
        check_kind(files.settings / needed, needed)
    weights = files.only_weights
    read = [weights, *sorted(files.settings.glob("*config.json"))] if weights else []
    memo = Memo(files.came_alone, *((path.name, file_digest(path)) for path in read))

    if weights and (known := memo.read()):
        tensors = take_places(known["places"], read_checkpoint(weights).tensors)
        model = _Model(specs.ModelSpec.model_validate(known["spec"]), known["labels"], tensors)
        unused = known["unused"]
    else:
        model, unused = _read_model(files)
        with suppress(CheckpointError):  # A file that only transformers reads.
            if weights and (places := find_places(model.tensors, read_checkpoint(weights).tensors)):
                spec = model.spec.model_dump(mode="json")
                memo.write(
                    {"spec": spec, "labels": model.labels, "places": places, "unused": unused}
                )
    if unused:
        logging.getLogger("objdet").warning("%s does not use the tensors %s", name, unused)
    return model


def _read_model(files: _Files) -> tuple[_Model, list[str]]:
    """Also gives the keys of the tensors that it leaves out."""
    from transformers import AutoImageProcessor

    folder = files.settings
    config = build_config((folder / "config.json").read_text(encoding="utf-8-sig"))
    if not hasattr(config, "num_queries") and config.model_type != "yolos":
        raise CheckpointError(f"{config.model_type} is not a detector that predicts boxes")
    masks = "RfDetrForInstanceSegmentation" in (config.architectures or ())
    network, report = _network(files, config, masks)
    unused = _unused_tensors(files, report)

    softmax = config.model_type in _SOFTMAX_TYPES
    queries = getattr(config, "num_queries", None) or config.num_detection_tokens
    network.config.name_or_path = ""
    spec = specs.ModelSpec(
        network=specs.Transformers(
            config=network.config.to_json_string(use_diff=False),
            outputs=tuple(range(config.num_labels)),
            activation="softmax" if softmax else "sigmoid",
            masks=masks,
        ),
        preprocess=read_processor(AutoImageProcessor.from_pretrained(folder, **_LOCAL)),
        classes=config.num_labels,
        thresholds=specs.Thresholds(
            # DETR's own demo shows scores above 0.7. Sigmoid scores run far lower.
            min_score=0.7 if softmax else 0.3,
            eval_min_score=0.0,
            max_detections=100 if config.model_type in _CAPPED_TYPES else queries,
        ),
    )
    # Copies, since transformers maps the file, which the user may overwrite.
    tensors = {
        KEY_PREFIX + k: v.to(torch.float32, copy=True) for k, v in network.state_dict().items()
    }
    labels = [config.id2label[index] for index in range(config.num_labels)]
    return _Model(spec, labels, tensors), unused


def _coco_outputs(stored: list[str], is_published: bool) -> Sequence[int]:
    """Where COCO's classes are, in order or by category id, if the model has those."""
    spelt = [_VOC_SPELLINGS.get(name, name.replace("_", " ")) for name in stored]
    for outputs in (range(len(coco.LABELS)), coco.CATEGORY_IDS):
        if len(stored) == outputs[-1] + 1 and (
            is_published or tuple(spelt[output] for output in outputs) == coco.LABELS
        ):
            return outputs
    return ()


@contextmanager
def _quietly() -> Iterator[None]:
    """Without transformers' table of tensors, which even its own checkpoints bring up."""
    logger = logging.getLogger("transformers.modeling_utils")

    def only_errors(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger.addFilter(only_errors)
    try:
        yield
    finally:
        logger.removeFilter(only_errors)
