import io
import json
import os
import shutil
import sys
from itertools import count

import pytest

import objdet
from objdet import ObjdetError, score_folder
from objdet.runtime.target import Target
from testkit.scoring_support import (
    StandIn,
    in_child,
    make_photos,
    make_video,
    never_loaded,
    posix_only,
    read_rows,
    snapshot,
)
from testkit.seeded_models import tiny_model

NAMES = ["a.jpg", "day1/a.jpg", "day1/b.png", "day2/a.jpg", "day2/été 2.JPG"]


@pytest.fixture
def photos(tmp_path):
    return make_photos(tmp_path / "photos", *NAMES)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out/results.jsonl"


def keys(path):
    return sorted(row["image"] for row in read_rows(path))


def interrupted(*arguments, after=3, **options):
    with pytest.raises(KeyboardInterrupt):
        score_folder(StandIn(limit=after), *arguments, **options)


def test_rows_are_what_predict_gives(photos, output):
    model = tiny_model()
    make_photos(photos, "tall.png", size=(40, 90))
    summary = score_folder(model, photos, output, batch_size=1, max_detections=5)
    rows = read_rows(output)
    assert keys(output) == [*NAMES, "tall.png"]
    for row in rows:
        expected = model.predict(photos / row["image"], max_detections=5)
        assert row == expected.to_dict() | {"image": row["image"]}
    assert (summary.scored, summary.resumed, summary.failures) == (6, 0, ())
    assert summary.detections == sum(len(row["detections"]) for row in rows) > 0


def test_a_stream_gets_rows_in_order(photos):
    score_folder(StandIn(), photos, stream := io.BytesIO())
    assert [json.loads(line)["image"] for line in stream.getvalue().splitlines()] == NAMES


def test_a_broken_image_gets_one_error_row_until_it_is_mended(photos, output):
    whole = (photos / "a.jpg").read_bytes()
    (photos / "a.jpg").write_bytes(whole[:-200])
    first = score_folder(StandIn(), photos, output)
    assert [failure.image for failure in first.failures] == ["a.jpg"]
    assert "cut short" in first.failures[0].error
    assert str(photos) not in output.read_text(encoding="utf-8")

    before = output.read_bytes()
    assert score_folder(StandIn(), photos, output).failures == first.failures
    assert output.read_bytes() == before

    (photos / "a.jpg").write_bytes(whole)
    mended = score_folder(StandIn(), photos, output)
    assert (mended.scored, mended.resumed, mended.failures) == (1, 4, ())
    assert keys(output) == NAMES


def test_an_interrupted_run_carries_on_and_takes_in_new_images(photos, output):
    interrupted(photos, output)
    assert len(read_rows(output)) == 2
    make_photos(photos, "0 new.jpg")
    summary = score_folder(model := StandIn(), photos, output, batch_size=3)
    assert (summary.scored, summary.resumed, len(model.seen)) == (4, 2, 4)
    assert summary.counts == {"dog": 6}
    assert keys(output) == ["0 new.jpg", *NAMES]


@pytest.mark.parametrize("name", ["a.jpg", "a.bmp"])
def test_a_replaced_image_is_scored_again(tmp_path, output, name):
    photos = make_photos(tmp_path / "photos", name, "b.jpg")
    os.utime(photos / name, (1e9, 1e9))
    score_folder(StandIn(), photos, output)
    make_photos(photos, "c.jpg", name)
    assert score_folder(StandIn(), photos, output).scored == 2
    assert score_folder(StandIn(), photos, output).scored == 0
    (row,) = (row for row in read_rows(output) if row["image"] == name)
    assert row["detections"] == StandIn().predict(photos / name).to_dict()["detections"]


def test_copied_spoilt_and_deleted_images_keep_their_rows(photos, output):
    score_folder(StandIn(), photos, output)
    before = output.read_bytes()
    os.utime(photos / "a.jpg", (1e9, 1e9))
    (photos / "day1/a.jpg").write_bytes(b"")
    (photos / "day1/b.png").unlink()
    assert score_folder(StandIn(), photos, output).scored == 0
    assert output.read_bytes() == before


def test_a_file_cut_at_any_byte_resumes(tmp_path, output):
    photos = make_photos(tmp_path / "two", "é.jpg", "b.jpg")
    score_folder(StandIn(has_masks=False), photos, output, batch_size=1)
    whole = output.read_bytes()
    for length in range(len(whole)):
        output.write_bytes(whole[:length])
        score_folder(StandIn(has_masks=False), photos, output, batch_size=1)
        assert output.read_bytes() == whole


@posix_only
@pytest.mark.parametrize("name", ["results.jsonl", "results.csv"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_kill_before_any_file_operation_loses_nothing(tmp_path, name, overwrite):
    photos = make_photos(tmp_path / "photos", "a.jpg")
    out = tmp_path / "out"

    def run(model, **options):
        score_folder(model, photos, out / name, draw=out / "d", yolo=out / "y", **options)

    def results():
        return {key: data for key, data in snapshot(out).items() if "/." not in f"/{key}"}

    run(StandIn())
    start = shutil.copytree(out, tmp_path / "start")
    make_photos(photos, "b.jpg", "a.jpg")  # One is new, and one has changed.
    later = StandIn(fingerprint="another", has_masks=False) if overwrite else StandIn()
    run(later, overwrite=overwrite)
    expected = results()

    def run_until(step):
        steps = count()

        def die(event, arguments):
            changes = event in ("open", "os.rename", "os.remove", "os.truncate")
            if changes and str(out) in str(arguments[0]) and next(steps) == step:
                os._exit(9)

        sys.addaudithook(die)
        run(later, overwrite=overwrite)

    for step in count():
        shutil.rmtree(out)
        shutil.copytree(start, out)
        if (status := in_child(lambda step=step: run_until(step))) == 0:
            break
        assert status == 9
        try:
            run(later)
        except ObjdetError as error:  # Killed before the old model's rows were gone.
            assert overwrite and "another model" in str(error)
            run(later, overwrite=True)
        found = results()
        assert found.keys() == expected.keys()
        assert all(found[key] == expected[key] for key in expected if "run.json" not in key), step
    assert step > 15


@posix_only
@pytest.mark.parametrize("name", ["results.jsonl", "results.json"])
def test_a_full_disk_is_an_error_that_resumes(photos, tmp_path, name):
    import resource

    score_folder(StandIn(), photos, tmp_path / "clean" / name, batch_size=1)
    expected = (tmp_path / "clean" / name).read_bytes()

    def run_out_of_room(room):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.raises(ObjdetError, match="the same command carries on"):
            score_folder(StandIn(), photos, tmp_path / str(room) / name, batch_size=1)

    for room in (0, 100, 700, len(expected) - 5):
        assert in_child(lambda room=room: run_out_of_room(room)) == 0
        score_folder(StandIn(), photos, tmp_path / str(room) / name, batch_size=1)
        assert (tmp_path / str(room) / name).read_bytes() == expected


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (StandIn(fingerprint="another"), {}, r"another model \(stand_in\)"),
        (StandIn(precision="bf16"), {}, "precision=fp32, not bf16"),
        (StandIn(), {"min_score": 0.6}, "min_score=0.3, not 0.6"),
        (StandIn(), {"min_score": {"dog": 0.6}}, r"class_min_scores=None, not .*dog.*0\.6"),
        (StandIn(), {"merge_classes": True}, "merge_classes"),
        (StandIn(), {"iou_threshold": 0.1}, "iou_threshold"),
        (StandIn(), {"max_detections": 3}, "max_detections"),
        (StandIn(), {"classes": ["dog"]}, "classes"),
        (StandIn(), {"tile": 640}, "tile"),
    ],
)
def test_other_settings_are_refused_until_overwrite(photos, output, model, options, message):
    interrupted(photos, output)
    with output.open("ab") as file:
        file.write(b'{"image": "torn')
    before = snapshot(output.parent)
    with pytest.raises(ObjdetError, match=message):
        score_folder(model, photos, output, **options)
    assert snapshot(output.parent) == before
    assert score_folder(model, photos, output, overwrite=True, **options).scored == 5
    assert keys(output) == NAMES


def test_the_same_settings_in_other_words_resume(photos, output):
    score_folder(StandIn(), photos, output, classes=["dog", "cat"])
    assert score_folder(StandIn(), photos, output, classes=["0,1"], min_score=0.3).resumed == 5
    assert score_folder(StandIn(), photos, output, classes=[0, 1], min_score={0: 0.3}).resumed == 5


def test_a_run_with_thresholds_for_classes_resumes_only_with_those(photos, output):
    score_folder(StandIn(), photos, output, min_score={"dog": 0.6}, merge_classes=True)
    assert score_folder(StandIn(), photos, output, min_score={1: 0.6}, merge_classes=True).resumed
    for min_score in ({"dog": 0.7}, {"cat": 0.6}, 0.6, None):
        with pytest.raises(ObjdetError, match="min_score"):
            score_folder(StandIn(), photos, output, min_score=min_score, merge_classes=True)


def test_an_int8_run_resumes_only_with_the_same_calibration_images(photos, output, tmp_path):
    def model(folder):
        return StandIn(precision="int8", requested=Target(precision="int8", calibration=folder))

    score_folder(model(photos / "day1"), photos, output)
    copy = shutil.copytree(photos / "day1", tmp_path / "copy")
    assert score_folder(model(copy), photos, output).resumed == 5
    for other in (photos / "day2", make_photos(copy, "new.jpg")):
        with pytest.raises(ObjdetError, match="other calibration images"):
            score_folder(model(other), photos, output)

    # As the first release wrote it.
    record = json.loads((path := output.with_name("results.jsonl.run.json")).read_text())
    for name in ("calibration", "auto_precision", "class_min_scores", "merge_classes"):
        del record["settings"][name]
    path.write_text(json.dumps(record))
    assert score_folder(model(photos / "day1"), photos, output).resumed == 5


@posix_only
def test_a_piped_image_is_drawn_and_never_taken_for_an_earlier_one(photos, output):
    def run(content):
        reader, writer = os.pipe()
        os.write(writer, content)
        os.close(writer)
        try:
            return score_folder(StandIn(), f"/dev/fd/{reader}", output, draw=output.parent / "d")
        finally:
            os.close(reader)

    assert [failure.error for failure in run(b"").failures] == ["the file is empty"]
    for name in ("a.jpg", "day2/a.jpg"):
        summary = run((photos / name).read_bytes())
        assert (summary.scored, summary.failures) == (1, ())
        (drawing,) = output.parent.glob("d/*.jpg")
        from_file = output.parent / "from_file" / name
        score_folder(StandIn(), photos / name, None, draw=from_file.parent)
        assert drawing.read_bytes() == from_file.read_bytes()


@pytest.mark.parametrize(
    ("options", "message"), [({"stride": 5}, "no video"), ({"draw": ""}, "is empty")]
)
def test_an_option_that_could_do_nothing_is_refused(photos, output, options, message):
    with pytest.raises(ObjdetError, match=message):
        score_folder(never_loaded, photos, output, **options)


def test_another_folder_with_the_same_names_is_refused(photos, output):
    score_folder(StandIn(), photos / "day1", output)
    with pytest.raises(ObjdetError, match=r"holds images from .*day1, not from .*day2"):
        score_folder(never_loaded, photos / "day2", output)


def test_photos_and_output_can_move_together(tmp_path):
    photos = make_photos(tmp_path / "old/photos", *NAMES)
    interrupted(photos, tmp_path / "old/r.jsonl", draw=tmp_path / "old/drawn")
    new = (tmp_path / "old").rename(tmp_path / "new")
    assert score_folder(StandIn(), new / "photos", new / "r.jsonl", draw=new / "drawn").resumed == 2


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv"])
def test_a_file_that_objdet_did_not_write_is_refused(photos, tmp_path, suffix):
    (foreign := tmp_path / f"mine{suffix}").write_text('{"image": "a.jpg"}\n')
    before = snapshot(tmp_path)
    with pytest.raises(ObjdetError, match="not a run that objdet wrote"):
        score_folder(never_loaded, photos, foreign)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("content", [b"my notes", b"[1]\n", b'{"a": 1}\n{"b', b"\xff\xfe\n"])
def test_an_old_record_does_not_vouch_for_a_new_file(photos, output, content):
    score_folder(StandIn(), photos, output)
    output.write_bytes(content)
    with pytest.raises(ObjdetError, match="line 1"):
        score_folder(StandIn(), photos, output)
    assert output.read_bytes() == content


@pytest.mark.parametrize(
    ("record", "message"), [("{", "damaged record"), ('{"objdet_format": 2}', "newer objdet")]
)
def test_an_unreadable_record_is_refused(photos, output, record, message):
    score_folder(StandIn(), photos, output)
    output.with_name("results.jsonl.run.json").write_text(record)
    with pytest.raises(ObjdetError, match=message):
        score_folder(never_loaded, photos, output)


def test_a_record_without_its_file_starts_again(photos, output):
    score_folder(StandIn(), photos, output)
    output.unlink()
    assert score_folder(StandIn(fingerprint="another"), photos, output).scored == 5


def test_overwrite_waits_for_the_model_and_its_options(photos, output):
    score_folder(StandIn(), photos, output)
    before = snapshot(output.parent)
    with pytest.raises(ObjdetError, match="unknown class"):
        score_folder(tiny_model(), photos, output, overwrite=True, classes=["unicorn"])
    assert snapshot(output.parent) == before


def test_overwrite_spares_the_sources(photos, tmp_path):
    (tmp_path / "link.jsonl").symlink_to(photos / "a.jpg")
    shutil.copy(photos / "a.jpg", odd := tmp_path / "photo.json")
    before = snapshot(tmp_path)
    for source, target in [
        (photos, photos / "a.jpg"),
        (photos, tmp_path / "link.jsonl"),
        (odd, odd),
    ]:
        with pytest.raises(ObjdetError):
            score_folder(never_loaded, source, target, overwrite=True)
    assert snapshot(tmp_path) == before


def test_two_runs_cannot_share_an_output(photos, output, tmp_path):
    (alias := tmp_path / "alias.jsonl").symlink_to(output)

    def load_while_another_starts():
        with pytest.raises(ObjdetError, match="another run is writing"):
            score_folder(never_loaded, photos, alias, overwrite=True)
        return StandIn()

    assert score_folder(load_while_another_starts, photos, output).scored == 5


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet"])
def test_names_that_are_not_utf8_resume(tmp_path, suffix):
    if suffix == ".parquet":
        pytest.importorskip("pyarrow")
    names = [os.fsdecode(b"caf\xe9.jpg"), os.fsdecode(b"caf\xe8.jpg"), "line\nbreak.jpg"]
    photos = make_photos(tmp_path / "photos", *names)
    output = tmp_path / f"r{suffix}"
    assert score_folder(StandIn(), photos, output, draw=tmp_path / "drawn").scored == 3
    assert score_folder(StandIn(), photos, output, draw=tmp_path / "drawn").resumed == 3
    if suffix == ".jsonl":
        assert keys(output) == sorted(names)


class TestVideo:
    @pytest.fixture
    def clip(self, tmp_path):
        pytest.importorskip("av")
        return make_video(tmp_path / "clip.mp4", frames=12)

    def test_an_interrupted_video_gets_every_frame_and_a_whole_drawing(self, clip, output):
        drawn = output.parent / "drawn"
        interrupted(clip, output, after=2, stride=2, draw=drawn)
        summary = score_folder(StandIn(), clip, output, stride=2, draw=drawn)
        assert (summary.scored, summary.resumed) == (4, 2)
        rows = read_rows(output)
        assert [row["frame"] for row in rows] == [0, 2, 4, 6, 8, 10]
        assert [row["time"] for row in rows] == pytest.approx([0, 0.2, 0.4, 0.6, 0.8, 1])
        assert len(list(objdet.read_frames(drawn / "clip.mp4"))) == 6

        before = snapshot(output.parent)
        assert score_folder(StandIn(), clip, output, stride=2, draw=drawn).scored == 0
        assert snapshot(output.parent) == before

    def test_ray_is_refused_for_videos_alone(self, clip, output):
        with pytest.raises(ObjdetError, match="Ray shares out single images"):
            score_folder(never_loaded, clip, output, ray=True)

    def test_a_cut_video_keeps_its_frames_and_goes_on_once_it_is_whole(self, clip, output):
        whole = clip.read_bytes()
        clip.write_bytes(whole[: len(whole) * 2 // 3])
        for _ in range(2):
            assert len(score_folder(tiny_model(), clip, output).failures) == 1
            *frames, last = read_rows(output)
            assert frames and "error" in last and not any("error" in row for row in frames)
        clip.write_bytes(whole)
        assert not score_folder(tiny_model(), clip, output, draw=output.parent / "drawn").failures
        assert [row["frame"] for row in read_rows(output)] == list(range(12))
