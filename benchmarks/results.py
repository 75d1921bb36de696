"""Reading images, masks, rows, drawing and video, at the usual size and at ten times that.

python -m benchmarks.results
"""

import json
import tempfile
import timeit
from pathlib import Path

import av
import numpy as np
from PIL import ExifTags, Image

from objdet import Mask, Result, read_frames, read_image
from objdet.results import coco
from objdet.video import VideoWriter

PHOTO = Path(__file__).parents[1] / "examples" / "coffee.jpg"
FRAMES = 30


def picture(size):
    """The example photo at `size`, with the grain that makes real files slow to decode."""
    grain = np.random.default_rng(0).integers(0, 12, (*size[::-1], 1), np.uint8)
    return Image.fromarray(np.asarray(Image.open(PHOTO).resize(size)).clip(0, 243) + grain)


def fresh_result(size, count):
    """Detections whose masks are still 28 x 28 grids, as they come from a model."""
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 0.6, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0.02, 0.4, (count, 2))]) * (size * 2)
    grid = (1 - np.hypot(*np.indices((28, 28)) - 13.5) / 26).astype(np.float32)
    image = {"width": size[0], "height": size[1]}
    masks = [Mask.from_grid(grid, box, **image) for box in boxes.tolist()]
    scores, classes = np.linspace(1, 0.3, count), rng.integers(0, 80, count)
    return Result(boxes, scores, classes, labels=coco.LABELS, masks=masks, **image)


def milliseconds(action):
    return 1000 * min(timeit.repeat(action, number=1, repeat=3))


def reading(size, folder):
    photo, exif = picture(size), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo.save(plain := folder / "plain.jpg", quality=90)
    photo.save(turned := folder / "turned.jpg", quality=90, exif=exif)
    return {
        "Pillow's decoding alone": milliseconds(lambda: Image.open(plain).load()),
        "`read_image`": milliseconds(lambda: read_image(plain)),
        "`read_image`, stored sideways": milliseconds(lambda: read_image(turned)),
    }


def results(size, count):
    pixels, row = np.asarray(picture(size)), fresh_result(size, count).to_dict()
    actions = {
        "Paste and `to_rle`": lambda result: [mask.to_rle() for mask in result.masks],
        "Paste and `to_numpy`": lambda result: [mask.to_numpy().shape for mask in result.masks],
        "Paste and `to_polygons`": lambda result: [mask.to_polygons() for mask in result.masks],
        "`to_dict` and JSON": lambda result: json.dumps(result.to_dict()),
        "`to_coco`": lambda result: result.to_coco(1),
        "`draw`": lambda result: result.draw(pixels),
    }
    times = {
        name: milliseconds(lambda action=action: action(fresh_result(size, count)))
        for name, action in actions.items()
    }
    return times | {"`from_dict`": milliseconds(lambda: Result.from_dict(row))}


def video(size, folder):
    width, height = size
    scene = picture((width + 4 * FRAMES, height))
    pictures = [scene.crop((4 * n, 0, 4 * n + width, height)) for n in range(FRAMES)]
    with av.open(source := folder / "source.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast"})
        stream.codec_context.width, stream.codec_context.height = size
        for frame in [*map(av.VideoFrame.from_image, pictures), None]:
            container.mux(stream.encode(frame))

    def write():
        with VideoWriter(folder / "copy.mp4", like=source) as writer:
            for index, image in enumerate(pictures):
                writer.write(image, index / 30)

    return {
        "`read_frames`, a frame": milliseconds(lambda: sum(1 for _ in read_frames(source)))
        / FRAMES,
        "`VideoWriter`, a frame": milliseconds(write) / FRAMES,
    }


def print_table(columns):
    print(f"| Milliseconds | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for name in next(iter(columns.values())):
        print(f"| {name} | {' | '.join(f'{times[name]:.1f}' for times in columns.values())} |")
    print(flush=True)


def main():
    Image.MAX_IMAGE_PIXELS = None
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print_table({
            "12-megapixel JPEG": reading((4000, 3000), folder),
            "120-megapixel JPEG": reading((12_640, 9480), folder),
        })  # fmt: skip
        print_table({
            "100 masks, 640 x 480": results((640, 480), 100),
            "1,000 masks, 640 x 480": results((640, 480), 1000),
            "100 masks, 2024 x 1518": results((2024, 1518), 100),
        })  # fmt: skip
        print_table({
            "1280 x 720 video": video((1280, 720), folder),
            "3840 x 2160 video": video((3840, 2160), folder),
        })  # fmt: skip


if __name__ == "__main__":
    main()
