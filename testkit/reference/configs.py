"""The reference cases' configs as dicts, with changes."""

import json
from functools import cache

import yaml

from objdet.checkpoints.origins.mmdetection.config import parse_config
from testkit.seeded_models import REFERENCE

# As a change, this removes a setting.
ABSENT = object()


def changed(config, changes):
    """`config` with values set by dotted path, in which a number indexes a list."""
    for path, value in changes.items():
        *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
        group = config
        for key in parents:
            group = group[key] if isinstance(key, int) else group.setdefault(key, {})
        if value is ABSENT:
            del group[last]
        else:
            group[last] = json.loads(json.dumps(value))
    return config


def case_config(case, changes=()):
    return changed(json.loads(_as_json(case)), dict(changes))


@cache
def _as_json(case):
    (path,) = (REFERENCE / "cases" / case).glob("config.*")
    text = path.read_text(encoding="utf-8")
    return json.dumps(yaml.safe_load(text) if path.suffix == ".yaml" else parse_config(text, case))


def rtmdet_size(widen, deepen, neck_blocks):
    """The changes that make an RTMDet of another size."""
    width = int(256 * widen)
    return {
        "model.backbone.widen_factor": widen,
        "model.backbone.deepen_factor": deepen,
        "model.neck.in_channels": [width, 2 * width, 4 * width],
        "model.neck.out_channels": width,
        "model.neck.num_csp_blocks": neck_blocks,
        "model.bbox_head.in_channels": width,
        "model.bbox_head.feat_channels": width,
    }


def published_rtmdet(name):
    """The config of one of the zoo's, by the recorded one of its kind."""
    size = name.split("_")[-2]
    factors = {
        "tiny": (0.375, 0.167, 1),
        "small": (0.5, 0.33, 1),
        "medium": (0.75, 0.67, 2),
        "large": (1, 1, 3),
        "xlarge": (1.25, 1.33, 4),
    }
    changes = rtmdet_size(*factors[size])
    if "_ins_" in name:
        return case_config("rtmdet_ins_small_mmdet", changes)
    changes["model.bbox_head.exp_on_reg"] = size not in ("tiny", "small")
    return case_config("rtmdet_tiny_mmdet", changes)
