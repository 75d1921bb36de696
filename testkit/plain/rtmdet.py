"""RTMDet and RTMDet-Ins."""

import math

import torch
from torch.nn import functional as F

from testkit.plain import boxes as plain
from testkit.plain.mmdetection import activate, conv_module, on_photo, prepared
from testkit.plain.tensors import Tensors

_STAGES = {
    "P5": [(128, 3), (256, 6), (512, 6), (1024, 3)],
    "P6": [(128, 3), (256, 6), (512, 6), (768, 3), (1024, 3)],
}


class PlainRTMDet:
    def __init__(self, config, photo, objects=60):
        """Its tensors are made on `photo`, where it then finds about that many `objects`."""
        # Around 0, each SiLU would magnify the differences between photos.
        self.config, self.tensors = config, Tensors(shift=1.0)
        self.backbone, self.neck, self.head, self.test = (
            config["model"][part] for part in ("backbone", "neck", "bbox_head", "test_cfg")
        )
        self.has_masks = "Ins" in self.head["type"]
        levels = self.levels(prepared(config, photo)[0])
        logits = [self.predict(*pair)[0].logit() for pair in enumerate(levels)]
        if not self.head.get("with_objectness", not self.has_masks):
            self.tensors.thin_out(
                [f"bbox_head.rtm_cls.{n}.bias" for n in range(len(levels))], logits, objects
            )
        if self.has_masks:
            self.prototypes(levels)
        self._list_shared_tensors()

    def _list_shared_tensors(self):
        """Under their other names, and with other values, which loading the last overwrites."""
        tensors, levels = self.tensors, len(self.head["anchor_generator"]["strides"])
        for key in [key for key in tensors if "_convs." in key and key.split(".")[1][:3] != "ker"]:
            if self.head.get("share_conv", True) and f"convs.{levels - 1}." in key[:23]:
                for level in range(levels - 1):
                    name = key.replace(f"convs.{levels - 1}.", f"convs.{level}.")
                    tensors.setdefault(name, -tensors[key])
        for key in [key for key in tensors if "reg_convs" in key and self.has_masks]:
            tensors[key.replace("reg_convs", "cls_convs")] = tensors[key] + 1

    def unit(self, part, key, x, outputs, kernel, separable=None, **options):
        if kernel > 1 and (part.get("use_depthwise") if separable is None else separable):
            width, key = x.shape[1], f"{key}.%swise_conv"
            options = {"stride": options.get("stride", 1), "groups": width}
            x = self.unit(part, key % "depth", x, width, kernel, False, **options)
            return self.unit(part, key % "point", x, outputs, 1)
        eps = 1e-5 if part is self.head and self.has_masks else 1e-3
        norm = part.get("norm_cfg", {"type": "BN", "eps": eps})
        x = conv_module(self.tensors, key, x, norm, outputs, kernel, **options)
        return activate(x, part.get("act_cfg", {"type": "SiLU"}))

    def csp(self, part, key, x, outputs, blocks, residual=False, attention=False):
        width = int(outputs * part.get("expand_ratio", 0.5))
        main, short = (self.unit(part, f"{key}.{n}_conv", x, width, 1) for n in ("main", "short"))
        for block in range(blocks):
            y = self.unit(part, f"{key}.blocks.{block}.conv1", main, width, 3)
            y = self.unit(part, f"{key}.blocks.{block}.conv2", y, width, 5, separable=True)
            main = main + y if residual else y
        x = torch.cat([main, short], dim=1)
        if attention:
            gate = self.tensors.conv(f"{key}.attention.fc", x.mean((2, 3), True), 2 * width, 1)
            x = x * (gate / 6 + 0.5).clamp(0, 1)
        return self.unit(part, f"{key}.final_conv", x, outputs, 1)

    def stages(self, x):
        part, widen = self.backbone, self.backbone["widen_factor"]
        for n, (width, stride) in enumerate([(32, 2), (32, 1), (64, 1)]):
            x = self.unit(
                part, f"backbone.stem.{n}", x, int(width * widen), 3, False, stride=stride
            )
        maps, stages = [x], _STAGES[part["arch"]]
        for number, (width, blocks) in enumerate(stages, 1):
            key, width, is_last = (
                f"backbone.stage{number}",
                int(width * widen),
                number == len(stages),
            )
            x = self.unit(part, f"{key}.0", x, width, 3, stride=2)
            if is_last:
                x = self.unit(part, f"{key}.1.conv1", x, width // 2, 1)
                sides = part.get("spp_kernel_sizes", (5, 9, 13))
                x = torch.cat([x, *(F.max_pool2d(x, n, 1, n // 2) for n in sides)], dim=1)
                x = self.unit(part, f"{key}.1.conv2", x, width, 1)
            blocks, attends = (
                max(round(blocks * part["deepen_factor"]), 1),
                part["channel_attention"],
            )
            maps.append(
                x := self.csp(part, f"{key}.{1 + is_last}", x, width, blocks, not is_last, attends)
            )
        return [maps[index] for index in part.get("out_indices", (2, 3, 4))]

    def levels(self, image):
        part, maps = self.neck, self.stages(image)
        widths, blocks = [x.shape[1] for x in maps], part["num_csp_blocks"]
        for n, low in enumerate(reversed(range(len(maps) - 1))):
            maps[low + 1] = self.unit(
                part, f"neck.reduce_layers.{n}", maps[low + 1], widths[low], 1
            )
            up = F.interpolate(maps[low + 1], **part.get("upsample_cfg", {"scale_factor": 2}))
            x = torch.cat([up, maps[low]], dim=1)
            maps[low] = self.csp(part, f"neck.top_down_blocks.{n}", x, widths[low], blocks)
        for n in range(len(maps) - 1):
            down = self.unit(part, f"neck.downsamples.{n}", maps[n], widths[n], 3, stride=2)
            x = torch.cat([down, maps[n + 1]], dim=1)
            maps[n + 1] = self.csp(part, f"neck.bottom_up_blocks.{n}", x, widths[n + 1], blocks)
        width = part["out_channels"]
        return [self.unit(part, f"neck.out_convs.{n}", x, width, 3) for n, x in enumerate(maps)]

    def tower(self, name, level, x):
        is_shared = self.head.get("share_conv", True) and name != "kernel"
        source = len(self.head["anchor_generator"]["strides"]) - 1 if is_shared else level
        for n in range(self.head["stacked_convs"]):
            key, conv_key = (f"bbox_head.{name}_convs.{at}.{n}" for at in (level, source))
            x = self.unit(self.head, key, x, self.head["feat_channels"], 3, conv_key=conv_key)
        return x

    def output(self, name, level, x, fields, spread=1.0, centre=0.0):
        key = f"bbox_head.rtm_{name}.{level}"
        self.tensors.seeded(f"{key}.bias", fields, mean=centre)
        x = self.tensors.conv(key, x, fields, self.head["pred_kernel_size"], spread=spread)
        return plain.by_anchor(x, fields)

    @property
    def mask_layers(self):
        hidden = [self.head.get("dyconv_channels", 8)] * (self.head.get("num_dyconvs", 3) - 1)
        return list(
            zip([*hidden, 1], [self.head.get("num_prototypes", 8) + 2, *hidden], strict=True)
        )

    def predict(self, level, x):
        """Each cell's scores, distances in strides, and mask weights."""
        for_boxes = self.tower("reg", level, x)
        for_classes = for_boxes if self.has_masks else self.tower("cls", level, x)
        scores = self.output("cls", level, for_classes, self.head["num_classes"], 1.5, -2).sigmoid()
        if self.head.get("with_objectness", not self.has_masks):
            scores = (scores * self.output("obj", level, for_boxes, 1, centre=-2).sigmoid()).sqrt()
        if self.head.get("exp_on_reg") and not self.has_masks:
            return scores, self.output("reg", level, for_boxes, 4, 0.4, 0.7).exp(), scores[:, :0]
        distances = self.output("reg", level, for_boxes, 4, 1.2, 2)
        if not self.has_masks:
            return scores, distances, scores[:, :0]
        count = sum(outputs * (inputs + 1) for outputs, inputs in self.mask_layers)
        kernels = self.output("kernel", level, self.tower("kernel", level, x), count, 0.4)
        return scores, distances.relu(), kernels

    def prototypes(self, levels):
        key, size = "bbox_head.mask_head", levels[0].shape[2:]
        x = torch.cat([F.interpolate(x, size, mode="bilinear") for x in levels], dim=1)
        x = self.tensors.conv(f"{key}.fusion_conv", x, levels[0].shape[1], 1)
        for n in range(4):
            x = self.unit(self.head, f"{key}.stacked_convs.{n}", x, self.head["feat_channels"], 3)
        return self.tensors.conv(f"{key}.projection", x, self.head.get("num_prototypes", 8), 1)[0]

    def mask(self, prototypes, kernel, point, stride, original, resized):
        generator, (_, rows, columns) = self.head["anchor_generator"], prototypes.shape
        finest = generator["strides"][0]
        cells = plain.cell_points(rows, columns, finest, generator.get("offset", 0.5))
        x = torch.cat([((point - cells) / (8 * stride)).T, prototypes.flatten(1)])
        layers = self.mask_layers
        parts = kernel.split([math.prod(shape) for shape in layers] + [n for n, _ in layers])
        for n, shape in enumerate(layers):
            x = parts[n].view(shape) @ (x.relu() if n else x) + parts[len(layers) + n][:, None]
        x = F.interpolate(x.view(1, 1, rows, columns), scale_factor=finest, mode="bilinear")
        fy, fx = (1 / (new / old) for new, old in zip(resized, original, strict=True))
        size = math.ceil(x.shape[2] * fx), math.ceil(x.shape[3] * fy)
        mask = (
            F.interpolate(x, size, mode="bilinear")[0, 0].sigmoid() > self.test["mask_thr_binary"]
        )
        return F.pad(mask, (0, original[1] - size[1], 0, original[0] - size[0]))

    def detections(self, photo):
        image, original, resized, padded = prepared(self.config, photo)
        levels, generator, found = self.levels(image), self.head["anchor_generator"], []
        for level, (x, stride) in enumerate(zip(levels, generator["strides"], strict=True)):
            scores, distances, kernels = self.predict(level, x)
            scores, cells, classes = plain.best_pairs(
                scores, self.test["score_thr"], self.test["nms_pre"]
            )
            points = plain.cell_points(*x.shape[2:], stride, generator.get("offset", 0.5))[cells]
            boxes = points.repeat(1, 2) + distances[cells] * stride * torch.tensor([-1, -1, 1, 1])
            found.append((boxes, scores, classes, kernels[cells], points, 0 * scores + stride))
        boxes, *others = map(torch.cat, zip(*found, strict=True))
        if self.head["bbox_coder"].get("clip_border", True):
            boxes = plain.clipped(boxes, *padded)
        boxes, scores, classes, *for_masks = (x[plain.has_area(boxes)] for x in (boxes, *others))
        kept, scores = plain.suppress(
            boxes, scores, classes, self.test["nms"], self.test["max_per_img"]
        )
        masks = None
        if self.has_masks:
            prototypes, each = (
                self.prototypes(levels),
                zip(*(x[kept] for x in for_masks), strict=True),
            )
            masks = [self.mask(prototypes, *one, original, resized) for one in each]
        boxes = plain.clipped(on_photo(boxes[kept], original, resized), *original)
        return plain.as_rows(boxes, scores, classes[kept], masks)
