"""objdet beside its peers on the CPU, from image files to finished results.

    python -m benchmarks.speed [MODEL ...] [--photos FOLDER] [--calibration FOLDER]

Every contender runs in a process of its own, since a process's luck with memory can change its
speed by half. The contenders take turns, round after round, and the median round is reported.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

HEADLINE = [
    "detr_resnet50",
    "mask_rcnn_resnet50_torchvision",
    "retinanet_resnet50_torchvision",
    "yolact_resnet101",
]
# Each is a function of benchmarks.contenders, and its options.
CONTENDERS = {
    "peer": ("peer", {}),
    "core": ("ours", {"device": "cpu", "backend": "torch"}),
    "openvino": ("ours", {"device": "cpu", "backend": "openvino"}),
    "fp32": ("ours", {"device": "cpu", "backend": "torch", "precision": "fp32"}),
    "plain": ("ours", {"device": "cpu", "backend": "torch", "precision": "fp32", "plain": True}),
    "exported peer": ("peer", {"exported": True}),
    "int8": ("ours", {"precision": "int8"}),
}
SAMPLES = Path(__file__).parent.parent / "testkit" / "reference" / "photos"
# Taken now, since importing Ultralytics to seed a file would limit later children to one thread.
ENVIRONMENT = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"}


def measure(job):
    """Runs in the child. The timed pass sees each photo for the first time."""
    import torch  # noqa: F401  (Loading is timed beyond importing torch.)

    started = time.perf_counter()
    from benchmarks import contenders

    build, options = CONTENDERS[job["contender"]]
    if options.get("precision") == "int8":
        options = {**options, "calibration": job["calibration"]}
    run = getattr(contenders, build)(job["model"], job["weights"], **options)
    load = time.perf_counter() - started

    def timed(photo):
        started = time.perf_counter()
        (found,) = run([photo])
        return time.perf_counter() - started, len(found)

    first, *later = (timed(SAMPLES / "landscape.jpg")[0] for _ in range(3))
    for photo in job["warm_up"]:
        run([photo])
    times, counts = zip(*map(timed, job["photos"]), strict=True)
    return {
        "ms": 1000 * sum(times) / len(times),
        "found": sum(counts) / len(counts),
        "load": load,
        "first": first / min(later),
        "MB": peak_megabytes(),
    }


def peak_megabytes():
    """Linux's rusage starts from the parent's peak, and its own count does not."""
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def in_child(job):
    command = [sys.executable, "-m", "benchmarks.speed", "--job", json.dumps(job, default=str)]
    child = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT)
    if child.returncode:
        sys.exit(child.stderr)
    return json.loads(child.stdout.splitlines()[-1])


def compare(model, contenders, photos, options, **seeding):
    """Each contender's median figures, and the range of its times."""
    from benchmarks.weights import weights_for

    weights = weights_for(model, options.work, photos, **seeding)
    job = {"model": model, "weights": weights, "photos": photos, "calibration": options.calibration}
    others = [photo for photo in sorted(options.photos.glob("*.jpg")) if photo not in photos]
    job["warm_up"] = others[: options.warm_up]
    rounds = [
        {name: in_child({**job, "contender": name}) for name in contenders}
        for _ in range(options.rounds)
    ]
    return {
        name: {key: median(each[name][key] for each in rounds) for key in rounds[0][name]}
        | {"range": [pick(each[name]["ms"] for each in rounds) for pick in (min, max)]}
        for name in contenders
    }


def argument_parser(description, models):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", nargs="*", default=models)
    parser.add_argument("--photos", type=Path, default=SAMPLES)
    parser.add_argument("--count", type=int, default=6, help="how many of the photos to time")
    parser.add_argument("--warm-up", type=int, default=0, help="how many others to run first")
    parser.add_argument("--calibration", type=Path, default=SAMPLES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, help="keeps the seeded weights between runs")
    return parser


def report(options, contenders_for, **seeding):
    """Print a table, and yield each model with its figures as they come."""
    photos = sorted(options.photos.glob("*.jpg"))
    photos = photos[:: max(1, len(photos) // options.count)][: options.count]
    print("| Model | Run by | ms | Range | Speed-up | Found | Load, s | First call | Peak MB |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        options.work = options.work or Path(scratch)
        for model in options.models:
            figures = compare(model, contenders_for(model), photos, options, **seeding)
            base = next(iter(figures.values()))["ms"]
            for name, row in figures.items():
                print(
                    f"| {model} | {name} | {row['ms']:.1f} | {row['range'][0]:.0f} to "
                    f"{row['range'][1]:.0f} | {base / row['ms']:.2f}x | {row['found']:.0f} | "
                    f"{row['load']:.2f} | {row['first']:.2f}x | {row['MB']:.0f} |",
                    flush=True,
                )
            yield model, figures


def main():
    parser = argument_parser(__doc__, HEADLINE)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        print(json.dumps(measure(options.job)))
    else:
        list(report(options, lambda _: options.contenders))


if __name__ == "__main__":
    main()
