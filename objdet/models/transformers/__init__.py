"""The detectors whose checkpoints and configs are transformers'."""

from objdet.models.transformers.network import Transformers
from objdet.models.transformers.original import build_config, model_class

__all__ = ["Transformers", "build_config", "model_class"]
