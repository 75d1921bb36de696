"""The CUDA path: Triton kernels, CUDA graphs, pinned copies, and one host sync for each batch."""

from objdet.runtime.cuda.engine import CudaEngine

__all__ = ["CudaEngine"]
