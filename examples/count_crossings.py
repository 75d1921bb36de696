"""Track the objects in a video, and count those that cross a vertical line through its middle.

    python examples/count_crossings.py [VIDEO]

It needs the `video` and `supervision` extras. supervision has no tracker of its own, so a small one
is here. For crowds, put `trackers.ByteTrackTracker()` in its place (`pip install trackers`).
"""

import sys
from itertools import count
from pathlib import Path

import numpy as np
import supervision as sv

import objdet


class OverlapTracker:
    """Gives a box the id of the one that it overlaps most in the frame before."""

    def __init__(self, min_iou: float = 0.2) -> None:
        self.min_iou, self.new_ids, self.before = min_iou, count(), sv.Detections.empty()

    def update(self, detections: sv.Detections) -> sv.Detections:
        ious = sv.box_iou_batch(detections.xyxy, self.before.xyxy)
        ids = []
        for overlaps in ious:
            if overlaps.max(initial=0) > self.min_iou:
                match = overlaps.argmax()
                ids.append(self.before.tracker_id[match])
                ious[:, match] = 0  # Each earlier box is matched once.
            else:
                ids.append(next(self.new_ids))
        detections.tracker_id, self.before = np.array(ids, int), detections
        return detections


def sliding_clip(path: Path) -> Path:
    """The example photo, moving from left to right."""
    photo = objdet.read_image(Path(__file__).with_name("coffee.jpg"))[::2, ::2]
    with objdet.VideoWriter(path, fps=5) as writer:
        for left in range(80, 260, 35):
            writer.write(np.pad(photo, ((0, 0), (left, 340 - left), (0, 0))))
    return path


Path("out").mkdir(exist_ok=True)
video = sys.argv[1] if len(sys.argv) > 1 else sliding_clip(Path("out/slide.mp4"))
height, width, _ = next(objdet.read_frames(video)).pixels.shape
top, bottom = sv.Point(width // 2, 0), sv.Point(width // 2, height)
line = sv.LineZone(top, bottom, triggering_anchors=[sv.Position.CENTER])
tracker, line_annotator = OverlapTracker(), sv.LineZoneAnnotator()

model = objdet.load("detr_resnet50")
with objdet.VideoWriter("out/counted.mp4", like=video) as writer:
    for result in model.predict_many(video, merge_classes=True):
        line.trigger(tracker.update(result.to_supervision()))
        writer.write(line_annotator.annotate(np.array(result.draw()), line), result.time)

for direction, counts in [("right", line.in_count_per_class), ("left", line.out_count_per_class)]:
    for class_id, crossings in counts.items():
        print(f"{crossings} {model.labels[class_id]} to the {direction}")
print("wrote out/counted.mp4")
