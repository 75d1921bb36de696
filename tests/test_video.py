import gc
import sys
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from objdet import ObjdetError, read_frames
from objdet.video import VideoWriter
from tests.seeded_models import tiny_model
from tests.test_images import NOISE, UPRIGHT, assert_looks_like

av = pytest.importorskip("av")


def save_clip(path, pictures, *, rate=10, codec="libx264", matrix=None, stamps=None, **options):
    with av.open(f"file:{path}", "w", options=options) as container:
        stream = container.add_stream(codec, rate)
        stream.height, stream.width = pictures[0].shape[:2]
        if matrix:
            a, b, c, d = (value << 16 for value in matrix)
            stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
        for stamp, picture in zip(stamps or range(len(pictures)), pictures, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
            frame.pts = stamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def greys(count):
    return [np.full((32, 48, 3), 20 * index, np.uint8) for index in range(count)]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("12:30 é.mov", "libx264"),
        ("a.mkv", "libx264"),
        ("a.webm", "libvpx-vp9"),
        ("a.avi", "mpeg4"),
        ("a.avi", "libx264"),
        ("a.mts", "libx264"),
        ("a.flv", "libx264"),
        ("a.wmv", "wmv2"),
    ],
)
@pytest.mark.parametrize("stride", [1, 3])
def test_frames_have_their_index_time_and_pixels(tmp_path, name, codec, stride):
    path = save_clip(tmp_path / name, greys(10), codec=codec)
    frames = list(read_frames(path, stride=stride))
    assert [frame.index for frame in frames] == list(range(0, 10, stride))
    for frame in frames:
        assert frame.time == pytest.approx(frame.index / 10)
        assert_looks_like(frame.pixels, greys(10)[frame.index])


@pytest.mark.parametrize(
    ("matrix", "stored"),
    [
        ((0, 1, -1, 0), np.rot90(UPRIGHT)),  # A phone held upright.
        ((-1, 0, 0, -1), np.rot90(UPRIGHT, 2)),
        ((0, -1, 1, 0), np.rot90(UPRIGHT, -1)),
        ((-1, 0, 0, 1), UPRIGHT[:, ::-1]),
        ((0, 1, 1, 0), UPRIGHT.transpose(1, 0, 2)),
    ],
)
def test_rotation_and_mirroring_are_honoured(tmp_path, matrix, stored):
    first, second = read_frames(save_clip(tmp_path / "a.mp4", [stored] * 2, matrix=matrix))
    assert_looks_like(first.pixels, UPRIGHT)
    assert_looks_like(second.pixels, UPRIGHT)


@pytest.mark.parametrize("rate", [Fraction(30000, 1001), Fraction(1), Fraction(240)])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_written_video_keeps_the_rate_times_and_colours(tmp_path, rate, stride):
    source = save_clip(tmp_path / "a.mp4", [UPRIGHT] * 12, rate=rate)
    with VideoWriter(tmp_path / "b.mp4", like=source, stride=stride) as writer:
        for frame in read_frames(source, stride=stride):
            writer.write(Image.fromarray(UPRIGHT), frame.time)
    frames = list(read_frames(tmp_path / "b.mp4"))
    times = [index / rate for index in range(0, 12, stride)]
    assert [frame.time for frame in frames] == pytest.approx(times, abs=1e-4)
    assert np.abs(frames[-1].pixels[8, 36].astype(int) - UPRIGHT[8, 36]).max() < 6
    with av.open(tmp_path / "b.mp4") as container:
        assert container.streams.video[0].average_rate == rate / stride


def test_uneven_frame_times_and_odd_sides_survive(tmp_path):
    source = save_clip(tmp_path / "a.mkv", greys(5), stamps=[0, 1, 2, 7, 9])
    with VideoWriter(tmp_path / "b.mp4", like=source) as writer:
        for frame in read_frames(source):
            writer.write(Image.fromarray(frame.pixels[:31, :47]), frame.time)
    frames = list(read_frames(tmp_path / "b.mp4"))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.1, 0.2, 0.7, 0.9])
    assert frames[0].pixels.shape == (32, 48, 3)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_cut_video_gives_its_frames_and_then_an_error(tmp_path, name):
    noise = np.random.default_rng(0).integers(0, 256, (40, *NOISE.shape), np.uint8)
    options = {"movflags": "faststart"} if name == "a.mp4" else {}
    path = save_clip(tmp_path / name, noise, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames = []
    with pytest.raises(ObjdetError, match="cut short"):
        frames.extend(read_frames(path))
    assert 10 < len(frames) < 25


def test_sound_that_outlasts_the_picture_is_not_a_cut(tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as container:
        video, sound = container.add_stream("libx264", 10), container.add_stream("aac", 8000)
        video.width, video.height = 48, 32
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 24_000), np.float32), "fltp", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        container.mux(video.encode(av.VideoFrame.from_ndarray(UPRIGHT, "rgb24")) + video.encode())
        container.mux(sound.encode(silence) + sound.encode())
    assert len(list(read_frames(tmp_path / "a.mp4"))) == 1


def test_decoded_frames_do_not_pile_up(tmp_path):
    frames = read_frames(save_clip(tmp_path / "a.mp4", [UPRIGHT] * 60, matrix=(0, 1, -1, 0)))
    gc.collect()
    gc.disable()
    try:
        assert sum(1 for _ in frames) == 60
        alive = [thing for thing in gc.get_objects() if type(thing) is av.VideoFrame]
    finally:
        gc.enable()
    assert len(alive) < 5


def test_bad_input_names_its_cause(tmp_path, monkeypatch):
    source = save_clip(tmp_path / "a.mp4", greys(2))
    (tmp_path / "text.mp4").write_text("not a video")
    with pytest.raises(ObjdetError, match="not a video"):
        list(read_frames(tmp_path / "text.mp4"))
    with pytest.raises(ObjdetError, match="no such file"):
        read_frames(tmp_path / "missing.mp4")
    with pytest.raises(ObjdetError, match="stride"):
        read_frames(source, stride=0)
    with pytest.raises(ObjdetError, match="being read"):
        VideoWriter(source, like=source)
    for name in ("missing/b.mp4", "b.unknown"):
        writer = VideoWriter(tmp_path / name, like=source)
        with pytest.raises(ObjdetError, match="cannot write"), writer:
            writer.write(Image.fromarray(UPRIGHT), 0)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ObjdetError, match="'video' extra"):
        list(read_frames(source))


def test_frames_feed_predict_many(tmp_path):
    model, path = tiny_model(), save_clip(tmp_path / "a.mp4", [NOISE] * 3)
    results = list(model.predict_many(read_frames(path)))
    assert [result.draw().size for result in results] == [(96, 64)] * 3
    assert all(results)
