"""Ways out of objdet."""

from objdet.export.graph import export_onnx

__all__ = ["export_onnx"]
