"""Score a folder into a results file that resumes, then read the rows back.

    python examples/folder.py [FOLDER]

Run it twice: the second run finds its work done.
"""

import json
import sys
from pathlib import Path

import objdet

folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
out = Path("out") / folder.resolve().name
results = out / "results.jsonl"

model = objdet.load("detr_resnet50")
summary = objdet.score_folder(model, folder, results, draw=out / "drawn")
print(f"{summary.scored} scored now, {summary.resumed} before; see {out}")
for image, error in summary.failures:
    print(f"{image} failed: {error}")

with results.open(encoding="utf-8") as lines:
    for row in map(json.loads, lines):
        if "error" not in row:
            print(objdet.Result.from_dict(row))
