"""Fine-tune DETR on your own labelled photos, and try the result.

python examples/train.py DATASET [MINUTES]

Stop it whenever you like: the same command goes on from there.
"""

import sys

import objdet

dataset = sys.argv[1]
minutes = float(sys.argv[2]) if len(sys.argv) > 2 else 10
model = objdet.train("detr_resnet50", dataset, "runs/example", minutes=minutes)
print(f"classes: {', '.join(model.labels)}; threshold: {model.thresholds.min_score}")

# Later, and in any other program, it is an ordinary saved model.
model = objdet.load("runs/example/model.safetensors")
print(model, "\nruns/example/predictions.jpg shows what it finds")
