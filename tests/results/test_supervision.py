import numpy as np
import pytest

from tests.results.made_results import made_result

sv = pytest.importorskip("supervision")

BOXES = np.array([(10, 20, 60, 90), (120, 10, 180, 50)], np.float32)


def test_every_column_is_carried_over():
    result = made_result(BOXES, [15, 16], mask_scores=[0.5, 0.25])
    detections = result.to_supervision()
    assert np.array_equal(detections.xyxy, result.boxes)
    assert np.array_equal(detections.confidence, result.scores)
    assert detections.class_id.tolist() == [15, 16]
    assert detections["class_name"].tolist() == ["cat", "dog"]
    assert detections["mask_score"].tolist() == [0.5, 0.25]
    assert np.array_equal(detections.mask, [found.mask.to_numpy() for found in result])
    detections.xyxy += 1
    assert np.array_equal(result.boxes, BOXES)


@pytest.mark.parametrize("masks", [True, False])
@pytest.mark.parametrize("count", [0, 2])
def test_annotators_and_zones(masks, count):
    detections = made_result(BOXES, masks=masks)[:count].to_supervision()
    scene = np.zeros((120, 200, 3), np.uint8)
    for annotator in (sv.MaskAnnotator(), sv.BoxAnnotator(), sv.LabelAnnotator()):
        scene = annotator.annotate(scene, detections)
    assert scene.any() == (count > 0)
    left_half = sv.PolygonZone(np.array([(0, 0), (100, 0), (100, 120), (0, 120)]))
    assert left_half.trigger(detections).tolist() == [True, False][:count]


def test_a_tracked_object_is_counted_across_a_line():
    line = sv.LineZone(sv.Point(100, 0), sv.Point(100, 120))
    for step in range(0, 130, 10):
        detections = made_result(BOXES[:1] + np.array([step, 0, step, 0])).to_supervision()
        detections.tracker_id = np.array([1])
        line.trigger(detections)
    assert line.in_count + line.out_count == 1
