"""A dataset of drawn shapes, in COCO's format, that any detector can learn."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

# Each shape's number of corners, and its colour.
SHAPES = {"triangle": (3, (220, 40, 40)), "disc": (16, (40, 90, 230))}


def draw_split(folder, count, seed=0, size=(96, 96), masks=True):
    """Images with one shape in each half, and their annotation file, whose path is returned."""
    folder, random = Path(folder), np.random.RandomState(seed)
    folder.mkdir(parents=True)
    width, height = size
    images, annotations = [], []
    for image_id in range(count):
        image = Image.fromarray(random.randint(90, 150, (height, width, 3), dtype=np.uint8))
        for half in (0, 1):
            class_id = random.randint(len(SHAPES))
            corners, colour = list(SHAPES.values())[class_id]
            radius = random.uniform(0.18, 0.24) * min(size)
            x = half * width / 2 + random.uniform(radius, width / 2 - radius)
            y = random.uniform(radius, height - radius)
            angles = np.arange(corners) * 2 * np.pi / corners
            points = np.stack([x + radius * np.sin(angles), y - radius * np.cos(angles)], axis=1)
            outline = points.ravel().tolist()
            ImageDraw.Draw(image).polygon(outline, colour)
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": class_id + 1,
                    "bbox": [*points.min(0), *np.ptp(points, axis=0)],
                    **({"segmentation": [outline]} if masks else {}),
                }
            )
        image.save(folder / f"{image_id}.png")
        images.append(
            {"id": image_id, "file_name": f"{image_id}.png", "width": width, "height": height}
        )
    categories = [{"id": index + 1, "name": name} for index, name in enumerate(SHAPES)]
    path = folder / "_annotations.coco.json"
    content = {"images": images, "annotations": annotations, "categories": categories}
    path.write_text(json.dumps(content), encoding="utf-8")
    return path
