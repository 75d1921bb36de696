"""Comparing two sets of detections."""

from statistics import median

import numpy as np

from testkit.reference.agreement import Agreement


def detections(result):
    return result.to_dict()["detections"]


def _with_area(rows):
    """Pairing goes by overlap, which a box that was clipped to a line has with nothing."""
    return [row for row in rows if row["box"][2] > row["box"][0] and row["box"][3] > row["box"][1]]


def assert_faithful(pairs, min_score, touchiness=1):
    """Far stricter than `Agreement.holds`: only rounding may tell the (expected, actual) apart."""
    agreement = Agreement()
    for expected, actual in pairs:
        agreement.add(_with_area(expected), _with_area(detections(actual)), min_score)
    assert agreement.holds, str(agreement)
    assert agreement.matched >= 0.98 * agreement.due, str(agreement)
    assert median(agreement.box_errors) < 0.01 * touchiness, str(agreement)
    assert median(agreement.score_errors) < 1e-4 * touchiness, str(agreement)
    assert not agreement.mask_ious or median(agreement.mask_ious) > 0.998, str(agreement)
    return agreement


def assert_same(expected, actual, min_score=0.3):
    """For two lists of results."""
    return assert_faithful(zip(map(detections, expected), actual, strict=True), min_score)


def assert_each_is_among(result, candidates, box_share, score_error):
    """Every detection has a candidate of its class, within a share of the image and of a score."""
    side = max(result.width, result.height)
    boxes = np.abs(result.boxes[:, None] - candidates.boxes).max(2) / (box_share * side)
    scores = np.abs(result.scores[:, None] - candidates.scores) / score_error
    same_class = result.class_ids[:, None] == candidates.class_ids
    errors = np.where(same_class, np.maximum(boxes, scores), np.inf).min(1)
    assert errors.max() < 1, errors
