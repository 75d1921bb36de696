"""The originals' assignments, losses and gradients, on the outputs that testkit/training holds."""

import numpy as np
import pytest
import torch
from torch import nn

from objdet.models import build_network
from objdet.models.rcnn.network import RcnnHeads
from objdet.models.rcnn.roi_heads import BoxPredictions
from objdet.models.rcnn.rpn import RpnHeads
from objdet.models.retinanet import RetinaHeads
from objdet.models.yolact import YolactHeads
from objdet.models.yolov2 import YoloV2Heads
from objdet.nn.heads import Computed
from objdet.nn.layers import Conv
from objdet.training.losses import Target, build_loss
from objdet.training.losses.dense import anchor_boxes, hardest_negatives
from objdet.training.losses.encoding import encode
from objdet.training.losses.matching import IGNORED, Positives, Sampler
from objdet.training.losses.rcnn import crop_masks
from objdet.training.losses.yolov2 import match_in_cells
from objdet.zoo.manifest import find_model
from tests.folders import ROOT
from tests.training.losses.support import by_level, grid_of


class Recording(dict):
    """A case's arrays, with the zoo model that it is of, cut to three classes."""

    def __init__(self, case, model):
        with np.load(ROOT / "testkit" / "training" / f"{case}.npz") as arrays:
            super().__init__({name: torch.from_numpy(arrays[name]) for name in arrays})
        for name, values in self.items():
            if values.dtype == torch.float16:
                self[name] = values.float().requires_grad_()
        self.spec = find_model(model).spec.replace(classes=3)
        self.network = build_network(self.spec)
        self.loss = build_loss(self.network, self.spec)
        self.sizes = self["image_sizes"].flip(1).float()
        self.grid = grid_of(self.spec, *self["image_sizes"].amax(0).tolist())
        self.anchors = anchor_boxes(self.grid)
        masks = self["masks"].bool() if "masks" in self else None
        everything = Target(self["boxes"], self["labels"], self["crowd"], masks)
        self.targets = [everything.take(self["image"] == i) for i in range(len(self.sizes))]
        self.ordinary = [target.ordinary() for target in self.targets]

    def rows(self, assigned):
        """Assignments as the recordings count them: by row of all the batch's boxes."""
        assigned = torch.stack(list(assigned)).clone()
        for image, row in enumerate(assigned):
            objects = ((self["image"] == image) & ~self["crowd"]).nonzero()[:, 0]
            row[row >= 0] = objects[row[row >= 0]]
        return assigned.short()

    def check_anchors(self, assigned, coder):
        assert torch.equal(self.rows(assigned), self["assigned"])
        positives = Positives.of(torch.stack(assigned), self.ordinary)
        found = encode(positives.boxes, self.anchors[positives.indices], coder)
        torch.testing.assert_close(found, self["box_targets"], atol=1e-4, rtol=0)

    def check_loss(self, heads):
        terms = self.loss(heads, self.sizes, self.targets, torch.Generator())
        sum(terms.values()).backward()
        found = {f"loss_{name}": term.item() for name, term in terms.items()}
        expected = {k: v.item() for k, v in self.items() if k.startswith(("loss_", "grad_"))}
        # Masks are learnt from bitmaps, to which polygons are turned first.
        expected.pop("loss_mask_polygon", None)
        found |= {k: self[k[5:]].grad.norm().item() for k in expected if k.startswith("grad_")}
        assert found == pytest.approx(expected, rel=1e-4)


def test_retinanet():
    case = Recording("retinanet_detectron2", "retinanet_resnet50_detectron2")
    torch.testing.assert_close(case.anchors, case["anchors"])
    assigned = [case.loss.matcher(target.boxes, case.anchors) for target in case.ordinary]
    case.check_anchors(assigned, case.spec.network.coder)

    logits = by_level(case["class_logits"], case.grid)
    heads = RetinaHeads(case.grid, logits, Computed(case["deltas"]))
    case.check_loss(heads)
    first = case.loss.state_dict()["normaliser"].item()
    case.loss(heads, case.sizes, case.targets, torch.Generator())
    assert [first, case.loss.normaliser.item()] == pytest.approx(case["normalizer"].tolist())


def test_yolov2():
    case = Recording("yolov2", "yolov2_darknet19")
    assigned = [match_in_cells(target.boxes, case.grid) for target in case.ordinary]
    assert torch.equal(case.rows(assigned), case["assigned"])
    objectness = case["objectness_logits"][..., None]
    case.check_loss(
        YoloV2Heads(case.grid, case["class_logits"], objectness, Computed(case["deltas"]))
    )


@pytest.mark.parametrize("name", ["yolact", "yolact_plus"])
def test_yolact(name, monkeypatch):
    case = Recording(name, f"{name}_resnet50")
    assigned = [case.loss.assign(target, case.anchors) for target in case.targets]
    case.check_anchors(assigned, case.spec.network.coder)
    # The original's background comes first.
    logits = case["class_logits"].roll(-1, dims=2)
    assert torch.equal(hardest_negatives(logits, torch.stack(assigned)), case["mined"])

    monkeypatch.setattr(case.network.protonet, "forward", lambda _: (case["prototypes"],))
    monkeypatch.setattr(case.loss.semantic, "forward", lambda _: case["semantic_logits"])
    if (rescorer := case.network.rescorer) is not None:
        rescorer.convs, rescorer.output = rescorer.convs[:2], Conv(16, 3, 1, "relu")
        for index, conv in enumerate(nn.Sequential(*rescorer.convs, rescorer.output)):
            conv.weight = case[f"maskiou_net.maskiou_net.{2 * index}.weight"]
            conv.bias = case[f"maskiou_net.maskiou_net.{2 * index}.bias"]
    # They were recorded after a tanh that reached 1, so a function with an inverse stands in.
    monkeypatch.setattr(torch.Tensor, "tanh", lambda values: 2 * values)
    coefficients = Computed(case["coefficients"] / 2)
    finest = torch.empty(0, 0, 0, 0)
    case.check_loss(YolactHeads(case.grid, logits, Computed(case["deltas"]), coefficients, finest))


def test_mask_rcnn(monkeypatch):
    case = Recording("mask_rcnn_detectron2", "mask_rcnn_resnet50_detectron2")
    loss, spec = case.loss, case.spec.network
    loss.anchor_sampler, loss.proposals = Sampler(4096, 0.5), 48
    torch.testing.assert_close(case.anchors, case["anchors"])
    assigned = [loss.anchor_matcher(target.boxes, case.anchors) for target in case.ordinary]
    case.check_anchors(assigned, spec.rpn.coder)

    objectness = by_level(case["rpn_logits"][..., None], case.grid)
    rpn = RpnHeads(case.grid, objectness, Computed(case["rpn_deltas"]))
    regions, assigned = loss.sample_regions(rpn, case.sizes, case.ordinary, torch.Generator())
    used = assigned != IGNORED
    torch.testing.assert_close(regions[used], case["rois"], atol=1e-4, rtol=0)
    assert torch.equal(case.rows(assigned)[used], case["roi_assigned"])
    positive = case["roi_assigned"] >= 0
    objects, boxes = case["roi_assigned"][positive].long(), case["rois"][positive]
    found = encode(case["boxes"][objects], boxes, spec.box_head.coder)
    torch.testing.assert_close(found, case["roi_box_targets"], atol=1e-4, rtol=0)
    assert torch.equal(crop_masks(case["masks"], objects, boxes, 28), case["mask_targets"])

    def padded(rows):
        return rows.new_zeros(*used.shape, *rows.shape[1:]).index_put((used,), rows)

    heads = case.network.roi_heads
    boxes = BoxPredictions(padded(case["class_logits"]), padded(case["deltas"].view(-1, 3, 4)))
    masks = case["mask_logits"]
    monkeypatch.setattr(heads, "predict_boxes", lambda *_: boxes)
    monkeypatch.setattr(heads, "predict_masks", lambda _, own: masks[range(len(masks)), own])
    levels = [torch.zeros(3, level.rows, level.columns, 1) for level in case.grid.levels]
    case.check_loss(RcnnHeads(levels, rpn))
