"""Detectron2's R-CNNs and RetinaNet, for a config that does not resize."""

import torch
from torch.nn import functional as F

from objdet import read_image
from testkit.plain import boxes as plain
from testkit.plain import on_fpn

_NMS = {"type": "nms", "iou_threshold": 0.5}


def detections(tensors, config, photo):
    model, pixels = config["MODEL"], torch.tensor(read_image(photo))
    size, pixels = (
        pixels.shape[:2],
        pixels.flip(2) if config["INPUT"]["FORMAT"] == "BGR" else pixels,
    )
    image = (pixels - torch.tensor(model["PIXEL_MEAN"])) / torch.tensor(model["PIXEL_STD"])
    image = F.pad(image.permute(2, 0, 1), (0, -size[1] % 32, 0, -size[0] % 32))[None]

    def unit(place, x, *shape):
        stage, block, n = place or (0, 0, 1)
        root = f"res{stage + 2}.{block}" if place else "stem"
        key = f"backbone.bottom_up.{root}.{f'conv{n}' if n else 'shortcut'}"
        return _conv(tensors, key, x, model["RESNETS"]["NORM"], *shape, spread=0.5)

    stages = on_fpn.resnet(
        unit, image, model["RESNETS"]["DEPTH"], model["RESNETS"]["STEM_OUT_CHANNELS"]
    )
    fpn = model["FPN"]
    first, norm, width = 6 - len(fpn["IN_FEATURES"]), fpn["NORM"], fpn["OUT_CHANNELS"]
    levels = on_fpn.pyramid(
        lambda n, x: _conv(tensors, f"backbone.fpn_lateral{first + n}", x, norm, width, 1),
        lambda n, x: _conv(tensors, f"backbone.fpn_output{first + n}", x, norm, width, 3),
        stages[first - 2 :],
    )
    if model["META_ARCHITECTURE"] != "RetinaNet":
        return _rcnn(tensors, model, [*levels, levels[-1][..., ::2, ::2]], size)
    p6 = tensors.conv("backbone.top_block.p6", stages[-1], width, 3, 2)
    p7 = tensors.conv("backbone.top_block.p7", p6.relu(), width, 3, 2)
    return _retinanet(tensors, model["RETINANET"], [*levels, p6, p7], size)


def _normalise(tensors, key, x, norm, statistics=None):
    if norm == "GN":
        return tensors.group_norm(key, x, 32)
    if norm == "LN":
        return tensors.layer_norm(key, x.movedim(1, 3), 1e-6).movedim(3, 1)
    return tensors.batch_norm(key, x, statistics=statistics)


def _conv(tensors, key, x, norm, *shape, **options):
    x = tensors.conv(key, x, *shape, bias=not norm, **options)
    return _normalise(tensors, f"{key}.norm", x, norm) if norm else x


def _retinanet(tensors, head, levels, size):
    def tower(name, level, x):
        for n in range(0, 3 * head["NUM_CONVS"], 3):
            x, key = tensors.conv(f"head.{name}.{n}", x, x.shape[1], 3), f"head.{name}.{n + 1}"
            statistics = f"{key}.{level}" if head["NORM"] in ("BN", "SyncBN") else key
            x = _normalise(tensors, key, x, head["NORM"], statistics).relu()
        return x

    found, outputs = [], 3 * head["NUM_CLASSES"]
    tensors.seeded("head.cls_score.bias", outputs, mean=-4.0)
    for n, x in enumerate(levels):
        logits = tensors.conv("head.cls_score", tower("cls_subnet", n, x), outputs, 3, spread=1.5)
        deltas = tensors.conv("head.bbox_pred", tower("bbox_subnet", n, x), 12, 3, spread=0.2)
        shapes = [(32 << n, ratio) for ratio in (0.5, 1, 2)]
        found.append(on_fpn.dense_candidates(logits, deltas, shapes, 8 << n, 0.05, 1000))
    boxes, scores, classes = map(torch.cat, zip(*found, strict=True))
    kept, scores = plain.suppress(boxes, scores, classes, _NMS, 100)
    return plain.as_rows(plain.clipped(boxes[kept], *size), scores, classes[kept])


def _rcnn(tensors, model, levels, size):
    head, classes, strides = (
        model["ROI_BOX_HEAD"],
        model["ROI_HEADS"]["NUM_CLASSES"],
        (4, 8, 16, 32, 64),
    )
    stages = {"": head["BBOX_REG_WEIGHTS"]}
    if model["ROI_HEADS"]["NAME"] == "CascadeROIHeads":
        stages = {
            f".{n}": w for n, w in enumerate(model["ROI_BOX_CASCADE_HEAD"]["BBOX_REG_WEIGHTS"])
        }
    keys = [
        f"proposal_generator.rpn_head.{n}" for n in ("conv", "objectness_logits", "anchor_deltas")
    ]
    boxes = on_fpn.proposals(
        tensors, keys, levels, strides, size, model["RPN"]["POST_NMS_TOPK_TEST"]
    )
    all_scores = []
    for suffix, weights in stages.items():
        regions, key, scale = boxes, f"roi_heads.box_head{suffix}", [1 / w for w in weights]
        x = _convs(tensors, f"{key}.conv", on_fpn.pool(levels, strides, regions, 7), head).flatten(
            1
        )
        for n in range(head["NUM_FC"]):
            x = tensors.linear(f"{key}.fc{n + 1}", x, head["FC_DIM"]).relu()
        key, count = (
            f"roi_heads.box_predictor{suffix}",
            1 if head["CLS_AGNOSTIC_BBOX_REG"] else classes,
        )
        all_scores.append(tensors.linear(f"{key}.cls_score", x, classes + 1, spread=2).softmax(1))
        deltas = tensors.linear(f"{key}.bbox_pred", x, 4 * count).view(len(x), count, 4)
        boxes = plain.clipped(plain.moved(regions, deltas[:, 0], scale), *size)
    scores = torch.stack(all_scores).mean(0)
    boxes, scores, labels = on_fpn.final_boxes(regions, scores, deltas, scale, size, _NMS)

    head, key = model["ROI_MASK_HEAD"], "roi_heads.mask_head"
    x = _convs(tensors, f"{key}.mask_fcn", on_fpn.pool(levels, strides, boxes, 14), head)
    x = tensors.deconv(f"{key}.deconv", x, head["CONV_DIM"]).relu()
    grids = tensors.conv(f"{key}.predictor", x, classes, 1, spread=3)[
        range(len(x)), labels
    ].sigmoid()
    return plain.as_rows(boxes, scores, labels, on_fpn.pasted(grids, boxes, *size))


def _convs(tensors, key, x, head):
    for n in range(head["NUM_CONV"]):
        x = _conv(tensors, f"{key}{n + 1}", x, head["NORM"], head["CONV_DIM"], 3).relu()
    return x
