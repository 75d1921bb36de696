"""The OpenVINO backend, and int8."""

from objdet.runtime.openvino.compiled import import_quietly
from objdet.runtime.openvino.conversion import compile_stages

__all__ = ["compile_stages", "import_quietly"]
