import json
import pickle
from dataclasses import asdict

import numpy as np
import pytest
from PIL import Image

from objdet import ObjdetError, Result, evaluate
from testkit.scoring_support import make_photos
from tests.evaluation.test_evaluation import Replay, annotation, random_case


def evaluation_of(folder, truths, detections, labels=("cat", "dog"), names=None, **options):
    """Each object is a class id and a place, and each detection those and a score."""

    def box(place):
        return (
            10 * (place % 20),
            10 * (place // 20),
            10 * (place % 20) + 9,
            10 * (place // 20) + 9,
        )

    make_photos(folder, "a.png", size=(200, 100))
    dataset = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": id_, "name": name} for id_, name in enumerate(names or labels)],
        "annotations": [annotation(1, class_id, box(place)) for class_id, place in truths],
    }
    (folder / "a.json").write_text(json.dumps(dataset))
    result = Result(
        [box(place) for _, place, _ in detections],
        [score for _, _, score in detections],
        [class_id for class_id, _, _ in detections],
        labels=labels,
        width=200,
        height=100,
    )
    return evaluate(Replay(labels, has_masks=False, results={"a.png": result}), folder, **options)


@pytest.fixture
def worked(tmp_path):
    """A cat found twice, a cat taken for a dog until 0.4, a dog found, one missed, and a ghost."""
    detections = [(0, 0, 0.9), (1, 1, 0.8), (1, 2, 0.7), (0, 0, 0.6), (0, 1, 0.4), (1, 9, 0.2)]
    return evaluation_of(
        tmp_path, [(0, 0), (0, 1), (1, 2), (1, 3)], detections, names=["Cat", "dog"]
    )


def test_counts_and_the_matrix_at_a_threshold(worked):
    point = worked.at(0.5)
    assert (point.precision, point.recall, point.f1) == (0.5, 0.5, 0.5)
    assert point.labels == ("Cat", "dog")
    assert point.confusion_matrix.tolist() == [[1, 1, 0], [0, 1, 1], [1, 0, 0]]
    assert worked.at(0.3).confusion_matrix.tolist() == [[2, 0, 0], [0, 1, 1], [1, 1, 0]]
    cat = worked.at(0.3).per_class["Cat"]
    assert (cat.true_positives, cat.false_positives, cat.false_negatives) == (2, 1, 0)
    assert (cat.precision, cat.recall, cat.f1) == pytest.approx((2 / 3, 1, 0.8))
    assert (worked.at(1).precision, worked.at(1).false_negatives) == (0, 4)


def test_a_threshold_keeps_scores_above_it_as_predict_does(worked):
    assert (worked.at(0.7).true_positives, worked.at(0.69).true_positives) == (1, 2)


def test_the_best_thresholds(worked):
    assert (worked.best_min_score, worked.best_min_scores) == (0.3, {"cat": 0.39, "dog": 0.45})
    assert worked.at(worked.best_min_scores).f1 == pytest.approx(2 / 3)
    assert worked.at({"dog": 0.95}).true_positives == 2
    with pytest.raises(ObjdetError, match="unknown class 'fox'"):
        worked.at({"fox": 0.5})
    with pytest.raises(ObjdetError, match="from 0 to 1"):
        worked.at(70)


def test_the_best_threshold_parts_scores_that_are_close(tmp_path):
    close = float(np.nextafter(np.float32(0.7), np.float32(0)))
    evaluation = evaluation_of(tmp_path, [(0, 0)], [(0, 0, 0.7), (0, 5, close)])
    assert evaluation.at(evaluation.best_min_score).f1 == 1


@pytest.mark.parametrize("seed", range(3))
def test_no_threshold_beats_the_best(tmp_path, seed):
    dataset, results = random_case(seed, tmp_path, rescores=False)
    (tmp_path / "a.json").write_text(json.dumps(dataset))
    evaluation = evaluate(Replay(results=results), tmp_path)
    points = [evaluation.at(score / 20) for score in range(21)]
    assert evaluation.at(evaluation.best_min_score).f1 == max(point.f1 for point in points)
    for name, best in evaluation.best_min_scores.items():
        assert evaluation.at(best).per_class[name].f1 == max(p.per_class[name].f1 for p in points)
    objects = sum(not truth["iscrowd"] for truth in dataset["annotations"])
    assert {point.confusion_matrix[:-1].sum() for point in points} == {objects}


def test_supervision_agrees(tmp_path):
    sv = pytest.importorskip("supervision")
    from supervision.metrics import AveragingMethod, Precision, Recall

    dataset, results = random_case(0, tmp_path, rescores=False)
    dataset["annotations"] = [
        truth | {"iscrowd": 0, "segmentation": []} for truth in dataset["annotations"]
    ]
    (tmp_path / "a.json").write_text(json.dumps(dataset))
    truths = sv.DetectionDataset.from_coco(str(tmp_path), str(tmp_path / "a.json")).annotations
    found = [result[result.scores > 0.45].to_supervision() for result in results.values()]
    targets = [truths[str(tmp_path / name)] for name in results]
    precision, recall = (
        metric(averaging_method=AveragingMethod.MICRO).update(found, targets).compute()
        for metric in (Precision, Recall)
    )
    point = evaluate(Replay(results=results), tmp_path).at(0.45)
    assert point.precision == pytest.approx(precision.precision_at_50)
    assert point.recall == pytest.approx(recall.recall_at_50)


def test_an_evaluation_is_plain_data_and_can_be_pickled(worked):
    assert json.loads(json.dumps(asdict(worked)))["best_min_score"] == 0.3
    assert pickle.loads(pickle.dumps(worked)).at(0.5) == worked.at(0.5)


@pytest.mark.parametrize("classes", [1, 3, 130])
def test_plots(tmp_path, classes):
    labels = tuple(f"class number {n} of a very long list" for n in range(classes))
    truths = [(n, n) for n in range(classes)]
    detections = [((n + n % 2) % classes, n, 0.9) for n in range(classes - 1)]
    evaluation = evaluation_of(tmp_path / "data", truths, detections, labels)
    paths = evaluation.save_plots(tmp_path / "new/plots")
    assert [path.name for path in paths] == ["curves.png", "confusion_matrix.png", "mistakes.png"]
    assert all(max(Image.open(path).size) < 3000 for path in paths)
    # The last object is always missed, so the sheet outlines it in blue.
    assert (np.asarray(Image.open(paths[2])) == (0, 208, 255)).all(axis=2).any()

    (tmp_path / "data/a.png").unlink()
    assert evaluation.save_plots(tmp_path / "new/plots", evaluation.best_min_scores) == paths
    with pytest.raises(ObjdetError, match="cannot write plots"):
        evaluation.save_plots(paths[0])
