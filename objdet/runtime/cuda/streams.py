"""The streams that objdet uses on each device."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

# torch hands out streams in turn from a pool of 32 for each priority. Applications and NCCL draw
# from priorities 0 and -1, so the pool of the highest one is left for captures.
_CAPTURE_PRIORITY = -3
_POOL_SIZE = 32


class Queue:
    """One device's lock and streams, which all models on it share."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lock = threading.Lock()
        self.uploads, self.compute = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def upload(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """On a stream of its own, so that the copies overlap the batch before."""
        with torch.cuda.stream(self.uploads):
            copies = [x.pin_memory().to(self.device, non_blocking=True) for x in tensors]
        self.compute.wait_stream(self.uploads)
        for copy in copies:
            copy.record_stream(self.compute)
        return copies


QUEUES: dict[torch.device, Queue] = {}
_taken: dict[torch.cuda.Stream, object] = {}


def queue_of(device: torch.device) -> Queue:
    return QUEUES.setdefault(device, Queue(device))


def take_private_stream(device: torch.device) -> torch.cuda.Stream:
    """A stream that nothing else in objdet uses until it is given back."""
    ticket = object()
    for _ in range(_POOL_SIZE):
        stream = torch.cuda.Stream(device, priority=_CAPTURE_PRIORITY)
        if _taken.setdefault(stream, ticket) is ticket:
            return stream
    raise RuntimeError(f"{_POOL_SIZE} models on {device} have graphs already")


def give_back_stream(stream: torch.cuda.Stream) -> None:
    del _taken[stream]
