"""Merge the detections of overlapping views of one image.

Two detections are one object when they agree *inside the region that both views see*, which
holds for two halves on a seam and not for two neighbours. The best agreements are joined first,
and an object takes at most one detection from each view, so a crowd cannot chain together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from objdet.images import Pixels
from objdet.results import Result
from objdet.results.masks import Mask
from objdet.tiling.overlaps import Floats, Indices, area, intersect, overlapping_pairs

Flags: TypeAlias = NDArray[np.bool_]

# Low, since better agreements are joined first: this only admits what would be left as a double.
_SAME_OBJECT_IOU = 0.25
# A side this near a tile's edge, as a share of the tile, was cut by it: a model's boxes stop a few
# pixels short of an edge that they run into.
_CUT_MARGIN = 0.015
# The share of a piece that must lie in another box to be part of it. Not all, as boxes are loose.
_FRAGMENT_COVER = 0.7
# High, since it removes a detection of another class: a rider and a bicycle overlap by less.
_MISREAD_IOU = 0.7
# A tile's object with less than this share of the area that the whole view gave, so under half its
# side, is another object and not a second sighting.
_DUPLICATE_AREA = 0.25
# Multiplying x1, y1, x2, y2 by these makes "further out" mean "greater" on all four sides.
_OUTWARD = np.array([-1, -1, 1, 1], np.float32)


class View(NamedTuple):
    """The part of an image that the model was shown."""

    x1: int
    y1: int
    x2: int
    y2: int


@dataclass(frozen=True)
class _Sightings:
    """Every view's detections. Boxes are in the image's coordinates, masks in their view's."""

    boxes: Floats
    scores: Floats
    class_ids: Indices
    masks: list[Mask]
    view_ids: Indices  # 0 is the whole image.
    view_boxes: Floats  # The corners of the view, in the image.
    cut_sides: Flags  # Where the object may go on beyond the view.
    is_complete: Flags  # Seen in a tile, and cut nowhere.


def merge_views(
    views: Sequence[View], results: Sequence[Result], *, source: str | None, pixels: Pixels | None
) -> Result:
    """One result from those of `views`, of which the first is the whole image."""
    whole = results[0]
    seen = _gather(views, results)
    groups = _group(seen)
    by_score = np.lexsort((-seen.scores, groups))
    starts = np.flatnonzero(np.diff(groups[by_score], prepend=-1))
    leaders = by_score[starts]
    boxes, is_doubtful = _fuse_boxes(seen, groups, len(leaders))
    is_tiled = np.bincount(groups[seen.view_ids > 0], minlength=len(leaders)) > 0
    is_covered = _is_covered(boxes, seen.class_ids[leaders], is_tiled, is_doubtful)
    is_explained = is_covered | _is_misread(seen)[leaders]
    kept = np.flatnonzero(~(is_doubtful & is_explained))
    kept = kept[np.argsort(-seen.scores[leaders[kept]], kind="stable")]

    masks = None
    if any(result.masks is not None for result in results):
        members = np.split(by_score, starts[1:])
        masks = [_fuse_mask(seen, members[group], whole) for group in kept]
    mask_scores = [result.mask_scores for result in results if result.mask_scores is not None]
    return Result(
        boxes[kept],
        seen.scores[leaders[kept]],
        seen.class_ids[leaders[kept]],
        labels=whole.labels,
        width=whole.width,
        height=whole.height,
        source=source,
        masks=masks,
        mask_scores=np.concatenate(mask_scores)[leaders[kept]] if mask_scores else None,
        pixels=pixels,
    )


def without_rival_classes(result: Result, iou_threshold: float) -> Result:
    """Greedy NMS between classes, for an object that two views named differently."""
    pairs = np.sort(overlapping_pairs(result.boxes, np.zeros_like(result.class_ids)), axis=0)
    better, worse = pairs[:, np.argsort(pairs[0], kind="stable")]
    is_rival = _iou(result.boxes[better], result.boxes[worse]) > iou_threshold
    is_rival &= result.class_ids[better] != result.class_ids[worse]
    is_kept = np.ones(len(result), bool)
    for winner, loser in zip(better[is_rival].tolist(), worse[is_rival].tolist(), strict=True):
        is_kept[loser] &= not is_kept[winner]
    return result[is_kept]


def _gather(views: Sequence[View], results: Sequence[Result]) -> _Sightings:
    view_ids = np.repeat(np.arange(len(views)), [len(result) for result in results])
    view_boxes = np.array(views, np.float32)[view_ids]
    boxes = np.concatenate([result.boxes for result in results]) + view_boxes[:, [0, 1, 0, 1]]
    margins = _CUT_MARGIN * np.tile(view_boxes[:, 2:] - view_boxes[:, :2], 2)
    cut_sides = (np.abs(boxes - view_boxes) <= margins) & (view_boxes != np.array(views[0]))
    return _Sightings(
        boxes,
        np.concatenate([result.scores for result in results]),
        np.concatenate([result.class_ids for result in results]),
        [mask for result in results for mask in result.masks or ()],
        view_ids,
        view_boxes,
        cut_sides,
        is_complete=(view_ids > 0) & ~cut_sides.any(axis=1),
    )


def _group(seen: _Sightings) -> Indices:
    """Number the objects from 0, and say which one each sighting is of."""
    # For each sighting, its object so far: the sighting that each view has of that object.
    groups = [{view: sighting} for sighting, view in enumerate(seen.view_ids.tolist())]
    for first, second in _links(seen).T.tolist():
        small, large = sorted((groups[first], groups[second]), key=len)
        if large.keys().isdisjoint(small):
            large.update(small)
            for sighting in small.values():
                groups[sighting] = large
    founders = np.array([next(iter(group.values())) for group in groups], np.int64)
    return np.unique(founders, return_inverse=True)[1]


def _links(seen: _Sightings) -> Indices:
    """[2, n] pairs of sightings that may be one object, the likeliest first."""
    pairs = overlapping_pairs(seen.boxes, seen.class_ids)
    first, second = pairs = pairs[:, seen.view_ids[pairs[0]] != seen.view_ids[pairs[1]]]
    agreement = _box_iou(seen, first, second)
    if seen.masks:
        # The boxes of a slanted object's two halves say little, so their masks decide.
        ahead = (seen.view_boxes[second] - seen.view_boxes[first]) * _OUTWARD
        on_seam = (seen.cut_sides[first] & (ahead > 0)).any(axis=1)
        on_seam &= (seen.cut_sides[second] & (ahead < 0)).any(axis=1)
        for pair in np.flatnonzero(on_seam):
            agreement[pair] = _mask_iou(seen, pairs[:, pair])
    (links,) = (agreement >= _SAME_OBJECT_IOU).nonzero()
    likelihood = agreement * seen.scores[first] * seen.scores[second]
    return pairs[:, links[np.argsort(-likelihood[links], kind="stable")]]


def _box_iou(seen: _Sightings, first: Indices, second: Indices) -> Floats:
    shared = intersect(seen.view_boxes[first], seen.view_boxes[second])
    return _iou(intersect(seen.boxes[first], shared), intersect(seen.boxes[second], shared))


def _iou(one: Floats, other: Floats) -> Floats:
    common = area(intersect(one, other))
    iou: Floats = common / (area(one) + area(other) - common).clip(min=1e-9)
    return iou


def _mask_iou(seen: _Sightings, pair: Indices) -> float:
    (region,) = intersect(seen.view_boxes[pair[:1]], seen.view_boxes[pair[1:]])
    crops = []
    for sighting in pair:
        x1, y1, x2, y2 = (region - seen.view_boxes[sighting, [0, 1, 0, 1]]).astype(int)
        crops.append(seen.masks[sighting].to_numpy()[y1:y2, x1:x2])
    either = np.count_nonzero(crops[0] | crops[1])
    return np.count_nonzero(crops[0] & crops[1]) / max(int(either), 1)


def _fuse_boxes(seen: _Sightings, groups: Indices, count: int) -> tuple[Floats, Flags]:
    """Each object's box, and whether the tiles failed to show where it ends.

    The box is the mean of the complete sightings, or without any, the span of the pieces. The
    whole view is coarse, so it supplies only the sides that no tile saw.
    """
    is_whole = seen.view_ids == 0
    outward = seen.boxes * _OUTWARD
    # How far out each side lies: by any tile, by the tiles that did not cut it, by the whole view.
    pieces, ends, overview = np.full((3, count, 4), -np.inf, np.float32)
    np.maximum.at(pieces, groups[~is_whole], outward[~is_whole])
    np.maximum.at(ends, groups[~is_whole], np.where(seen.cut_sides, -np.inf, outward)[~is_whole])
    overview[groups[is_whole]] = outward[is_whole]
    is_open = (ends < pieces) | np.isinf(pieces)
    spans = np.where(is_open, np.maximum(pieces, overview), pieces) * _OUTWARD

    has_complete = np.bincount(groups[seen.is_complete], minlength=count) > 0
    weights = seen.is_complete * (seen.scores.astype(np.float64) + 1e-6)
    sums = np.zeros((count, 4))
    np.add.at(sums, groups, weights[:, None] * seen.boxes)
    totals = np.bincount(groups, weights, minlength=count)[:, None]
    boxes = np.divide(sums, totals, out=spans, where=has_complete[:, None])

    is_confirmed = np.isfinite(overview[:, 0]) & np.isfinite(pieces[:, 0])
    is_doubtful = is_open.any(axis=1) & ~has_complete & ~is_confirmed
    return boxes, is_doubtful & (seen.view_ids > 0).any()


def _is_covered(boxes: Floats, class_ids: Indices, is_tiled: Flags, is_doubtful: Flags) -> Flags:
    """Objects that lie inside a larger one of their class: an arm of a person, say.

    The whole view misplaces small objects, so for what only it saw, touching a like one is enough.
    """
    pairs = overlapping_pairs(boxes, class_ids)
    part, host = np.hstack([pairs, pairs[::-1]])
    part_area, host_area = area(boxes[part]), area(boxes[host])
    is_inside = _lies_inside(boxes[part], boxes[host]) & (host_area > part_area)
    is_duplicate = ~is_tiled[part] & ~is_doubtful[host] & (host_area > _DUPLICATE_AREA * part_area)
    return np.bincount(part[is_inside | is_duplicate], minlength=len(boxes)) > 0


def _is_misread(seen: _Sightings) -> Flags:
    """Pieces that another tile saw complete and named otherwise: half a cup looks like a bowl."""
    pairs = overlapping_pairs(seen.boxes, np.zeros_like(seen.class_ids))
    piece, rival = np.hstack([pairs, pairs[::-1]])
    is_rival = seen.is_complete[rival] & (seen.class_ids[piece] != seen.class_ids[rival])
    is_rival &= seen.cut_sides[piece].any(axis=1) & (seen.view_ids[piece] != seen.view_ids[rival])
    piece, rival = piece[is_rival], rival[is_rival]
    is_same = _box_iou(seen, piece, rival) >= _MISREAD_IOU
    is_same &= _lies_inside(seen.boxes[piece], seen.boxes[rival])
    return np.bincount(piece[is_same], minlength=len(seen.boxes)) > 0


def _lies_inside(parts: Floats, hosts: Floats) -> Flags:
    return area(intersect(parts, hosts)) >= _FRAGMENT_COVER * area(parts)


def _fuse_mask(seen: _Sightings, members: Indices, whole: Result) -> Mask:
    """The best complete sighting's mask, or without any, the union of all of them."""
    complete = members[seen.is_complete[members]]
    parts = [
        (seen.masks[sighting], int(seen.view_boxes[sighting, 0]), int(seen.view_boxes[sighting, 1]))
        for sighting in (complete[:1] if complete.size else members)
    ]
    return Mask.join(parts, width=whole.width, height=whole.height)
