"""Find objects in a video and write an annotated copy. Needs the `video` extra.

python examples/video.py [VIDEO]
"""

import sys
from pathlib import Path

import objdet

STRIDE = 5


def panning_clip(path: Path) -> Path:
    """One second of a camera moving across the example photo."""
    photo = objdet.read_image(Path(__file__).with_name("coffee.jpg"))
    with objdet.VideoWriter(path, fps=25) as writer:
        for left in range(0, 100, 4):
            writer.write(photo[:, left : left + 500])
    return path


Path("out").mkdir(exist_ok=True)
video = sys.argv[1] if len(sys.argv) > 1 else panning_clip(Path("out/pan.mp4"))
model = objdet.load("detr_resnet50")

with objdet.VideoWriter("out/annotated.mp4", like=video, stride=STRIDE) as writer:
    for result in model.predict_many(objdet.read_frames(video, stride=STRIDE)):
        print(f"frame {result.frame} at {result.time:.2f} s: {dict(result.counts)}")
        writer.write(result.draw(), result.time)
print("wrote out/annotated.mp4")
