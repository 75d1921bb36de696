"""Labels that other tools start from, read back by those tools."""

import json

import numpy as np
import pytest
import yaml
from pycocotools.coco import COCO

from objdet import Mask, ObjdetError, Result, evaluate, score_folder
from testkit.scoring_support import StandIn, make_photos, read_rows, ring_and_island, snapshot

WIDTH, HEIGHT = 320, 240
SHAPE = ring_and_island(WIDTH, HEIGHT)
NAMES = ("no", "café: #1")  # YAML would read these as a boolean and a mapping.


class Segmenter(StandIn):
    def predict(self, image):
        self.seen.append(image)
        size = {"width": WIDTH, "height": HEIGHT}
        masks = [Mask.from_numpy(SHAPE)]
        return Result([(0, 0, WIDTH, HEIGHT)], [0.9], [1], labels=self.labels, masks=masks, **size)


@pytest.fixture
def photos(tmp_path):
    return make_photos(tmp_path / "images", "a.jpg", size=(WIDTH, HEIGHT))


def overlap(pixels):
    return (pixels & SHAPE).sum() / (pixels | SHAPE).sum()


def test_supervision_reads_both_kinds_of_polygons(photos, tmp_path):
    datasets = pytest.importorskip("supervision").DetectionDataset
    output, labels = tmp_path / "r.json", tmp_path / "labels"
    score_folder(Segmenter(NAMES), photos, output, yolo=labels, polygons=True)
    for dataset in (
        datasets.from_coco(str(photos), str(output)),
        datasets.from_yolo(str(photos), str(labels), str(labels / "data.yaml")),
    ):
        ((_, _, detections),) = dataset
        assert (tuple(dataset.classes), detections.class_id.tolist()) == (NAMES, [1])
        assert overlap(detections.mask[0]) > 0.93


@pytest.mark.parametrize("folder", ["labels", "out/yolo", "images"])
def test_objdet_reads_its_own_labels_as_a_dataset(photos, tmp_path, folder):
    make_photos(photos, "day/b.jpg", size=(WIDTH, HEIGHT))
    output, labels = tmp_path / "r.json", tmp_path / folder
    score_folder(Segmenter(NAMES), photos, output, yolo=labels, polygons=True)
    for dataset in ([labels / "data.yaml"], [labels], [photos, output]):
        report = evaluate(Segmenter(NAMES), *dataset)
        assert report.images == 2
        assert report.mask.per_class == {NAMES[1]: pytest.approx(100)}


@pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")
def test_polygons_are_added_to_a_finished_run_whose_rows_stay_exact(photos, tmp_path):
    output, labels = tmp_path / "r.json", tmp_path / "labels"
    score_folder(Segmenter(), photos, output, yolo=labels)
    assert len((labels / "a.txt").read_text().split()) == 5
    assert score_folder(Segmenter(), photos, output, yolo=labels, polygons=True).scored == 0

    dataset = COCO(output)
    (annotation,) = dataset.anns.values()
    assert (len(annotation["segmentation"]), annotation["area"]) == (2, SHAPE.sum())
    assert overlap(dataset.annToMask(annotation).astype(bool)) > 0.97
    (line,) = (labels / "a.txt").read_text().splitlines()
    fractions = np.array(line.split()[1:], float)
    assert 20 < len(fractions) / 2 < 80
    assert (fractions.min(), fractions.max()) == (0, 1)
    (row,) = read_rows(tmp_path / "r.json.rows.jsonl")
    assert np.array_equal(Result.from_dict(row)[0].mask.to_numpy(), SHAPE)


def test_polygons_from_a_model_without_masks_are_refused_before_any_write(photos, tmp_path):
    score_folder(StandIn(), photos, output := tmp_path / "r.json")
    before = snapshot(tmp_path)
    with pytest.raises(ObjdetError, match="need a model with masks"):
        score_folder(StandIn(has_masks=False), photos, output, polygons=True, overwrite=True)
    assert snapshot(tmp_path) == before


def test_data_yaml_leads_to_the_images_of_every_run(photos, tmp_path):
    def written(source):
        score_folder(StandIn(NAMES), source, None, yolo=tmp_path / "labels")
        return yaml.safe_load((tmp_path / "labels/data.yaml").read_bytes())

    assert written(photos) == {"train": "../images", "val": "../images", "nc": 2, "names": [*NAMES]}
    more = make_photos(tmp_path / "more", "b.jpg")
    assert written(more)["train"] == written(photos)["val"] == ["../images", "../more"]


def test_an_edited_data_yaml_is_kept(photos, tmp_path):
    score_folder(StandIn(), photos, None, yolo=tmp_path / "labels")
    (tmp_path / "labels/data.yaml").write_text(mine := json.dumps({"val": "held_out"}))
    summary = score_folder(StandIn(), photos, None, yolo=tmp_path / "labels")
    assert summary.kept_labels == ("data.yaml",)
    assert (tmp_path / "labels/data.yaml").read_text() == mine
