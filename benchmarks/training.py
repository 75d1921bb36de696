"""Test AP after fine-tuning DETR for a fixed time: objdet's defaults, and transformers' usual loop.

    python -m benchmarks.training DATASET [--seconds 150 600] [--seeds 0 1 2] [--only objdet]

The dataset needs train, val and test splits, and photos of one size. objdet's time includes
loading, validating and saving. The usual loop's is its steps alone: fp32, 320 pixels, batch 4,
AdamW at 1e-4 and 1e-5 for the backbone.
"""

import argparse
import statistics
import tempfile
import time

import torch

import objdet
from objdet.datasets import read_dataset

REPOSITORY = "facebook/detr-resnet-50"


def with_objdet(dataset, folder, seconds, seed):
    return objdet.train("detr_resnet50", dataset, folder, minutes=seconds / 60, seed=seed)


def with_transformers(dataset, folder, seconds, seed):
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    torch.manual_seed(seed)
    data = read_dataset(dataset, split="train")
    size = {"shortest_edge": 320, "longest_edge": 533}
    processor = AutoImageProcessor.from_pretrained(REPOSITORY, size=size)
    model = AutoModelForObjectDetection.from_pretrained(
        REPOSITORY, id2label=dict(enumerate(data.labels)), ignore_mismatched_sizes=True
    ).train()
    groups = [
        {"params": [p for n, p in model.named_parameters() if ("backbone" in n) == is_backbone]}
        for is_backbone in (False, True)
    ]
    groups[1]["lr"] = 1e-5
    optimiser = torch.optim.AdamW(groups, lr=1e-4, weight_decay=1e-4)
    loader = torch.utils.data.DataLoader(data.samples, 4, shuffle=True, collate_fn=list)
    batches = (batch for _ in iter(int, 1) for batch in loader)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        samples = next(batches)
        inputs = processor(
            [objdet.read_image(sample.path).copy() for sample in samples],
            annotations=[coco_annotations(sample) for sample in samples],
            return_tensors="pt",
        )
        model(**inputs).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return objdet.load(f"hf:{folder}", precision="fp32", backend="torch")


def coco_annotations(sample):
    objects = zip(sample.boxes.tolist(), sample.class_ids.tolist(), sample.areas, strict=True)
    return {
        "image_id": 0,
        "annotations": [
            {"bbox": [x1, y1, x2 - x1, y2 - y1], "category_id": class_id, "area": area}
            for (x1, y1, x2, y2), class_id, area in objects
        ],
    }


TRAINERS = {"objdet": with_objdet, "transformers": with_transformers}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--seconds", type=float, nargs="+", default=[150, 600])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", choices=TRAINERS)
    options = parser.parse_args()
    print(
        "| Trainer | Budget | Median test AP | Each seed's | Longest run |\n|---|--:|--:|---|--:|"
    )
    for name in [options.only] if options.only else TRAINERS:
        for seconds in options.seconds:
            aps, times = [], []
            for seed in options.seeds:
                with tempfile.TemporaryDirectory() as folder:
                    started = time.monotonic()
                    model = TRAINERS[name](options.dataset, folder, seconds, seed)
                    times.append(time.monotonic() - started)
                    aps.append(objdet.evaluate(model, options.dataset, split="test").box.ap)
            each = ", ".join(f"{ap:.1f}" for ap in aps)
            print(
                f"| {name} | {seconds:g} s | {statistics.median(aps):.1f} | {each} | "
                f"{max(times):.0f} s |",
                flush=True,
            )


if __name__ == "__main__":
    main()
