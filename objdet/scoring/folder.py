"""`score_folder`: many images in, one resumable results file out."""

import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Unpack

from objdet.errors import ObjdetError, import_extra
from objdet.options import choose_thresholds, positive
from objdet.scoring.drawings import Drawings, without_drawings
from objdet.scoring.files import check_not_input
from objdet.scoring.journal import Journal
from objdet.scoring.ray_data import ray_rows
from objdet.scoring.ray_session import ray_session
from objdet.scoring.rows import ModelSource, Options, chosen_classes, image_rows, ready_model
from objdet.scoring.run import Run
from objdet.scoring.sources import StrPath, find_sources, is_video
from objdet.scoring.summary import Summary
from objdet.scoring.yolo import YoloLabels

if TYPE_CHECKING:
    from objdet.detector import Detector


def score_folder(
    model: ModelSource,
    source: StrPath | Iterable[StrPath],
    output: StrPath | BinaryIO | None,
    *,
    draw: StrPath | None = None,
    yolo: StrPath | None = None,
    overwrite: bool = False,
    stride: int = 1,
    ray: bool = False,
    ray_address: str | None = None,
    ray_workers: int | None = None,
    progress: bool = True,
    **options: Unpack[Options],
) -> Summary:
    """Give every image of `source` one row in `output`, carrying on from any earlier run.

    Args:
        model: A detector, or a function that loads one once the other arguments have passed.
        source: A folder, pattern, image, video or text file of paths, or several of them.
        output: A .jsonl, COCO .json, .csv or .parquet file. A binary stream gets JSON Lines in the
            sources' order, and None gets nothing; neither of those resumes.
        draw: A folder for annotated copies.
        yolo: A folder for YOLO label files.
        overwrite: Discard what `output` holds, and start again.
        stride: Score every this-many frames of a video.
        ray: Score on Ray: the one that is running in this process, or else a local one.
        ray_address: Score on the Ray cluster at this address.
        ray_workers: The number of Ray actors. By default one per GPU, or else per four cores.
        progress: Show a bar, if standard error is a terminal.

    The other options are those of `Detector.predict_many`. A broken image gets an error row and is
    listed in the summary; it does not raise.
    """
    on_ray = ray or ray_address is not None
    stride = positive("stride", stride)
    ray_workers = None if ray_workers is None else positive("ray_workers", ray_workers)
    if ray_workers is not None and not on_ray:
        raise ObjdetError("ray_workers needs ray or ray_address")

    try:
        with ExitStack() as stack:
            draw_folder, yolo_folder = (_path(name) if name else None for name in (draw, yolo))
            sources = without_drawings(find_sources(source), draw_folder)
            if any(map(is_video, sources.keys)):
                import_extra("av", "video", "reading video")
            drawings = Drawings(draw_folder, sources) if draw_folder else None
            labels = YoloLabels(yolo_folder, sources) if yolo_folder else None
            sink: Journal | BinaryIO | None
            if isinstance(output, str | os.PathLike):
                check_not_input(_path(output), sources.named)
                sink = Journal(_path(output), sources.root, overwrite=overwrite)
                stack.enter_context(sink.locked())
            else:
                sink = output
            if on_ray:
                stack.enter_context(ray_session(ray_address))

            detector, options = ready_model(model, options)
            settings = _settings(detector, options, stride)
            if labels:
                labels.check_classes(detector.labels)
            if isinstance(sink, Journal):
                sink.begin(detector.name, detector.labels, settings)
            if labels:
                labels.write_classes(detector.labels)
            score = partial(ray_rows, workers=ray_workers) if on_ray else image_rows
            run = Run(
                model=detector,
                sources=sources,
                output=sink,
                drawings=drawings,
                yolo=labels,
                options=options,
                stride=stride,
                settings=json.dumps(settings).encode(),
                score=lambda keys: score(detector, sources.root, keys, options),
                threads=stack.enter_context(ThreadPoolExecutor(min(8, os.cpu_count() or 1))),
                progress=progress,
            )
            return run.execute()
    except BrokenPipeError:
        raise
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        resumes = isinstance(output, str | os.PathLike) and not overwrite
        advice = "; once that is mended, the same command carries on" if resumes else ""
        raise ObjdetError(f"{place}{error.strerror or error}{advice}") from error


def _path(name: StrPath) -> Path:
    return Path(name).expanduser()


def _settings(model: "Detector", options: Options, stride: int) -> dict[str, Any]:
    """Whatever changes a row, with defaults filled in, so that naming a default changes nothing."""
    limits = choose_thresholds(
        model.thresholds,
        options.get("min_score"),
        options.get("iou_threshold"),
        options.get("max_detections"),
    )
    classes, tile = options.get("classes"), options.get("tile")
    return {
        "fingerprint": model.fingerprint,
        "precision": model.precision,
        "min_score": limits.min_score,
        "iou_threshold": limits.iou_threshold,
        "max_detections": limits.max_detections,
        "classes": None if classes is None else chosen_classes(model.labels, classes),
        "tile": tile and int(tile),
        "stride": stride,
    }
