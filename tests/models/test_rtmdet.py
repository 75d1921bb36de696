"""RTMDet computes boxes and masks only for what it keeps."""

from objdet.nn.heads import Tower
from testkit.seeded_models import PHOTOS, tiny_detector

PHOTO = PHOTOS["landscape.jpg"]


def test_the_box_and_mask_towers_run_only_at_the_selected_cells(monkeypatch):
    models = [tiny_detector(f"rtmdet_{name}_mmdet") for name in ("medium", "ins_tiny")]
    cells, at_cells = {4: 0, 169: 0}, Tower.at_cells

    def counted(tower, features, needed):
        cells[tower.fields] += len(needed)
        return at_cells(tower, features, needed)

    monkeypatch.setattr(Tower, "at_cells", counted)
    monkeypatch.delattr(Tower, "forward")
    for model in models:
        tenth = float(model.predict(PHOTO, iou_threshold=1).scores[9])
        cells.update({4: 0, 169: 0})
        assert len(model.predict(PHOTO, min_score=tenth, max_detections=2)) == 2
        assert 2 <= cells[4] <= 12
    assert 1 <= cells[169] <= 2


def test_no_prototypes_are_made_when_nothing_is_found():
    model, calls = tiny_detector("rtmdet_ins_tiny_mmdet"), []
    model.pipeline.engine.network.protonet.register_forward_pre_hook(lambda *_: calls.append(1))
    assert (len(model.predict(PHOTO, min_score=1.0)), calls) == (0, [])
    assert model.predict(PHOTO).masks
    assert calls == [1]
