"""Everything that is timed, as a function from image files to finished rows with encoded masks."""

import warnings

import torch

import objdet
from benchmarks import ultralytics_peer
from objdet.runtime.build import plain_engine
from objdet.runtime.openvino import import_quietly
from objdet.zoo.manifest import find_model

HUB_DETR = "facebook/detr-resnet-50"


def min_score_of(name):
    spec = find_model(name).spec
    return spec.thresholds.min_score if spec else 0.3


def ours(name, weights, plain=False, **options):
    """With `plain`, the network as written: nothing fused, and in fp32."""
    if ultralytics_peer.is_yolo(name):
        name, weights = weights, None
    model = objdet.load(name, weights=weights, **options)
    if plain:
        model.pipeline.engine = plain_engine(model.parts)

    def run(photos):
        if len(photos) == 1:
            return [model.predict(photos[0]).to_dict()["detections"]]
        results = model.predict_many(photos, batch_size=len(photos))
        return [result.to_dict()["detections"] for result in results]

    return run


def peer(name, weights, device="cpu", exported=False):
    """The original framework in eager fp32 or, if `exported`, with its network in OpenVINO."""
    if ultralytics_peer.is_yolo(name):
        return ultralytics_peer.peer(weights, device, exported)
    entry = find_model(name)
    if entry.origin == "torchvision":
        return _torchvision(name, weights, device, exported)
    if entry.origin == "yolact":
        return _backbone_alone(device, exported)
    if weights is None and not exported:
        from transformers import pipeline

        detect = pipeline("object-detection", HUB_DETR, device=device)
        return lambda photos: detect(
            list(map(str, photos)), threshold=min_score_of(name), batch_size=1
        )
    return _transformers(name, weights or HUB_DETR, device, exported)


def _transformers(name, source, device, exported):
    from transformers import AutoImageProcessor

    from objdet.models.transformers import model_class
    from testkit.transformers_models import detections

    model = model_class(masks="seg" in name).from_pretrained(source).to(device)
    processor = AutoImageProcessor.from_pretrained(source)
    if exported:
        model = _Exported(model, lambda **inputs: ((), {"pixel_values": inputs["pixel_values"]}))
        model.device = device
    return lambda photos: [detections(model, processor, p, min_score_of(name)) for p in photos]


def _torchvision(name, weights, device, exported):
    from testkit.torchvision_models import BUILDERS, as_input, rows

    threshold = {"score_thresh" if "retinanet" in name else "box_score_thresh": min_score_of(name)}
    model = BUILDERS[name](weights=None, weights_backbone=None, **threshold).eval()
    model.load_state_dict(torch.load(weights))
    model.to(device)
    if exported:
        heads = ["rpn.head", "roi_heads.box_head", "roi_heads.mask_head"]
        for part in ["backbone", *(["head"] if "retinanet" in name else heads)]:
            model.set_submodule(part, _Exported(model.get_submodule(part)))

    @torch.inference_mode()
    def run(photos):
        return [rows(found, 0) for found in model([as_input(photo, device) for photo in photos])]

    return run


def _backbone_alone(device, exported):
    """Less than YOLACT's own work: only ResNet-101, on an image that is ready."""
    from torchvision.models import resnet101

    backbone = torch.nn.Sequential(*list(resnet101().children())[:-2]).eval().to(device)
    backbone = _Exported(backbone) if exported else backbone
    image = torch.randn(1, 3, 550, 550, device=device)

    @torch.inference_mode()
    def run(photos):
        return [backbone(image)[:0] for _ in photos]

    return run


class _Exported(torch.nn.Module):
    """A module converted at its first call, with dynamic sizes and OpenVINO's default settings."""

    def __init__(self, module, arguments=lambda *args: (args, {})):
        super().__init__()
        self.module, self.arguments, self.compiled = module, arguments, None

    def forward(self, *args, **kwargs):
        from torch.utils import _pytree as pytree

        inputs, structure = pytree.tree_flatten(self.arguments(*args, **kwargs))
        if self.compiled is None:
            exported = self

            class Flat(torch.nn.Module):
                def forward(self, *tensors):
                    args, kwargs = pytree.tree_unflatten(list(tensors), structure)
                    outputs, exported.results = pytree.tree_flatten(self.module(*args, **kwargs))
                    return tuple(outputs)

            flat, ov = Flat().eval(), import_quietly("openvino")
            flat.module = self.module
            shapes = [[-1, x.shape[1], -1, -1] for x in inputs]
            with torch.inference_mode(False), warnings.catch_warnings(action="ignore"):
                example = tuple(x.clone() for x in inputs)
                converted = ov.convert_model(flat, example_input=example, input=shapes)
            self.compiled = ov.compile_model(converted, "CPU")
        outputs = self.compiled([x.numpy() for x in inputs], share_outputs=True).to_tuple()
        return pytree.tree_unflatten(list(map(torch.from_numpy, outputs)), self.results)
