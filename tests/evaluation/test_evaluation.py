import json
from dataclasses import dataclass, field

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from objdet import ObjdetError, Result, evaluate
from testkit.scoring_support import StandIn, box_mask, make_photos, never_loaded
from testkit.seeded_models import tiny_model
from tests.results.made_results import made_result

WIDTH, HEIGHT = 240, 180


@dataclass
class Replay(StandIn):
    results: dict = field(default_factory=dict)

    def predict(self, image):
        return self.results[image.name]


def annotation(image_id, category_id, box):
    x1, y1, x2, y2 = map(float, box)
    return {
        "image_id": image_id,
        "category_id": category_id,
        "bbox": [x1, y1, x2 - x1, y2 - y1],
        "area": (x2 - x1) * (y2 - y1),
        "iscrowd": 0,
        "segmentation": [[x1, y1, x2, y1, x2, y2, x1, y2]],
    }


@pytest.fixture
def dataset(tmp_path):
    """Two photos, annotated just where the stand-in model finds its dog."""
    make_photos(tmp_path, "day/é.jpg", "b.jpg")
    return {
        "images": [
            {"id": 0, "file_name": "day/é.jpg", "width": 64, "height": 48},
            {"id": 1, "file_name": "b.jpg", "width": 64, "height": 48},
        ],
        "categories": [{"id": 5, "name": "dog"}],
        "annotations": [annotation(id_, 5, (0, 0, 32, 24)) | {"id": id_} for id_ in (0, 1)],
    }


@pytest.fixture
def measure(tmp_path):
    def run(model, dataset, **options):
        text = json.dumps(dataset, indent=1, ensure_ascii=False).replace("\n", "\r\n")
        (tmp_path / "instances.json").write_bytes(text.encode("utf-8-sig"))
        return evaluate(model, tmp_path, tmp_path / "instances.json", **options)

    return run


def random_case(seed, folder, rescores):
    """Objects of all sizes, some of them crowds, and detections near them with many tied scores.

    With an odd seed, boxes lie on a coarse grid, so that overlaps tie and fall on thresholds.
    """
    rng = np.random.default_rng(seed)
    ids = rng.permutation(12).tolist()
    make_photos(folder, *(f"{id_}.bmp" for id_ in ids), size=(WIDTH, HEIGHT))
    annotations, results = [], {}
    for id_ in ids:
        corners = rng.uniform(0, 60, (8, 2))
        boxes = np.hstack([corners, corners + rng.uniform(8, 115, (8, 1))])
        if seed % 2:
            corners = rng.integers(0, 2, (8, 2)) * 8.0
            boxes = np.hstack([corners, corners + rng.choice([24, 32, 40, 96, 104], (8, 1))])
        classes = rng.integers(0, 2, 8)
        for box, class_id in list(zip(boxes, classes.tolist(), strict=True))[: rng.integers(0, 8)]:
            crowd = {"iscrowd": int(rng.random() < 0.15), "id": len(annotations) + 1}
            annotations.append(annotation(id_, class_id + 1, box) | crowd)
        guesses = np.abs(boxes + rng.normal(0, 2, boxes.shape)).round(1)
        if seed % 2:
            guesses = boxes + rng.integers(0, 2, boxes.shape) * 4
        results[f"{id_}.bmp"] = Result(
            guesses,
            np.sort(rng.random(8).round(1))[::-1],
            classes,
            labels=("cat", "dog"),
            width=WIDTH,
            height=HEIGHT,
            masks=[box_mask(tuple(box), WIDTH, HEIGHT) for box in guesses],
            mask_scores=rng.random(8) if rescores else None,
        )
    images = [{"id": i, "file_name": f"{i}.bmp", "width": WIDTH, "height": HEIGHT} for i in ids]
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    return {"images": images, "categories": categories, "annotations": annotations}, results


def reference(dataset, results, kind):
    truth = COCO()
    truth.dataset = json.loads(json.dumps(dataset))
    truth.createIndex()
    entries = []
    for name, result in results.items():
        for found in result:
            x1, y1, x2, y2 = found.box
            entry = {"image_id": int(name[:-4]), "category_id": found.class_id + 1}
            if kind == "bbox":
                entry |= {"bbox": [x1, y1, x2 - x1, y2 - y1], "score": found.score}
            else:
                score = found.score if found.mask_score is None else found.mask_score
                entry |= {"segmentation": found.mask.to_rle(), "score": score}
            entries.append(entry)
    truth.dataset.setdefault("info", {})  # pycocotools 2.0.10 insists on it.
    evaluator = COCOeval(truth, truth.loadRes(entries), kind)
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    per_class = evaluator.eval["precision"][:, :, :, 0, -1].mean(axis=(0, 1))
    return 100 * np.array([*evaluator.stats[:6], *per_class])


@pytest.mark.parametrize("rescores", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_every_figure_equals_pycocotools(tmp_path, measure, seed, rescores):
    dataset, results = random_case(seed, tmp_path, rescores)
    evaluation = measure(Replay(results=results), dataset)
    for kind, ap in (("bbox", evaluation.box), ("segm", evaluation.mask)):
        ours = [ap.ap, ap.ap50, ap.ap75, ap.small, ap.medium, ap.large, *ap.per_class.values()]
        assert ours == pytest.approx(reference(dataset, results, kind), abs=1e-6)
        assert 5 < ap.ap < 95


def test_a_real_model_runs_at_its_evaluation_settings(dataset, measure, tmp_path):
    model = tiny_model()
    dataset["categories"] = [{"id": id_, "name": name} for id_, name in enumerate(model.labels)]
    dataset["annotations"] = [
        annotation(image["id"], found.class_id, found.box) | {"segmentation": found.mask.to_rle()}
        for image in dataset["images"]
        for found in model.for_evaluation().predict(tmp_path / image["file_name"])
        if found.box.x2 > found.box.x1 and found.box.y2 > found.box.y1
    ]
    assert measure(model, dataset).box.ap > 99
    assert measure(model, dataset, max_detections=1).box.ap < 99


def test_categories_match_by_name_and_the_rest_are_reported(dataset, measure):
    dataset["categories"] = [{"id": 5, "name": "Hot_Dog"}, {"id": 1, "name": "fox"}]
    dataset["annotations"].append(annotation(1, 1, (1, 1, 9, 9)))
    evaluation = measure(StandIn(labels=("cat", "hot dog")), dataset)
    assert evaluation.box.per_class == evaluation.mask.per_class == {"Hot_Dog": pytest.approx(100)}
    assert (evaluation.unmatched_categories, evaluation.unmatched_labels) == (("fox",), ("cat",))
    assert evaluation.box.large is None


def test_a_model_that_finds_nothing_scores_zero(dataset, measure):
    evaluation = measure(StandIn(labels=("dog", "cat")), dataset)
    assert evaluation.box.ap == evaluation.mask.ap == 0


def test_annotations_as_other_tools_write_them(dataset, measure):
    dataset["images"] = [{"id": "first", "file_name": "day\\e\u0301.jpg"}, dataset["images"][1]]
    dataset["categories"].insert(0, {"id": 0, "name": "dog"})
    first, second = dataset["annotations"]
    del first["area"], first["iscrowd"], first["id"]
    first |= {"image_id": "first", "bbox": ["0", "0", "32", "24"]}
    first["segmentation"].insert(0, [1, 1, 2, 2])
    runs = [0, *[24, 24] * 31, 24, 24 + 32 * 48]
    second |= {"image_id": "1", "segmentation": {"size": [48, 64], "counts": runs}}
    assert coco_mask.area(coco_mask.frPyObjects(second["segmentation"], 48, 64)) == 32 * 24
    evaluation = measure(StandIn(), dataset)
    assert (evaluation.box.ap, evaluation.mask.ap) == pytest.approx((100, 100))


def test_there_is_no_mask_ap_without_masks_on_both_sides(dataset, measure):
    assert measure(StandIn(has_masks=False), dataset).mask is None
    dataset["annotations"][0]["segmentation"] = []
    evaluation = measure(StandIn(), dataset)
    assert (evaluation.mask, evaluation.boxes_without_masks) == (None, 1)


@pytest.mark.parametrize(
    ("part", "change", "model", "message"),
    [
        ("images", {"file_name": "gone.jpg"}, never_loaded, "1 of the 2 .* gone.jpg"),
        ("images", {"id": 1}, never_loaded, "image id 1 is listed twice"),
        ("annotations", {"bbox": [1, 2]}, never_loaded, r"annotations\.0\.bbox"),
        ("annotations", {"category_id": 9}, never_loaded, "unlisted category id 9"),
        ("images", {"width": 48, "height": 64}, never_loaded, "EXIF orientation"),
        ("images", {"width": 640}, never_loaded, "at another size"),
        ("categories", {"name": "fox"}, StandIn(), r"\(fox\).*\(cat, dog\)"),
        ("annotations", {"segmentation": {"size": [48, 64], "counts": [5]}}, StandIn(), "cover"),
    ],
)
def test_bad_annotations_name_their_cause(dataset, measure, part, change, model, message):
    dataset[part][0] |= change
    with pytest.raises(ObjdetError, match=message):
        measure(model, dataset)


@pytest.mark.parametrize("count", [153, 400])
def test_a_perfect_answer_scores_100_however_many_objects_there_are(dataset, measure, count):
    boxes = [
        (3 * (n % 20), 2 * (n // 20), 3 * (n % 20) + 3, 2 * (n // 20) + 2) for n in range(count)
    ]
    result = made_result(boxes, size=(64, 48), masks=False, labels=["dog"])
    dataset["images"] = dataset["images"][1:]
    dataset["annotations"] = [annotation(1, 5, box) for box in boxes]
    model = Replay(("dog",), has_masks=False, results={"b.jpg": result})
    assert measure(model, dataset).box.ap == pytest.approx(100)


def test_classes_that_differ_only_in_case_stay_apart(dataset, measure):
    dataset["categories"] = [{"id": 5, "name": "A"}, {"id": 6, "name": "a"}]
    assert measure(StandIn(labels=("A", "a")), dataset).box.per_class == {"A": 0}
    assert measure(StandIn(labels=("a", "A")), dataset).box.ap == pytest.approx(100)


@pytest.mark.parametrize("has_sizes", [True, False])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bbox": [0.1, 0.1, 0.5, 0.5]}, "boxes seem to be normalised"),
        ({"bbox": [32, 24, -32, -24]}, "negative"),
        ({"bbox": [30, 20, 60, 44]}, "corners"),
        ({"bbox": [300, 200, 30, 20]}, "outside"),
        ({"segmentation": [[0, 0, 0.5, 0, 0.5, 0.5]]}, "polygons seem to be normalised"),
    ],
)
def test_shapes_in_other_units_are_refused(dataset, measure, change, message, has_sizes):
    dataset["annotations"][0] |= change
    for image in [] if has_sizes else dataset["images"]:
        del image["width"], image["height"]
    with pytest.raises(ObjdetError, match=message):
        measure(never_loaded, dataset)


def test_boxes_given_by_their_centres_are_refused(dataset, measure):
    for truth in dataset["annotations"]:
        truth["bbox"] = [48, 36, 32, 24]
    with pytest.raises(ObjdetError, match="centres"):
        measure(never_loaded, dataset)


def test_a_box_may_be_tiny_or_overhang_its_image(dataset, measure):
    dataset["annotations"] += [annotation(0, 5, (0, 0, 1, 1)), annotation(0, 5, (50, 40, 70, 55))]
    assert measure(StandIn(), dataset).box.ap == pytest.approx(50, abs=1)


def test_a_results_list_is_not_an_annotation_file(dataset, measure):
    with pytest.raises(ObjdetError, match="not a COCO annotation file"):
        measure(never_loaded, dataset["annotations"])
