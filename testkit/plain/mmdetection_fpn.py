"""MMDetection's R-CNNs and RetinaNet."""

import torch

from testkit.plain import boxes as plain
from testkit.plain import on_fpn
from testkit.plain.mmdetection import conv_module, norm_name, normalise, on_photo, prepared
from testkit.plain.swin import swin


def detections(tensors, config, photo):
    model = config["model"]
    image, original, resized, size = prepared(config, photo)
    levels = _levels(tensors, _stages(tensors, image, model["backbone"]), model["neck"])
    run = _rcnn if "roi_head" in model else _retinanet
    boxes, scores, classes, grids = run(tensors, model, levels, size)
    boxes = on_photo(boxes, original, resized)
    masks = None if grids is None else on_fpn.pasted(grids, boxes, *original)
    return plain.as_rows(plain.clipped(boxes, *original), scores, classes, masks)


def _stages(tensors, image, settings):
    if settings["type"] == "SwinTransformer":
        return swin(tensors, image, settings)
    norm = settings["norm_cfg"]

    def unit(place, x, *shape):
        stage, block, n = place or (0, 0, 1)
        root = f"backbone.layer{stage + 1}.{block}" if place else "backbone"
        keys = (f"conv{n}", f"{norm_name(norm)}{n}") if n else ("downsample.0", "downsample.1")
        x = tensors.conv(f"{root}.{keys[0]}", x, *shape, bias=False, spread=0.5)
        return normalise(tensors, f"{root}.{keys[1]}", x, norm)

    return on_fpn.resnet(unit, image, settings["depth"], settings["base_channels"])


def _levels(tensors, stages, neck):
    stages, width, norm = (
        stages[neck.get("start_level", 0) :],
        neck["out_channels"],
        neck.get("norm_cfg"),
    )

    def lateral(n, x):
        own = None if neck.get("no_norm_on_lateral") else norm
        return conv_module(tensors, f"neck.lateral_convs.{n}", x, own, width, 1)

    def output(n, x, stride=1):
        return conv_module(tensors, f"neck.fpn_convs.{n}", x, norm, width, 3, stride)

    levels = on_fpn.pyramid(lateral, output, stages)
    if not neck.get("add_extra_convs"):
        return [*levels, levels[-1][..., ::2, ::2]]
    levels.append(output(3, stages[-1], 2))
    return [*levels, output(4, levels[-1], 2)]


def _convs(tensors, key, x, head, depth):
    for n in range(depth):
        width = head.get("conv_out_channels") or head["feat_channels"]
        x = conv_module(tensors, f"{key}.{n}", x, head.get("norm_cfg"), width, 3).relu()
    return x


def _retinanet(tensors, model, levels, size):
    head, test, found = model["bbox_head"], model["test_cfg"], []
    tensors.seeded("bbox_head.retina_cls.bias", 3 * head["num_classes"], mean=-4.0)
    for x, stride in zip(levels, head["anchor_generator"]["strides"], strict=True):
        for_classes, for_boxes = (
            _convs(tensors, f"bbox_head.{name}_convs", x, head, head["stacked_convs"])
            for name in ("cls", "reg")
        )
        logits = tensors.conv(
            "bbox_head.retina_cls", for_classes, 3 * head["num_classes"], 3, spread=1.5
        )
        deltas = tensors.conv("bbox_head.retina_reg", for_boxes, 12, 3, spread=0.2)
        shapes = [(4 * stride, ratio) for ratio in (0.5, 1, 2)]
        found.append(on_fpn.dense_candidates(logits, deltas, shapes, stride, 0.05, test["nms_pre"]))
    boxes, *others = map(torch.cat, zip(*found, strict=True))
    boxes = plain.clipped(boxes, *size)
    boxes, scores, classes = (x[plain.has_area(boxes)] for x in (boxes, *others))
    kept, scores = plain.suppress(boxes, scores, classes, test["nms"], test["max_per_img"])
    return boxes[kept], scores, classes[kept], None


def _rcnn(tensors, model, levels, size):
    heads, test = model["roi_head"], model["test_cfg"]
    strides = model["rpn_head"]["anchor_generator"]["strides"]

    def by_stage(name):
        """Each stage's key for a head, its settings, and the side that it pools."""
        for stage in range(heads.get("num_stages", 1)):
            head, extractor = (
                value[stage] if isinstance(value, list) else value
                for value in (heads[f"{name}_head"], heads[f"{name}_roi_extractor"])
            )
            key = f"roi_head.{name}_head" + f".{stage}" * ("num_stages" in heads)
            yield key, head, extractor["roi_layer"]["output_size"]

    keys = [f"rpn_head.rpn_{name}" for name in ("conv", "cls", "reg")]
    boxes = on_fpn.proposals(tensors, keys, levels, strides, size, test["rpn"]["max_per_img"])
    all_logits = []
    for key, head, side in by_stage("bbox"):
        regions, has_convs = boxes, head["type"] == "Shared4Conv1FCBBoxHead"
        x = on_fpn.pool(levels, strides, regions, side)
        x = _convs(tensors, f"{key}.shared_convs", x, head, 4 * has_convs).flatten(1)
        for n in range(1 if has_convs else 2):
            x = tensors.linear(f"{key}.shared_fcs.{n}", x, head["fc_out_channels"]).relu()
        all_logits.append(tensors.linear(f"{key}.fc_cls", x, head["num_classes"] + 1, spread=2))
        count = 1 if head["reg_class_agnostic"] else head["num_classes"]
        deltas = tensors.linear(f"{key}.fc_reg", x, 4 * count).view(len(x), count, 4)
        scale, best = head["bbox_coder"]["target_stds"], all_logits[-1][:, :-1].argmax(1)
        boxes = plain.clipped(
            plain.moved(regions, deltas[range(len(x)), best % count], scale), *size
        )
    scores = torch.stack(all_logits).mean(0).softmax(1)
    boxes, scores, classes = on_fpn.final_boxes(
        regions, scores, deltas, scale, size, test["rcnn"]["nms"]
    )

    grids = []
    for key, head, side in by_stage("mask") if heads.get("mask_head") else ():
        x = on_fpn.pool(levels, strides, boxes, side)
        x = _convs(tensors, f"{key}.convs", x, head, head["num_convs"])
        x = tensors.deconv(f"{key}.upsample", x, head["conv_out_channels"]).relu()
        x = tensors.conv(f"{key}.conv_logits", x, head["num_classes"], 1, spread=3)
        grids.append(x[range(len(x)), classes].sigmoid())
    return boxes, scores, classes, torch.stack(grids).mean(0) if grids else None
