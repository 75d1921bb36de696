"""Fetching published models, once. Importing this module does not import torch.

Later releases must keep finding files at `cache_path`.
"""

import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path

from objdet.errors import DownloadError
from objdet.files.atomic import replacing
from objdet.files.cache import cache_dir
from objdet.zoo.failures import explaining_failure
from objdet.zoo.manifest import SETTINGS_FILES, HubFile, ModelEntry
from objdet.zoo.repositories import Repository
from objdet.zoo.verification import file_digest as file_digest
from objdet.zoo.web import download_file

TRANSFORMERS_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_SETTINGS = " and ".join(SETTINGS_FILES)


def cache_path(entry: ModelEntry) -> Path:
    """Where objdet's own cache holds an entry's weights, downloaded or put there by hand."""
    return cache_dir() / "weights" / entry.name / entry.source.filename


def cached(entry: ModelEntry) -> Path | None:
    """What `fetch` gives, if it is on disk. This never uses the network."""
    path = cache_path(entry)
    if _is_file(path):
        return _as_fetched(entry, path.parent) if entry.spec or has_settings(path.parent) else None
    if isinstance(entry.source, HubFile) and (
        snapshot := _repository(entry).cached(any_revision=True)
    ):
        return _as_fetched(entry, snapshot)
    return None


def fetch(entry: ModelEntry) -> Path:
    """The entry's file, downloaded and verified unless it is cached.

    For a model that transformers builds, it is the folder with its weights and settings.
    """
    if found := cached(entry):
        return found
    path = cache_path(entry)
    if entry.spec is None and _is_file(path):
        _add_settings(entry, path.parent)
        return path.parent
    beside = "" if entry.spec else f" with its {_SETTINGS}"
    advice = f"Fetch it by hand{beside}, and pass it as weights= or --weights"
    with explaining_failure(entry.source.url, advice):
        if isinstance(entry.source, HubFile):
            return _as_fetched(entry, _repository(entry).download())
        download_file(entry.source.url, path, entry.checksum)
        return path


def fetch_settings(entry: ModelEntry, weights_folder: Path) -> Path:
    """A folder with a transformers entry's published settings, for weights that came alone."""
    if has_settings(own := cache_path(entry).parent):
        return own
    repository = replace(_repository(entry), weights=())
    advice = f"Fetch them by hand, and put them in {weights_folder}"
    with explaining_failure(" and ".join(entry.urls[1:]), advice):
        return repository.cached(any_revision=True) or repository.download()


def fetch_repository(name: str) -> Path:
    """The folder of any transformers model on the Hub: its weights and settings, and no code."""
    repository = Repository(name, settings=SETTINGS_FILES, weights=TRANSFORMERS_WEIGHTS)
    advice = f'Put its {TRANSFORMERS_WEIGHTS[0]}, {_SETTINGS} in a folder, and load "hf:FOLDER"'
    try:
        with explaining_failure(f"https://huggingface.co/{name}", advice):
            return repository.cached(any_revision=False) or repository.download()
    except DownloadError:
        # Another commit of someone's own repository may be another model, so it comes last.
        if (snapshot := repository.cached(any_revision=True)) is None:
            raise
    logging.getLogger("objdet").warning(
        "could not download the main branch of %s; using its cached commit %s", name, snapshot.name
    )
    return snapshot


def has_settings(folder: Path) -> bool:
    return all(_is_file(folder / name) for name in SETTINGS_FILES)


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  (Path.is_file raises in an unreadable folder)


def _as_fetched(entry: ModelEntry, folder: Path) -> Path:
    return folder / entry.source.filename if entry.spec else folder


def _repository(entry: ModelEntry) -> Repository:
    source = entry.source
    assert isinstance(source, HubFile)
    if entry.spec:
        return Repository(source.repo, source.revision, (), (source.filename,), entry.checksum)
    return Repository(
        source.repo, source.revision, SETTINGS_FILES, TRANSFORMERS_WEIGHTS, entry.checksum
    )


def _add_settings(entry: ModelEntry, folder: Path) -> None:
    """Complete a folder of the cache into which only the weights were put."""
    published = fetch_settings(entry, folder)
    with explaining_failure(f"the settings of {entry.name}", f"Put {_SETTINGS} in {folder}"):
        for name in SETTINGS_FILES:
            if not _is_file(folder / name):
                with replacing(folder / name) as partial:
                    shutil.copyfile(published / name, partial)
