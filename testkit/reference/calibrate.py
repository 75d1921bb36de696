"""Finds a healthy seeded layout (see seeded.py) for any torch module."""

import json
import math
import re
from pathlib import Path

import torch

from .seeded import seeded_tensor


def initial_layout(model, residual_gain=0.25, residual_norm=r"(bn3|conv3\.norm)\.weight$"):
    """He-scaled filters and non-trivial norm statistics; a block's last norm is kept small."""
    layout = {}
    for key, tensor in model.state_dict().items():
        entry = {"shape": list(tensor.shape)}
        if not tensor.is_floating_point():
            entry.update(
                dtype=str(tensor.dtype).removeprefix("torch."), values=tensor.flatten().tolist()
            )
        elif tensor.ndim > 1:
            entry.update(mean=0.0, std=float(f"{math.sqrt(2 / tensor[0].numel()):.4g}"))
        elif key.endswith("running_var"):
            entry.update(mean=1.0, std=0.2)
        elif key.endswith("weight"):
            gain = residual_gain if re.search(residual_norm, key) else 1.0
            entry.update(mean=gain, std=0.15 * gain)
        else:
            entry.update(mean=0.0, std=0.05)
        layout[key] = entry
    return layout


def apply(model, layout):
    model.load_state_dict({key: seeded_tensor(key, entry) for key, entry in layout.items()})


@torch.no_grad()
def calibrate(model, layout, run, targets=None):
    """Rescale each filter bank, in one call of `run()`, to an output spread of 1 or its target.

    `targets` maps a regular expression on module names to the wanted spread.
    """
    apply(model, layout)
    seen, handles = set(), []

    def hook_for(name):
        def hook(module, args, output):
            if name in seen or output.numel() < 2:
                return None
            seen.add(name)
            wanted = next((v for k, v in (targets or {}).items() if re.search(k, name)), 1.0)
            entry = layout[f"{name}.weight"]
            entry["std"] = float(f"{entry['std'] * wanted / output.std().item():.4g}")
            module.weight.copy_(seeded_tensor(f"{name}.weight", entry))
            return module.forward(*args)

        return hook

    for name, module in model.named_modules():
        weight = getattr(module, "weight", None)
        if (
            torch.is_tensor(weight)
            and weight.ndim > 1
            and "std" in layout.get(f"{name}.weight", {})
        ):
            handles.append(module.register_forward_hook(hook_for(name)))
    run()
    for handle in handles:
        handle.remove()


def save(layout, path):
    rows = (f"{json.dumps(k)}:{json.dumps(v, separators=(',', ':'))}" for k, v in layout.items())
    Path(path).write_text("{\n" + ",\n".join(rows) + "\n}\n")
