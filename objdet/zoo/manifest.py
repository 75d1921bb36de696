"""The zoo's entries, from weights_manifest.json. Reading them does not import torch."""

from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from objdet.errors import unknown_name
from objdet.specs import ModelSpec, Spec

DEFAULT_MODEL = "detr_resnet50"
# What transformers needs beside a model's weights.
SETTINGS_FILES = ("config.json", "preprocessor_config.json")


class Checksum(Spec):
    """`digest` may be only the start of the hash: most origins put just that in the file name."""

    algorithm: Literal["sha256", "md5"]
    digest: Annotated[str, Field(pattern="^[0-9a-f]{6,64}$")]


class HubFile(Spec):
    """A file on the Hugging Face Hub."""

    repo: str
    filename: str
    revision: str = "main"

    @property
    def url(self) -> str:
        return f"https://huggingface.co/{self.repo}/resolve/{self.revision}/{self.filename}"


class WebFile(Spec):
    url: str

    @property
    def filename(self) -> str:
        return self.url.rpartition("/")[2]


class ModelEntry(Spec):
    """One model of the zoo.

    `origin` is a key of `objdet.checkpoints.origins.ORIGINS`.
    `spec` describes the published file's outputs, and is None where transformers builds the
    network. `labels` says how those outputs map to COCO's 80 names: one to one (`coco`), or by
    category id, counted from 1 (`coco_from_1`) or with an unused output 0 (`coco_from_0`).
    `checked` says what objdet's answers were compared on.
    """

    name: str
    origin: str
    source: HubFile | WebFile
    checksum: Checksum | None = None
    licence: str
    box_ap: float | None = None
    mask_ap: float | None = None
    checked: Literal["published weights", "seeded weights"]
    labels: Literal["coco", "coco_from_0", "coco_from_1"] = "coco"
    spec: ModelSpec | None = None

    @property
    def urls(self) -> tuple[str, ...]:
        """Every file that the model needs, the weights first."""
        folder = self.source.url.rpartition("/")[0]
        settings = () if self.spec else SETTINGS_FILES
        return self.source.url, *(f"{folder}/{name}" for name in settings)


class _Manifest(Spec):
    models: tuple[ModelEntry, ...]


def manifest_path() -> Path:
    """A wheel carries the manifest inside the package; a checkout keeps it beside it."""
    path = Path(__file__).parent.with_name("weights_manifest.json")
    return path if path.exists() else path.parent.with_name(path.name)


@cache
def list_models() -> tuple[ModelEntry, ...]:
    """Every model that `objdet.load` knows by name."""
    return _Manifest.model_validate_json(manifest_path().read_bytes()).models


def find_model(name: str) -> ModelEntry:
    entries = {entry.name: entry for entry in list_models()}
    if name not in entries:
        raise unknown_name("model", name, entries)
    return entries[name]
