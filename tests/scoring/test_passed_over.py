"""A run's summary counts what got no row, and there is a way to include it."""

import pytest
from PIL import Image

from objdet import ObjdetError, read_image, score_folder
from testkit.scoring_support import StandIn, make_photos, make_video, never_loaded, read_rows


@pytest.fixture
def photos(tmp_path):
    folder = make_photos(tmp_path / "photos", "a.jpg")
    first, *rest = (Image.new("RGB", (200, 150), (grey,) * 3) for grey in (50, 100, 150))
    first.save(folder / "scan.tif", save_all=True, append_images=rest)
    return folder


def test_pages_are_counted_then_included(photos, tmp_path):
    output, drawn = tmp_path / "r.jsonl", tmp_path / "drawn"
    assert [score_folder(StandIn(), photos, output).skipped_pages for _ in range(2)] == [2, 2]
    with pytest.raises(KeyboardInterrupt):
        score_folder(StandIn(limit=1), photos, output, pages=True)
    summary = score_folder(StandIn(), photos, output, pages=True, draw=drawn)
    assert (summary.resumed, summary.scored, summary.skipped_pages) == (2, 2, 0)
    rows = read_rows(output)[1:]
    assert [row["frame"] for row in rows] == [0, 1, 2]
    assert [round(255 * row["detections"][0]["score"]) for row in rows] == [50, 100, 150]
    assert [read_image(drawn / f"scan.tif.{page}.png")[-1, -1, 0] for page in (0, 2)] == [50, 150]
    again = score_folder(StandIn(), photos, output)
    assert (again.resumed, again.scored, again.skipped_pages) == (4, 0, 0)


def test_pages_cannot_share_a_label_file(photos, tmp_path):
    with pytest.raises(ObjdetError, match="several pages"):
        score_folder(never_loaded, photos, None, pages=True, yolo=tmp_path / "labels")


def test_videos_and_raw_files_are_counted(photos):
    pytest.importorskip("av")
    make_video(photos / "clip.mp4", frames=3)
    (photos / "b.NEF").write_bytes(b"raw")
    (photos / "app.ts").write_text("export const answer = 42;\n")
    summary = score_folder(StandIn(), photos, None)
    assert (summary.skipped_videos, summary.unsupported_files) == (("clip.mp4",), ("b.NEF",))
    for source in (photos / "**/*", [photos, photos / "clip.mp4"]):
        summary = score_folder(StandIn(), source, None, draw=photos / "drawn")
        assert (summary.scored, summary.skipped_videos, summary.failures) == (5, (), ())


def test_a_folder_of_videos_says_how_to_score_them(tmp_path):
    (tmp_path / "clip.mp4").write_bytes(b"")
    with pytest.raises(ObjdetError, match=r"to score its videos, give .*\*\*/\*"):
        score_folder(never_loaded, tmp_path, None)


def test_lost_frames_are_counted_in_every_run(tmp_path):
    av = pytest.importorskip("av")
    clip = make_video(tmp_path / "clip.mp4", frames=12)
    with av.open(clip) as container:
        start, size = [(packet.pos, packet.size) for packet in container.demux()][5]
    with clip.open("rb+") as file:
        file.seek(start)
        file.write(bytes(size))
    for _ in range(2):
        summary = score_folder(StandIn(), clip, tmp_path / "r.jsonl", draw=tmp_path / "drawn")
        assert (summary.scored + summary.resumed, summary.lost_frames) == (11, 1)
