"""Check and time the whole CUDA path. It needs no network: all weights are seeded.

    python -m benchmarks.gpu [--skip-tests] [--models MODEL ...]

With `--device cpu` it only rehearses the timing code.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from statistics import median

import torch
import torchvision

import objdet
from benchmarks import contenders
from benchmarks.speed import HEADLINE
from benchmarks.weights import weights_for
from objdet import coco
from objdet.manifest import find_model
from objdet.models.base import select_per_level
from objdet.ops import Ops
from objdet.ops.anchors import AnchorGrid, anchors_at
from objdet.ops.boxes import corners_around
from objdet.ops.candidates import take_rows
from objdet.runtime.build import plain_engine
from tests.seeded_models import PHOTOS

PHOTO = PHOTOS["landscape.jpg"]


def side_by_side(runs, device, repeats):
    """Each function's median seconds, taking turns after enough calls to compile and capture."""
    times = {name: [] for name in runs}
    for _ in range(3 * (device != "cpu") + repeats):
        for name, run in runs.items():
            started = time.perf_counter()
            run()
            torch.get_device_module(device).synchronize()
            times[name].append(time.perf_counter() - started)
    return {name: median(values[-repeats:]) for name, values in times.items()}


def unfused(name, weights, device):
    """objdet's own network, dense, eager and in fp32: YOLACT's original cannot be installed."""
    model = objdet.load(name, weights=weights, device=device, precision="fp32", backend="torch")
    engine = model._pipeline.engine = plain_engine(model.parts, device)
    engine.ops = Ops(static=True)
    return lambda photos: [r.to_dict() for r in model.predict_many(photos, batch_size=len(photos))]


def seeded_detr(folder, device):
    """transformers' pipeline, and a file of the same weights that objdet's own DETR reads."""
    import transformers

    from tests.transformers_models import save_seeded

    recipe = "DetrForObjectDetection", {}, "Detr", {}
    model, processor = save_seeded(recipe, f"{folder}/detr", PHOTO, coco.LABELS)
    detect = transformers.pipeline(
        "object-detection", model, image_processor=processor, device=device
    )

    def run(photos):
        return detect(list(map(str, photos)), threshold=0.7, batch_size=len(photos))

    return f"{folder}/detr/model.safetensors", run


def in_autocast(run, device, photos):
    with torch.autocast(device, torch.float16 if device == "cuda" else torch.bfloat16):
        return run(photos)


def time_model(name, folder, options):
    device = options.device
    if name == "detr_resnet50":
        if not (find_spec("transformers") and find_spec("timm")):
            print(f"| {name} | needs the transformers extra | | | | |")
            return
        weights, peer = seeded_detr(folder, device)
    else:
        weights = weights_for(name, folder)
        peer = (unfused if "yolact" in name else contenders.peer)(name, weights, device)
    runs = {"objdet": contenders.ours(name, weights, device=device, backend="torch"), "peer": peer}
    # objdet's own engine turns autocast off.
    if "yolact" not in name:
        runs["autocast"] = partial(in_autocast, peer, device)
    for batch in options.batches:
        calls = {who: partial(run, [PHOTO] * batch) for who, run in runs.items()}
        seconds = side_by_side(calls, device, options.repeats)
        own = seconds["objdet"]
        ratios = [
            f"{seconds[who] / own:.1f}x" if who in seconds else "" for who in ("peer", "autocast")
        ]
        print(f"| {name} | {batch} | {own * 1000:.1f} | {batch / own:.0f} | {' | '.join(ratios)} |")


def time_postprocessing(options, batch=16):
    """RetinaNet's selection, decoding and NMS on 800 x 1088 images, both ways."""
    device, spec = options.device, find_model("retinanet_resnet50_mmdet").spec.network
    maps = [torch.empty(1, -(-800 // int(s)), -(-1088 // int(s)), 1) for s in spec.anchors.strides]
    grid = AnchorGrid(spec.anchors).to(device)(torch.empty(1, 800, 1088, 3), maps)
    counts = [level.rows * level.columns * level.per_cell for level in grid.levels]
    rng = torch.Generator(device).manual_seed(0)
    tables = [torch.randn(batch, n, 80, device=device, generator=rng) - 6.5 for n in counts]
    deltas = 0.2 * torch.randn(batch, sum(counts), 4, device=device, generator=rng)
    sizes = torch.tensor([[1088.0, 800.0]] * batch, device=device)
    floor, iou = torch.tensor(0.05, device=device).logit(), torch.tensor(0.5, device=device)
    anchors = corners_around(*anchors_at(grid, torch.arange(sum(counts), device=device))[:2])
    coder = torchvision.models.detection._utils.BoxCoder((1.0, 1.0, 1.0, 1.0))
    ops = Ops()
    if device == "cuda":
        from objdet.ops.kernels import KERNELS as ops

    def fused():
        picks = select_per_level(tables, grid, floor, 1000, None, ops)
        found = ops.decode(picks, take_rows(deltas, picks.rows), grid, spec.coder, sizes)
        return ops.suppress(found, iou, 100)

    def with_batched_nms():
        for image in range(batch):
            levels = []
            for table, first in zip(tables, grid.first_anchors, strict=True):
                scores = table[image].sigmoid().flatten()
                entries = (scores > 0.05).nonzero()[:, 0]
                scores, best = scores[entries].topk(min(1000, len(entries)))
                rows, classes = entries[best] // 80 + first, entries[best] % 80
                boxes = coder.decode_single(deltas[image, rows], anchors[rows])
                levels.append(
                    (torchvision.ops.clip_boxes_to_image(boxes, (800, 1088)), scores, classes)
                )
            boxes, scores, classes = map(torch.cat, zip(*levels, strict=True))
            kept = torchvision.ops.batched_nms(boxes, scores, classes, 0.5)[:100]
        return scores[kept]

    torch.testing.assert_close(fused().scores[-1].sigmoid(), with_batched_nms())
    seconds = side_by_side({"ours": fused, "peer": with_batched_nms}, device, options.repeats)
    print(
        f"\nSelection, decoding and NMS at batch {batch}: {seconds['ours'] * 1000:.2f} ms, "
        f"{seconds['peer'] / seconds['ours']:.1f}x as fast as with torchvision's batched_nms"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=HEADLINE)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--skip-tests", action="store_true")
    options = parser.parse_args()
    if options.device == "cuda":
        if not torch.cuda.is_available():
            sys.exit("torch sees no NVIDIA GPU")
        print(torch.cuda.get_device_name(), "with torch", torch.__version__, flush=True)
        tests = [sys.executable, "-m", "pytest", "-q", "-m", "cuda"]
        if not options.skip_tests and subprocess.run(tests).returncode:
            sys.exit("The CUDA path gives wrong answers, so it was not timed.")

    print("| Model | Batch | ms | Images/s | Against fp32 | Against autocast |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            time_model(name, folder, options)
    time_postprocessing(options)


if __name__ == "__main__":
    main()
