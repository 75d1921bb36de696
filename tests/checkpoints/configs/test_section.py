import json
import random
import re

import pytest

from objdet import CheckpointError, ObjdetError
from objdet.checkpoints.containers.reading import Checkpoint
from objdet.checkpoints.origins import mmdetection
from objdet.checkpoints.recipe import Hints
from objdet.checkpoints.resolve import resolve
from testkit.reference.configs import changed
from tests.checkpoints.checkpoint_files import (
    CASES,
    DETECTRON2,
    MMDETECTION,
    NARROW_DETECTRON2,
    NARROW_MMDETECTION,
    as_python,
    detectron2_config,
    mmdetection_settings,
    narrow_tensors,
    save,
)
from tests.checkpoints.support import (
    RESIZE,
    from_python,
)


def test_every_unknown_key_is_listed_at_once(from_yaml):
    with pytest.raises(CheckpointError, match=r"MODEL.A = 1, .*MODEL.RPN.B = 2.* not supported"):
        from_yaml(detectron2_config({"MODEL.A": 1, "MODEL.RPN.B": 2}))
    keys = [f"{RESIZE}.a", "model.neck.b", "model.backbone.c", "model.test_cfg.rcnn.d"]
    with pytest.raises(CheckpointError) as caught:
        from_python(mmdetection_settings(dict.fromkeys(keys, 1)))
    assert sorted(re.findall(r"\.(\w) = 1", str(caught.value))) == list("abcd")


def test_configs_saved_on_windows(from_yaml, tmp_path):
    text = (CASES / DETECTRON2 / "config.yaml").read_text()
    assert from_yaml("\ufeff# été\r\n" + text.replace("\n", "\r\n")) == from_yaml(text)
    text, path = (CASES / MMDETECTION / "config.txt").read_text(), tmp_path / "config.py"
    path.write_text("# été\n" + text, encoding="utf-8-sig", newline="\r\n")
    assert mmdetection.read(Checkpoint(path, {}), Hints(path)).spec == from_python(text)


def paths(value, prefix=()):
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield ".".join((*prefix, str(key)))
        if isinstance(item, dict | list):
            yield from paths(item, (*prefix, str(key)))


@pytest.mark.parametrize("case", [DETECTRON2, MMDETECTION])
def test_fuzzed_configs_load_or_give_a_one_line_error(tmp_path, case):
    weights, config = save(narrow_tensors(case), tmp_path / "a.pth"), tmp_path / "config"
    rng, refused = random.Random(case), 0
    odd = [None, True, 0, -1, 3, 0.5, 10**30, "", "a\nb", [], [[]], [0], [[1], 2], {}, {"type": 1}]
    for attempt in range(40):
        if case == DETECTRON2:
            settings, write = json.loads(detectron2_config(NARROW_DETECTRON2)), json.dumps
        else:
            settings, write = mmdetection_settings(NARROW_MMDETECTION), as_python
        read = [path for path in paths(settings) if path.startswith(("MODEL", "model", "test_d"))]
        text = write(changed(settings, {rng.choice(read): rng.choice(odd)}))
        if attempt % 4 == 0:
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice("[]{}:,'\"\\&*!\n\0") + text[at + 1 :]
        config.write_text(text)
        try:
            resolve(weights, config=config)
        except ObjdetError as error:
            assert "\n" not in str(error)
            refused += 1
    assert 10 < refused < 40
