"""Fetching what transformers needs from a repository on the Hub, once, and no code."""

from pathlib import Path

from objdet.checkpoints.download import hub_without_telemetry
from objdet.errors import DownloadError, first_line

_SETTINGS = ("config.json", "preprocessor_config.json")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def fetch_repository(repo: str) -> Path:
    """The folder in the Hub's cache. If it is complete, the network is not used."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        if isinstance(config := try_to_load_from_cache(repo, _SETTINGS[0]), str):
            present = {path.name for path in Path(config).parent.iterdir() if path.is_file()}
            if present.issuperset(_SETTINGS) and present.intersection(_WEIGHTS):
                return Path(config).parent
        with hub_without_telemetry():
            folder = Path(hf_hub_download(repo, _SETTINGS[0])).parent
            # The folder is named by its commit, which keeps the files in step.
            hf_hub_download(repo, _SETTINGS[1], revision=folder.name)
            try:
                hf_hub_download(repo, _WEIGHTS[0], revision=folder.name)
            except RemoteEntryNotFoundError:
                hf_hub_download(repo, _WEIGHTS[1], revision=folder.name)
    except Exception as error:  # Its errors come from several HTTP libraries, with no common base.
        cause = first_line(error.__cause__ or error)
        raise DownloadError(
            f"could not download https://huggingface.co/{repo} ({cause}). Put its "
            f'{", ".join(_SETTINGS)} and {_WEIGHTS[0]} in a folder, and load "hf:FOLDER"'
        ) from error
    return folder
