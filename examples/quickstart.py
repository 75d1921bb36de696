"""Find the objects in a photo, print them and draw them.

python examples/quickstart.py [PHOTO] [MODEL]
"""

import sys
from pathlib import Path

import objdet

photo = sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_name("coffee.jpg")
model = objdet.load(sys.argv[2] if len(sys.argv) > 2 else "detr_resnet50")
result = model.predict(photo)
for d in result:
    print(f"{d.label:15} {d.score:.2f}", [round(corner) for corner in d.box], d.mask or "")
result.draw().save("quickstart.png")
print("The picture is in quickstart.png")
