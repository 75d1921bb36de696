"""`score_folder`: many images in, one resumable results file out."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import BinaryIO, Unpack

from objdet.errors import ObjdetError, import_extra
from objdet.files.listing import suffix_of
from objdet.files.paths import expand_home
from objdet.images import count_pages
from objdet.options import BatchOptions, whole_number
from objdet.scoring.drawings import Drawings, without_drawings
from objdet.scoring.files import check_not_input
from objdet.scoring.journal import Journal
from objdet.scoring.ray_data import ray_rows
from objdet.scoring.ray_session import ray_session
from objdet.scoring.rows import ModelSource, Scored, image_rows, ready_model
from objdet.scoring.run import DRAWING_THREADS, Run
from objdet.scoring.settings import run_settings
from objdet.scoring.sources import Sources, StrPath, find_sources, is_video
from objdet.scoring.summary import Summary
from objdet.scoring.yolo import YoloLabels


def score_folder(
    model: ModelSource,
    source: StrPath | Iterable[StrPath],
    output: StrPath | BinaryIO | None,
    *,
    draw: StrPath | None = None,
    yolo: StrPath | None = None,
    polygons: bool = False,
    overwrite: bool = False,
    stride: int = 1,
    pages: bool = False,
    ray: bool = False,
    ray_address: str | None = None,
    ray_workers: int | None = None,
    progress: bool = True,
    **options: Unpack[BatchOptions],
) -> Summary:
    """Give every image of `source` one row in `output`, carrying on from any earlier run.

    Args:
        model: A detector, or a function that loads one once the other arguments have passed.
        source: A folder, pattern, image, video or text file of paths, or several of them.
        output: A .jsonl, COCO .json, .csv or .parquet file. A binary stream gets JSON Lines in the
            sources' order, and None gets nothing; neither of those resumes.
        draw: A folder for annotated copies.
        yolo: A folder for YOLO label files, with their data.yaml.
        polygons: Write masks as simplified polygons, in `yolo` and in a COCO output.
        overwrite: Discard what `output` holds, and start again.
        stride: Score every this-many frames of a video.
        pages: Score every page of a TIFF or an animation, like a video's frames.
        ray: Score on Ray: the one that is running in this process, or else a local one.
        ray_address: Score on the Ray cluster at this address.
        ray_workers: The number of Ray actors. By default one per GPU, or else per four cores.
        progress: Show a bar, if standard error is a terminal.

    The other options are those of `Detector.predict_many`. A broken image gets an error row and is
    listed in the summary; it does not raise.
    """
    on_ray = ray or ray_address is not None
    stride = whole_number("stride", stride)
    ray_workers = None if ray_workers is None else whole_number("ray_workers", ray_workers)
    if ray_workers is not None and not on_ray:
        raise ObjdetError("ray_workers needs ray or ray_address")
    if "" in (draw, yolo):
        raise ObjdetError("the name of the folder for draw or yolo is empty")
    is_coco = isinstance(output, str | os.PathLike) and suffix_of(os.fspath(output)) == ".json"
    if polygons and not (yolo or is_coco):
        raise ObjdetError("polygons are for yolo labels or a COCO .json output; give one of them")

    try:
        with ExitStack() as stack:
            draw_folder, yolo_folder = (
                expand_home(name) if name else None for name in (draw, yolo)
            )
            sources = without_drawings(find_sources(source), draw_folder)
            if any(map(is_video, sources.keys)):
                import_extra("av", "video", "reading video")
            page_counts = _page_counts(sources)
            framed = {*filter(is_video, sources.keys), *(page_counts if pages else ())}
            if yolo and pages and page_counts:
                raise ObjdetError(
                    f"{next(iter(page_counts))} has several pages, but only one YOLO label file"
                )
            if on_ray and len(framed) == len(sources.keys):
                raise ObjdetError("Ray shares out single images, and the sources hold none")
            if on_ray and sources.piped:
                raise ObjdetError("Ray's workers cannot read a pipe; save the image as a file")
            drawings = Drawings(draw_folder, sources) if draw_folder else None
            labels = YoloLabels(yolo_folder, sources, polygons=polygons) if yolo_folder else None
            sink: Journal | BinaryIO | None
            if isinstance(output, str | os.PathLike):
                check_not_input(expand_home(output), sources.named)
                sink = Journal(
                    expand_home(output), sources.root, overwrite=overwrite, polygons=polygons
                )
                stack.enter_context(sink.locked())
            else:
                sink = output
            # A run that exists has its stride already, and is checked against that.
            if stride > 1 and not framed and not (isinstance(sink, Journal) and sink.is_resuming):
                raise ObjdetError("stride skips frames of a video, and the sources hold no video")
            if on_ray:
                stack.enter_context(ray_session(ray_address))

            detector, options = ready_model(model, options)
            if polygons and not detector.has_masks:
                raise ObjdetError(f"polygons need a model with masks, and {detector.name} has none")
            settings = run_settings(detector, options, stride)
            if labels:
                labels.check_classes(detector.labels)
            if isinstance(sink, Journal):
                settings = sink.begin(detector, settings)
            if labels:
                labels.write_classes(detector.labels)
                labels.write_dataset_file(detector.labels)

            def score(keys: Sequence[str]) -> Iterator[list[Scored]]:
                if on_ray:
                    return ray_rows(detector, sources.root, keys, options, workers=ray_workers)
                return image_rows(detector, sources.root, keys, options, sources.piped)

            run = Run(
                model=detector,
                sources=sources,
                output=sink,
                drawings=drawings,
                yolo=labels,
                options=options,
                stride=stride,
                page_counts=page_counts,
                pages=pages,
                settings=json.dumps(settings, sort_keys=True).encode(),
                score=score,
                threads=stack.enter_context(ThreadPoolExecutor(DRAWING_THREADS)),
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


def _page_counts(sources: Sources) -> dict[str, int]:
    """Of the files that have several pages."""
    counts = ((key, count_pages(f"{sources.root}/{key}")) for key in sources.keys)
    return {key: count for key, count in counts if count > 1}
