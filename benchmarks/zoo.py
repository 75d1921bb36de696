"""Time every zoo model, and YOLO26 under Ultralytics if that is installed, in one run.

    python -m benchmarks.zoo --photos FOLDER [MODEL ...]

The figures go to objdet/zoo/times.json and benchmarks/yolo26.json, for `benchmarks.pages`.
"""

import json
from importlib.util import find_spec
from pathlib import Path

import objdet
from benchmarks import speed
from benchmarks.ultralytics_peer import is_yolo
from objdet.runtime.target import Target
from objdet.zoo.manifest import find_model

ROOT = Path(__file__).parent.parent
ZOO_TIMES, YOLO_TIMES = ROOT / "objdet" / "zoo" / "times.json", ROOT / "benchmarks" / "yolo26.json"
# Ultralytics' published AP on COCO val2017: of boxes, or for -seg of masks.
YOLO_AP = {
    "yolo26n": 40.9,
    "yolo26s": 48.6,
    "yolo26m": 53.1,
    "yolo26n-seg": 33.9,
    "yolo26s-seg": 40.0,
    "yolo26m-seg": 44.1,
}
# Calibrating takes a while, so only those that rival a YOLO26 run in int8.
IN_INT8 = "dfine_nano", "dfine_small", "rf_detr_small", "rf_detr_seg_nano", "rf_detr_seg_small"
# Each becomes an object. Masks cost time, so a YOLO must find about as many as its rivals.
FIRING_CELLS = 10


def contenders_for(name):
    if is_yolo(name):
        return ["peer", "exported peer"]
    spec = find_model(name).spec
    if spec is None:
        return ["peer", "core", "openvino"] + ["int8"] * (name in IN_INT8)
    return ["core"] + ["openvino"] * (Target("cpu").settle(spec).backend == "openvino")


def save(model, figures):
    path = YOLO_TIMES if is_yolo(model) else ZOO_TIMES
    saved = json.loads(path.read_text()) if path.exists() else {}
    saved[model] = {name: round(row["ms"]) for name, row in figures.items()}
    path.write_text(json.dumps(saved, indent=1) + "\n")


def main():
    models = [entry.name for entry in objdet.list_models()]
    models += list(YOLO_AP) if find_spec("ultralytics") else []
    options = speed.argument_parser(__doc__, models).parse_args()
    for model, figures in speed.report(options, contenders_for, firing_cells=FIRING_CELLS):
        save(model, figures)


if __name__ == "__main__":
    main()
