"""How long each zoo model took in the speed benchmark."""

from importlib.resources import files
from json import loads


def measured_times() -> dict[str, dict[str, int]]:
    """Milliseconds an image on two CPU cores: by model, then by `core`, `openvino` or `peer`."""
    times: dict[str, dict[str, int]] = loads(files(__package__).joinpath("times.json").read_bytes())
    return times
