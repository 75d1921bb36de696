import json
import shutil
from dataclasses import asdict

import numpy as np
import pytest

from objdet import ObjdetError, evaluate, score_folder
from objdet.cli import run
from testkit.scoring_support import StandIn, read_rows
from tests.datasets import layouts
from tests.datasets.layouts import NAMES, VAL, write, write_json
from tests.evaluation.test_evaluation import Replay, random_case

SUFFIXES = [".jsonl", ".json", ".csv", ".parquet"]


def figures(evaluation):
    return asdict(evaluation), evaluation.at(0.3)


def rows(prefix=""):
    """The objects of `VAL`, some found a little off, and one of them wrongly named."""
    return [
        {
            "image": prefix + name,
            "width": 200,
            "height": 100,
            "detections": [
                {"class_id": id_, "label": NAMES[id_], "score": 0.9 - n / 4, "box": [x + 4, *rest]}
                for n, (id_, (x, *rest)) in enumerate([*objects, (2, (10, 20, 70, 60))])
                if x != rest[1]
            ],
        }
        for name, objects in VAL.items()
    ]


def write_rows(path, content):
    return write(path, "".join(f"{json.dumps(row)}\n\n" for row in content))


@pytest.fixture
def case(tmp_path):
    dataset, results = random_case(0, tmp_path / "data", rescores=True)
    write_json(tmp_path / "data/a.json", dataset)
    return Replay(results=results), tmp_path / "data"


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_output_scores_as_the_model_does(case, tmp_path, suffix):
    if suffix == ".parquet":
        pytest.importorskip("pyarrow")
    model, data = case
    expected = figures(evaluate(model, data))
    score_folder(model, data, tmp_path / f"r{suffix}", progress=False)
    assert figures(evaluate(tmp_path / f"r{suffix}", data)) == expected
    for image in data.glob("*.bmp"):
        image.unlink()
    alone = shutil.copy(tmp_path / f"r{suffix}", tmp_path / f"alone{suffix}")
    assert figures(evaluate(str(alone), data / "a.json")) == expected


def test_a_plain_coco_list_scores_as_the_model_does(case, tmp_path):
    model, data = case
    entries = [e for name, r in model.results.items() for e in r.to_coco(int(name[:-4]))]
    saved = evaluate(write_json(tmp_path / "r.json", entries), data)
    assert figures(saved) == figures(evaluate(model, data))
    assert evaluate(write_json(tmp_path / "r.json", []), data).box.ap == 0
    for change, message in [({"image_id": 77}, "image id 77"), ({"category_id": 0}, "id 0")]:
        with pytest.raises(ObjdetError, match=message):
            evaluate(write_json(tmp_path / "r.json", [entries[0] | change]), data)
    with pytest.raises(ObjdetError, match=r"scored detections: at annotations\.0\.score"):
        evaluate(data / "a.json", data)


def test_a_csv_that_a_spreadsheet_saved_again(tmp_path):
    layouts.label_studio_yolo(tmp_path)
    model = StandIn(("no", "hot dog"), has_masks=False)
    score_folder(model, tmp_path / "images", tmp_path / "r.csv", progress=False)
    text = (tmp_path / "r.csv").read_text().replace(",", ";").replace(";0.", ";0,") + ";;;\n"
    saved = evaluate(write(tmp_path / "again.csv", text), tmp_path)
    assert saved.lowest_score == evaluate(model, tmp_path).lowest_score


def test_one_dataset_gives_one_ap_in_every_layout(tmp_path):
    results = write_rows(tmp_path / "r.jsonl", rows())
    found = []
    for layout in layouts.WITH_SPLITS + layouts.WITHOUT_SPLITS:
        layout(tmp_path / layout.__name__)
        evaluation = evaluate(results, tmp_path / layout.__name__)
        found.append((evaluation.box.ap, evaluation.best_min_score, evaluation.at(0.5).f1))
    assert np.ptp(found, axis=0) == pytest.approx(0)
    assert found[0][0] == pytest.approx((100 + 90 + 70 / 2) / 3)


def test_rows_of_other_splits_are_told_apart(tmp_path):
    layouts.roboflow_yolo(tmp_path)
    blank = [row | {"detections": []} for row in rows("train/images/")]
    both = write_rows(tmp_path / "r.jsonl", [*blank, *rows("valid\\images\\")])
    assert evaluate(both, tmp_path).box.ap == pytest.approx(75)
    with pytest.raises(ObjdetError, match="no row for 3 of the 3"):
        evaluate(write_rows(tmp_path / "r.jsonl", blank), tmp_path)


def test_a_class_that_was_never_found_scores_zero_unless_it_was_not_looked_for(tmp_path):
    layouts.label_studio_voc(tmp_path)
    score_folder(StandIn(tuple(NAMES)), tmp_path, tmp_path / "r.jsonl", classes=[1], progress=False)
    assert list(evaluate(tmp_path / "r.jsonl", tmp_path).box.per_class) == ["hot dog"]
    alone = write_rows(tmp_path / "alone.jsonl", read_rows(tmp_path / "r.jsonl"))
    assert evaluate(alone, tmp_path).box.per_class["no"] == 0


def test_options_filter_saved_results_or_are_refused(tmp_path):
    layouts.label_studio_yolo(tmp_path)
    results = write_rows(tmp_path / "r.jsonl", rows())
    assert evaluate(results, tmp_path, min_score=0.7).lowest_score == pytest.approx(0.9)
    assert evaluate(results, tmp_path, min_score={"no": 0.7}).at(0).true_positives == 2
    assert evaluate(results, tmp_path, max_detections=1).at(0).true_positives == 2
    assert list(evaluate(results, tmp_path, classes="no,2").box.per_class) == ["no", "été"]
    for option in ({"tile": 64}, {"iou_threshold": 0}, {"merge_classes": True}):
        with pytest.raises(ObjdetError, match="needs a model"):
            evaluate(results, tmp_path, **option)
    with pytest.raises(ObjdetError, match=r"objdet\.load"):
        evaluate("detr_resnet50", tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows[1:], "no row for 1 of the 3 annotated images: 0.jpg"),
        (lambda rows: [*rows, rows[1]], "2 rows"),
        (lambda rows: [{"image": "0.jpg", "error": "it is damaged"}, *rows[1:]], "it is damaged"),
        (lambda rows: [row | {"width": 400} for row in rows], "at another size"),
        (lambda rows: [row | {"detections": [{}]} for row in rows], "not a row of results"),
        (lambda rows: [[], *rows], "does not name its image"),
        (lambda rows: json.loads(json.dumps(rows).replace('"label": "', '"label": "x')), "xno"),
    ],
)
def test_results_that_do_not_fit_are_refused(tmp_path, change, message):
    layouts.label_studio_yolo(tmp_path)
    with pytest.raises(ObjdetError, match=message):
        evaluate(write_rows(tmp_path / "r.jsonl", change(rows())), tmp_path)


@pytest.mark.parametrize("polygons", [False, True])
@pytest.mark.parametrize("output", ["labels", "photos", "elsewhere/deep"])
def test_our_own_labels_are_a_dataset(tmp_path, output, polygons):
    photos = layouts.photos(tmp_path / "photos/day", VAL).parent
    results = tmp_path / "out/r.json"
    score_folder(StandIn(), photos, results, yolo=tmp_path / output, polygons=polygons)
    for dataset in ([tmp_path / output], [photos, tmp_path / output], [photos, results]):
        evaluation = evaluate(results, *dataset)
        assert (evaluation.images, evaluation.box.ap) == (3, pytest.approx(100))
        if polygons:
            assert evaluation.mask.ap == pytest.approx(100)


@pytest.mark.parametrize("layout", layouts.WITHOUT_SPLITS)
def test_predictions_and_plots_saved_inside_a_dataset_are_not_taken_for_it(tmp_path, layout):
    layout(tmp_path)
    model = StandIn(tuple(NAMES), has_masks=False)
    before = evaluate(model, tmp_path)
    score_folder(model, tmp_path, tmp_path / "r.json", yolo=tmp_path / "guesses", progress=False)
    before.save_plots(tmp_path / "plots")
    assert evaluate(model, tmp_path) == before


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("PIL.Image.MAX_IMAGE_PIXELS", None)
    layouts.ultralytics(tmp_path / "data")
    write_rows(tmp_path / "r.jsonl", rows())
    command = ["eval", "data", "--results", "r.jsonl"]
    assert run([*command, "--split", "val", "--at", "0.7", "--plots", "plots"]) == 0
    out, err = capsys.readouterr()
    assert ["chosen", "0.7", "0.67", "0.67", "0.67"] in [line.split() for line in out.splitlines()]
    for note in ("split val", "1 annotation of zero size", "1 image without a label", "below 0.40"):
        assert note in err
    assert len(list((tmp_path / "plots").iterdir())) == 3

    assert run([*command, "--json", "--min-score", "0.7"]) == 0
    at = json.loads(capsys.readouterr().out)["at"]
    assert (at["min_score"], at["confusion_matrix"][0]) == (0.7, [0, 0, 0, 1])
    for extra in (["-m", "detr_resnet50"], ["--device", "cpu"], ["--tile", "64"], ["--at", "7"]):
        assert run([*command, *extra]) == 2
