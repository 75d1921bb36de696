"""Run a fine-tuned checkpoint, and keep it as one file that needs no config or labels again.

    python examples/own_checkpoint.py output/model_final.pth photo.jpg --labels train.json

With no arguments, a zoo model stands in for the checkpoint.
"""

import argparse
from pathlib import Path

import objdet

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("checkpoint", nargs="?", default="detr_resnet50")
parser.add_argument("photo", nargs="?", default=Path(__file__).with_name("coffee.jpg"))
parser.add_argument(
    "--config", help="a file, JSON or 'defaults', unless the checkpoint has its own"
)
parser.add_argument("--labels", help="a text file of class names, or COCO annotations")
parser.add_argument("--image-size", type=int)
args = parser.parse_args()

try:
    model = objdet.load(
        args.checkpoint, config=args.config, labels=args.labels, image_size=args.image_size
    )
    result = model.predict(args.photo)
except objdet.ObjdetError as error:
    raise SystemExit(error) from None

print(model)
for detection in result:
    print(f"{detection.label:20} {detection.score:.2f}  {[round(x) for x in detection.box]}")

# The fingerprint keeps two training runs' model_final.pth from sharing a name.
saved = Path("out") / f"{model.name}-{model.fingerprint[:8]}.safetensors"
model.save(saved)
print(f"Saved as {saved}, where it finds {len(objdet.load(saved).predict(args.photo))} objects")
