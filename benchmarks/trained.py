"""AP of trained YOLACT, RetinaNet and Mask R-CNN under each precision and backend.

    python -m benchmarks.trained DATASET OUTPUT [--models NAME ...] [--epochs N]

Each is an ImageNet ResNet-50 under a new, narrow neck and head, trained on the dataset's `train`
split and scored on its `test`, then on all its photos. With `--same-photos N`, it learns N photos
and is scored on those, which tests the mechanism only. A run that finished in OUTPUT is only
measured again.

Any rounding moves some boxes across AP's thresholds, either way. So each change from torch's fp32
comes with its standard error, from a paired bootstrap over the photos.
"""

import argparse
import json
import math
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

import objdet
from objdet import specs
from objdet.checkpoints.keys import Keys, resnet_rules
from objdet.checkpoints.parts import ModelParts
from objdet.checkpoints.saved import save_model
from objdet.datasets import read_dataset
from objdet.evaluation.evaluate import measure
from objdet.models import build_network
from objdet.nn.layers import BatchNorm, Layer
from objdet.zoo.manifest import find_model
from objdet.zoo.repositories import Repository

MODELS = {
    "yolact": "yolact_resnet50",
    "retinanet": "retinanet_resnet50_mmdet",
    "mask_rcnn": "mask_rcnn_resnet50_mmdet",
}
SETTINGS = [
    ("torch", "fp32"),
    ("torch", "auto"),
    ("openvino", "fp32"),
    ("openvino", "auto"),
    ("openvino", "int8"),
]
BACKBONE = Repository("timm/resnet50.a1_in1k", weights=("model.safetensors",))
WIDTH = 64
CALIBRATION_IMAGES = 16
RESAMPLES = 20


def narrow_spec(name, classes):
    """The zoo's model with fewer channels after the backbone, for a CPU to train in minutes."""
    spec = find_model(MODELS[name]).spec
    network = spec.network.replace(neck=spec.network.neck.replace(channels=WIDTH))
    if isinstance(network, specs.RetinaNet):
        network = network.replace(tower=(WIDTH,) * 4)
    elif isinstance(network, specs.RCNN):
        network = network.replace(
            rpn=network.rpn.replace(convs=(WIDTH,), count=300),
            box_head=network.box_head.replace(linears=(256, 256)),
            mask_head=network.mask_head.replace(convs=(WIDTH,) * 2, upsample_channels=WIDTH),
        )
    return spec.replace(network=network, classes=classes)


def backbone_tensors(layer_name, imagenet):
    place = Keys(resnet_rules("timm")).locate(layer_name)
    conv, norm = (prefix.removeprefix("timm.") for prefix in (place.prefix, place.norm))
    fields = (
        imagenet[f"{norm}.{key}"] for key in ("weight", "bias", "running_mean", "running_var")
    )
    return BatchNorm(*fields, eps=1e-5).fold(imagenet[f"{conv}.weight"], torch.zeros(()))


def new_tensors(layer_name, layer, generator):
    """Hidden layers keep their input's scale, and outputs start quiet, with objects unlikely."""
    weight = torch.randn(layer.weight.shape, generator=generator) / layer.weight[0].numel() ** 0.5
    bias = torch.zeros(len(weight))
    if layer.activation == "relu":
        weight *= 2**0.5
    elif "neck" not in layer_name:
        weight *= 0.1
    if layer_name.endswith("classifier"):
        rows = bias.view(layer.class_rows.groups, -1)
        rows[:, : -1 if layer.class_rows.background else None] = -math.log(99)
    return weight, bias


def untrained(name, labels):
    folder = BACKBONE.cached(any_revision=False) or BACKBONE.download()
    imagenet = load_file(folder / "model.safetensors")
    spec, generator, weights = narrow_spec(name, len(labels)), torch.Generator().manual_seed(0), {}
    for layer_name, layer in build_network(spec).named_modules():
        if isinstance(layer, Layer):
            weights[f"{layer_name}.weight"], weights[f"{layer_name}.bias"] = (
                backbone_tensors(layer_name, imagenet)
                if "backbone" in layer_name
                else new_tensors(layer_name, layer, generator)
            )
    return ModelParts(name, spec, weights, labels)


def first_photos(annotations, count, folder):
    """A copy of a COCO dataset's first photos that have objects, with just their categories."""
    coco = json.loads(annotations.read_text(encoding="utf-8"))
    ids = sorted({one["image_id"] for one in coco["annotations"]})[:count]
    coco["images"] = [image for image in coco["images"] if image["id"] in ids]
    coco["annotations"] = [one for one in coco["annotations"] if one["image_id"] in ids]
    present = {one["category_id"] for one in coco["annotations"]}
    coco["categories"] = [category for category in coco["categories"] if category["id"] in present]
    names = {image["file_name"] for image in coco["images"]}
    folder.mkdir(parents=True, exist_ok=True)
    for sample in read_dataset(annotations).samples:
        if sample.path.name in names:
            shutil.copyfile(sample.path, folder / sample.path.name)
    (folder / "instances.json").write_text(json.dumps(coco), encoding="utf-8")
    return folder / "instances.json"


def predictions(model, backend, precision, training, samples):
    """The model as loaded, and its result for each sample. int8 is calibrated on `training`."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        for sample in training.samples[:CALIBRATION_IMAGES]:
            shutil.copy(sample.path, folder)
        options = {"calibration": folder} if precision == "int8" else {}
        loaded = objdet.load(model, device="cpu", backend=backend, precision=precision, **options)
    results = loaded.for_evaluation().predict_many([sample.path for sample in samples])
    return loaded, dict(zip(samples, results, strict=True))


def resampled_aps(model, results, dataset):
    """[1 + RESAMPLES, box and maybe mask] AP: on the dataset, then on draws of its photos."""
    count, aps = len(dataset.samples), []
    for draw in [range(count), *np.random.default_rng(0).integers(0, count, (RESAMPLES, count))]:
        drawn = replace(dataset, samples=tuple(dataset.samples[index] for index in draw))
        found = [results[sample] for sample in drawn.samples]
        report = measure(drawn, found, model.labels, has_masks=model.has_masks)
        aps.append([part.ap for part in (report.box, report.mask) if part])
    return np.array(aps)


def compare(name, model, training, scored):
    """Print each setting's AP on each dataset of `scored`, and its change from the first's."""
    samples = list(dict.fromkeys(one for dataset in scored.values() for one in dataset.samples))
    first = {}
    for backend, precision in SETTINGS:
        loaded, results = predictions(model, backend, precision, training, samples)
        for photos, dataset in scored.items():
            aps = resampled_aps(loaded, results, dataset)
            changes = aps - first.setdefault(photos, aps)
            figures = zip(aps[0], changes[0], changes[1:].std(0, ddof=1), strict=True)
            cells = [f"{ap:.2f} | {change:+.2f} ± {error:.2f}" for ap, change, error in figures]
            row = name, loaded.backend, loaded.precision, photos, *cells
            print(f"| {' | '.join(row)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="with --same-photos, a COCO .json")
    parser.add_argument("output", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--same-photos", type=int, metavar="N")
    options = parser.parse_args()
    dataset, recipe = options.dataset, {}
    if options.same_photos:
        dataset = first_photos(dataset, options.same_photos, options.output / "photos")
        training = read_dataset(dataset)
        scored = {"same": training}
        recipe = {"validation": dataset, "augment": False, "mirror": False}
    else:
        training, val, test = (read_dataset(dataset, split=s) for s in ("train", "val", "test"))
        everything = replace(test, samples=training.samples + val.samples + test.samples)
        scored = {"test": test, "all": everything}
    options.output.mkdir(parents=True, exist_ok=True)

    print("| Model | Backend | Precision | Photos | Box AP | Change | Mask AP | Change |")
    print("|---|---|---|---|--:|--:|--:|--:|")
    for name in options.models:
        start, run = options.output / f"{name}.safetensors", options.output / name
        save_model(untrained(name, training.labels), start)
        objdet.train(
            start,
            dataset,
            run,
            epochs=options.epochs,
            image_size=options.image_size,
            batch_size=2,
            learning_rate=5e-4,
            backend="torch",
            **recipe,
        )
        compare(name, run / "model.safetensors", training, scored)


if __name__ == "__main__":
    main()
