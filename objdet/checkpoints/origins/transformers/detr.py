"""A DETR that transformers saved, put in objdet's own network by a zoo name."""

from pathlib import Path

from objdet.checkpoints.configs.files import files_beside, read_json_settings
from objdet.checkpoints.configs.section import Section
from objdet.checkpoints.containers.reading import Checkpoint
from objdet.checkpoints.origins.transformers.processor import BILINEAR
from objdet.checkpoints.recipe import Hints, Recipe
from objdet.errors import CheckpointError
from objdet.specs import Detr, Fit, Preprocess


def read(_: Checkpoint, __: Hints) -> Recipe:
    """A file alone does not say which network transformers would build for it."""
    raise CheckpointError(
        'it is from transformers; load its folder as "hf:FOLDER", or, if it is a DETR with '
        'ResNet-50, use objdet.load("detr_resnet50", weights=...)'
    )


def read_as_zoo_model(checkpoint: Checkpoint, hints: Hints, zoo: Recipe) -> Recipe:
    """Check the settings beside the file that its tensors' shapes do not show."""
    assert isinstance(zoo.spec.network, Detr)
    for path in files_beside(checkpoint.path, (".json",), rb'"(detr"|Detr\w+")'):
        try:
            if path.name == "config.json":
                _check_network(_settings(path), zoo.spec.network)
            elif path.name == "preprocessor_config.json":
                _check_pixels(_settings(path), zoo.spec.preprocess, hints)
        except CheckpointError as error:
            raise CheckpointError(
                f"its config ({path}) disagrees with that model ({error}); to use that config, "
                f'load "hf:{path.parent}"'
            ) from error
    return zoo


def _settings(path: Path) -> Section:
    return Section(read_json_settings(path, "a .json file"))


def _check_network(config: Section, network: Detr) -> None:
    config.require(dilation=False, activation_function="relu", position_embedding_type="sine")
    config.require(encoder_attention_heads=network.heads, decoder_attention_heads=network.heads)


def _check_pixels(config: Section, pixels: Preprocess, hints: Hints) -> None:
    assert isinstance(pixels.size, Fit)
    config.require(do_resize=True, do_rescale=True, rescale_factor=1 / 255, do_normalize=True)
    config.require(resample=BILINEAR, pad_size=None)
    for key, values in (("image_mean", pixels.mean), ("image_std", pixels.std)):
        config.require(**{key: tuple(round(value / 255, 6) for value in values)})
    if hints.image_size:
        return
    config.require(max_size=pixels.size.longer)
    if config.get("size", type, int) is dict:
        size = config.section("size")
        size.require(shortest_edge=pixels.size.shorter, longest_edge=pixels.size.longer)
        size.require(height=None, width=None, max_height=None, max_width=None)
    else:
        config.require(size=pixels.size.shorter)
