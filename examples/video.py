"""Find objects in a video and write an annotated copy. Needs the `video` extra.

python examples/video.py [VIDEO]
"""

import sys
from collections import deque
from pathlib import Path

from PIL import Image

import objdet
from objdet.errors import import_extra
from objdet.video import VideoWriter

av = import_extra("av", "video", "this example")

STRIDE = 5


def panning_clip(path: Path) -> Path:
    """One second of a camera moving across the example photo."""
    photo = Image.open(Path(__file__).with_name("coffee.jpg"))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=25, width=500, height=400)
        for left in range(0, 100, 4):
            frame = av.VideoFrame.from_image(photo.crop((left, 0, left + 500, 400)))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


Path("out").mkdir(exist_ok=True)
video = sys.argv[1] if len(sys.argv) > 1 else panning_clip(Path("out/pan.mp4"))
model = objdet.load("detr_resnet50")

waiting = deque()  # Results come in order, a batch or so behind the frames.


def frames():
    for frame in objdet.read_frames(video, stride=STRIDE):
        waiting.append((frame.index, frame.time))
        yield frame


with VideoWriter("out/annotated.mp4", like=video, stride=STRIDE) as writer:
    for result in model.predict_many(frames()):
        index, time = waiting.popleft()
        print(f"frame {index} at {time:.2f} s: {result}")
        writer.write(result.draw(), time)
print("wrote out/annotated.mp4")
