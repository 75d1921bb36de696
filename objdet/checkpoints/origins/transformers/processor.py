"""A transformers image processor's settings as a spec."""

from typing import Any

import torch

from objdet import specs
from objdet.errors import CheckpointError

BILINEAR, _BICUBIC = 2, 3  # Pillow's numbers for them.


def read_processor(processor: Any) -> specs.Preprocess:
    kind = type(processor).__name__
    resample = int(processor.resample)
    if resample != (_BICUBIC if kind.startswith("PPDocLayout") else BILINEAR):
        raise CheckpointError(f"its image processor's resample={resample} is not supported")
    filters = {"PPDocLayout": "bicubic", "RfDetr": "float"}
    unit = 1 / processor.rescale_factor if processor.do_rescale else 1.0
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    canvas = processor.pad_size if processor.do_pad else None
    return specs.Preprocess.model_validate(
        {
            "size": _size(processor.size, kind) if processor.do_resize else None,
            "filter": next((f for start, f in filters.items() if kind.startswith(start)), "torch"),
            "mean": (torch.tensor(mean, dtype=torch.float64) * unit).expand(3).tolist(),
            "std": (torch.tensor(std, dtype=torch.float64) * unit).expand(3).tolist(),
            "canvas": (canvas["height"], canvas["width"]) if canvas else (1, 1),
        }
    )


def _size(size: Any, kind: str) -> specs.Spec:
    if size.shortest_edge and size.longest_edge:
        return specs.Fit(
            shorter=size.shortest_edge,
            longer=size.longest_edge,
            rounding="shorter_first",
            multiple=16 if kind.startswith("Yolos") else 1,
        )
    if size.max_height and size.max_width:
        return specs.Within(height=size.max_height, width=size.max_width)
    if size.height and size.width:
        return specs.Stretch(height=size.height, width=size.width)
    raise CheckpointError(f"its image processor's size {dict(size)} is not supported")
