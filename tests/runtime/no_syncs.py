"""Checking, on the CPU, that code could be captured in a CUDA graph."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class NoSyncs(TorchDispatchMode):
    """Fails on what would make a GPU wait for the host, or the host for a GPU."""

    FORBIDDEN = ("_local_scalar_dense", "nonzero", "unique", "masked_select", "equal", "lift_fresh")

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.__name__
        assert not any(forbidden in name for forbidden in self.FORBIDDEN), name
        if name.startswith("index."):
            assert all(index is None or index.dtype != torch.bool for index in args[1])
        return operator(*args, **(kwargs or {}))
