"""Find small objects in a huge image by predicting on tiles.

python examples/tiles.py [IMAGE]
"""

import sys
from pathlib import Path

from PIL import Image

import objdet


def contact_sheet() -> Image.Image:
    """Thirty-two small copies of the example photo, standing in for an aerial or shelf photo."""
    photo = Image.open(Path(__file__).with_name("coffee.jpg")).resize((240, 160))
    sheet = Image.new("RGB", (2100, 740), "white")
    for row in range(4):
        for column in range(8):
            sheet.paste(photo, (20 + 260 * column, 20 + 180 * row))
    return sheet


image = sys.argv[1] if len(sys.argv) > 1 else contact_sheet()
model = objdet.load("detr_resnet50")
print("whole image:", model.predict(image))
result = model.predict(image, tile=640)
print("with tiles: ", result)

Path("out").mkdir(exist_ok=True)
result.draw().save("out/tiles.jpg", quality=90)
print("wrote out/tiles.jpg")
