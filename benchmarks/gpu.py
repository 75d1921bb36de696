"""Check and time the whole CUDA path. It needs no network: all weights are seeded.

    python -m benchmarks.gpu [--skip-tests] [--models MODEL ...]

With `--device cpu` it only rehearses the timing code.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from statistics import median

import torch
import torchvision
from PIL import Image

import objdet
from benchmarks import contenders
from benchmarks.speed import HEADLINE
from benchmarks.weights import weights_for
from objdet.models.base import Request
from objdet.models.dense import DenseDecoder
from objdet.nn.heads import Computed
from objdet.ops import Ops
from objdet.ops.anchors import AnchorGrid, anchors_at
from objdet.ops.boxes import corners_around
from objdet.results import coco
from objdet.runtime.build import plain_engine
from objdet.zoo.manifest import find_model
from testkit.photo_sizes import photo_sizes
from testkit.seeded_models import PHOTOS

PHOTO = PHOTOS["landscape.jpg"]
MODELS = [*HEADLINE, "rt_detr_v2_resnet50"]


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
    engine = model.pipeline.engine = plain_engine(model.parts, device)
    engine.ops = Ops(static=True)
    return lambda photos: [r.to_dict() for r in model.predict_many(photos, batch_size=len(photos))]


def seeded_detr(folder, device):
    """transformers' pipeline, and a file of the same weights that objdet's own DETR reads."""
    import transformers

    from testkit.transformers_models import save_seeded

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
    """Print the model's rows, and return the weights that it was timed with."""
    device = options.device
    if name == "detr_resnet50":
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
    return weights


def mixed_photos(folder, count):
    paths = [f"{folder}/{number}.jpg" for number in range(count)]
    with Image.open(PHOTO) as photo:
        for path, (height, width) in zip(paths, photo_sizes(count), strict=True):
            photo.resize((width, height)).save(path)
    return paths


def time_workloads(name, weights, photos, device):
    """Images a second as a long-lived process sees them, each checked against the first pass."""
    model = objdet.load(name, weights=weights, device=device, backend="torch")

    def best_scores(results):
        return [max((d["score"] for d in r.to_dict()["detections"]), default=0.0) for r in results]

    def in_threads():
        with ThreadPoolExecutor(4) as pool:
            return best_scores(pool.map(model.predict, photos))

    def emptying_the_cache(photo):
        torch.cuda.empty_cache()
        return model.predict(photo)

    workloads = [
        lambda: best_scores(model.predict_many(photos)),
        lambda: best_scores(model.predict_many(photos)),
        in_threads,
        lambda: best_scores(map(emptying_the_cache, photos)),
    ]
    rates, answers = [], []
    for workload in workloads:
        started = time.perf_counter()
        answers.append(workload())
        rates.append(f"{len(photos) / (time.perf_counter() - started):.0f}")
        # cuDNN may round differently for another batch size.
        torch.testing.assert_close(answers[-1], answers[0], rtol=0, atol=0.05)
    reserved = torch.cuda.memory_reserved(device) >> 20 if device == "cuda" else 0
    print(f"| {name} | {' | '.join(rates)} | {reserved} | `{model!r}` |")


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
    threshold, iou = torch.tensor(0.05, device=device), torch.tensor(0.5, device=device)
    request = Request(sizes, threshold.logit().repeat(80), threshold, iou)
    anchors = corners_around(*anchors_at(grid, torch.arange(sum(counts), device=device))[:2])
    coder = torchvision.models.detection._utils.BoxCoder((1.0, 1.0, 1.0, 1.0))
    ops = Ops()
    if device == "cuda":
        from objdet.ops.kernels import KERNELS as ops

    def fused():
        decoder = DenseDecoder(spec.coder, 1000)
        return decoder(tables, Computed(deltas), grid, request, 100, ops).found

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


def runnable(names):
    for name in names:
        has_extra = find_spec("transformers") and find_spec("timm")
        if has_extra or find_model(name).origin != "transformers":
            yield name
        else:
            print(f"| {name} | needs the transformers extra | | | | |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--photos", type=int, default=500, help="how many of mixed sizes")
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
        weights = {name: time_model(name, folder, options) for name in runnable(options.models)}
        photos = mixed_photos(folder, options.photos)
        print("\nImages a second on photos of mixed sizes:\n")
        print("| Model | First pass | Second | Four threads | With empty_cache() | MB | Ran as |")
        print("|---|--:|--:|--:|--:|--:|---|")
        for name, path in weights.items():
            time_workloads(name, path, photos, options.device)
    time_postprocessing(options)


if __name__ == "__main__":
    main()
