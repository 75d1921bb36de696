"""Seeded sizes of photos."""

import random


def photo_sizes(count):
    """Like COCO's: 640 or 500 px long, mostly 4:3 or 3:2, and a fifth cropped to other shapes."""
    rng = random.Random(0)
    common = {480: 34, 427: 19, 426: 9, 428: 5, 425: 4, 424: 2, 360: 2, 640: 3, 478: 2}
    for _ in range(count):
        short = rng.choices(list(common), list(common.values()))[0]
        if rng.random() < 0.2:
            short = round(rng.triangular(300, 640, 450) / 4) * 4
        long, short = (640, short) if rng.random() < 0.85 else (500, round(short * 500 / 640))
        yield (short, long) if rng.random() < 0.75 else (long, short)
