"""Many images at once: folders, result files and Ray."""

from importlib import import_module


def __getattr__(name: str) -> object:
    """Lets `objdet.scoring.ray_data` follow a bare `import objdet`, without importing it sooner."""
    if name not in ("ray_data", "ray_session"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
