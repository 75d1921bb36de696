import gc
import os
import sys
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from objdet import ImageError, ObjdetError, read_frames
from objdet.video import VIDEO_SUFFIXES, VideoWriter, looks_like_video
from testkit.seeded_models import tiny_model
from tests.images.test_images import NOISE, UPRIGHT, assert_looks_like

av = pytest.importorskip("av")


def save_clip(
    path, pictures, *, rate=10, codec="libx264", matrix=None, stamps=None, aspect=None, **options
):
    with av.open(f"file:{path}", "w", options=options) as container:
        stream = container.add_stream(codec, rate)
        stream.codec_context.height, stream.codec_context.width = pictures[0].shape[:2]
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        if matrix:
            if not hasattr(stream, "set_display_matrix"):
                pytest.skip("this PyAV cannot write a rotation")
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
        ("a.asf", "wmv2"),
        ("a.ts", "libx264"),
        ("a.h264", "libx264"),
        ("a.ivf", "libvpx"),
        ("a.y4m", "rawvideo"),
    ],
)
@pytest.mark.parametrize("stride", [1, 3])
def test_frames_have_their_index_time_and_pixels(tmp_path, name, codec, stride):
    path = save_clip(tmp_path / name, greys(10), codec=codec)
    assert path.suffix in VIDEO_SUFFIXES
    assert looks_like_video(path)
    frames = list(read_frames(path, stride=stride, on_lost=pytest.fail))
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


@pytest.mark.parametrize("fps", [25, 29.97, Fraction(30000, 1001), np.float32(0.5)])
def test_arrays_are_written_at_a_given_rate(tmp_path, fps):
    with VideoWriter(tmp_path / "a.mp4", fps=fps) as writer:
        for picture in (UPRIGHT, UPRIGHT / 255, UPRIGHT[..., ::-1], UPRIGHT[..., 0]):
            writer.write(picture)
    frames = list(read_frames(tmp_path / "a.mp4"))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(4) / float(fps), abs=1e-4)
    assert np.abs(frames[1].pixels[8, 36].astype(int) - UPRIGHT[8, 36]).max() < 6


@pytest.mark.parametrize(
    "rate", [{}, {"fps": 0}, {"fps": float("nan")}, {"fps": "25"}, {"fps": 25, "like": "a.mp4"}]
)
def test_a_writer_needs_one_sound_rate(tmp_path, rate):
    with pytest.raises(ObjdetError, match="fps"):
        VideoWriter(tmp_path / "b.mp4", **rate)


def test_predict_many_takes_a_videos_path(tmp_path):
    results = list(tiny_model().predict_many(save_clip(tmp_path / "a.MP4", [UPRIGHT] * 3)))
    assert [(result.frame, result.time) for result in results] == [(0, 0), (1, 0.1), (2, 0.2)]
    assert len(results[2].crops()) == len(results[2]) > 0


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
        video.codec_context.width, video.codec_context.height = 48, 32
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


def pan(count):
    scene = np.asarray(Image.fromarray(NOISE[:12, :60]).resize((480, 96), Image.Resampling.BICUBIC))
    return [scene[:, left : left + 128] for left in range(count)]


def zero_packets(path, first, count=1):
    """Zero from the start of one packet to the end of a later one, with the headers between."""
    data = bytearray(path.read_bytes())
    with av.open(path) as container:
        packets = [packet for packet in container.demux() if packet.size][first : first + count]
        starts = [data.index(bytes(packet)[:100], packet.pos) for packet in packets]
        end = starts[-1] + packets[-1].size
    data[starts[0] : end] = bytes(end - starts[0])
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["a.avi", "a.asf", "a.h264", "a.mp4", "a.ts"])
def test_b_frames_keep_their_times(tmp_path, name):
    frames = list(read_frames(save_clip(tmp_path / name, pan(60), rate=30), on_lost=pytest.fail))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(60) / 30, abs=1e-3)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.flv", "a.ts"])
@pytest.mark.parametrize("count", [1, 12])
def test_reading_goes_on_past_damage_and_counts_the_lost_frames(tmp_path, name, count):
    path = save_clip(tmp_path / name, pan(120), rate=25, codec="flv" if "flv" in name else "mpeg4")
    *_, last = read_frames(path)
    zero_packets(path, 27, count)
    losses = []
    frames = list(read_frames(path, on_lost=losses.append))
    lost = [index for loss in losses for index in loss]
    # Matroska is taken up again only at its next cluster of frames.
    assert count <= len(lost) < (40 if name == "a.mkv" and count > 1 else count + 3)
    assert sorted(lost + [frame.index for frame in frames]) == list(range(120))
    assert [frame.time * 25 for frame in frames] == pytest.approx([frame.index for frame in frames])
    assert np.array_equal(frames[-1].pixels, last.pixels)


def test_without_a_callback_one_warning_counts_the_lost_frames(tmp_path):
    path = save_clip(tmp_path / "a.mp4", pan(100), rate=25)
    zero_packets(path, 28)
    with pytest.warns(UserWarning, match="1 of its frames could not be read") as caught:
        frames = list(read_frames(path))
    assert (len(caught), len(frames), frames[-1].index, frames[-1].time) == (1, 99, 99, 3.96)


def test_a_video_with_no_good_frame_is_an_error(tmp_path):
    path = save_clip(tmp_path / "a.mp4", pan(5))
    zero_packets(path, 0, 5)
    with pytest.raises(ImageError, match="damaged"):
        list(read_frames(path))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.flv"])
def test_a_pause_is_not_a_loss(tmp_path, name):
    stamps = [0, 1, 2, 7, 8, 20, 21, 22]
    path = save_clip(tmp_path / name, greys(8), stamps=stamps)
    frames = list(read_frames(path, on_lost=pytest.fail))
    assert [frame.time * 10 for frame in frames] == pytest.approx(stamps)


def test_time_runs_on_through_joined_recordings(tmp_path):
    path = save_clip(tmp_path / "a.ts", pan(30))
    path.write_bytes(path.read_bytes() * 2)
    frames = list(read_frames(path, on_lost=pytest.fail))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(60) / 10)


@pytest.mark.parametrize("name", ["b.mp4", "b.mkv"])
@pytest.mark.parametrize(
    ("width", "matrix", "resized", "shown"),
    [
        (48, None, None, 3),
        (48, None, (24, 16), 3),
        (48, None, (96, 32), 3),
        (48, (0, 1, -1, 0), None, 1 / 3),
        (48, (0, 1, -1, 0), (16, 24), 1 / 3),
        (32, (0, 1, -1, 0), None, 1 / 2),
    ],
)
def test_anamorphic_video_is_written_to_play_in_shape(
    tmp_path, name, width, matrix, resized, shown
):
    source = save_clip(tmp_path / "a.mp4", [UPRIGHT[:, :width]], matrix=matrix, aspect=Fraction(2))
    with VideoWriter(tmp_path / name, like=source) as writer:
        picture = Image.fromarray(next(read_frames(source)).pixels)
        writer.write(picture.resize(resized or picture.size), 0)
    with av.open(tmp_path / name) as container:
        stream = container.streams.video[0]
        assert (
            stream.codec_context.width * stream.sample_aspect_ratio / stream.codec_context.height
            == pytest.approx(shown)
        )


def save_deep_clip(path, picture, layout, transfer=2):
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", 10, height=len(picture), width=picture.shape[1])
        stream.codec_context.pix_fmt = "gray16le" if layout == "gray16le" else "gbrp10le"
        frame = av.VideoFrame.from_ndarray(picture.round().astype(np.uint16), layout)
        stream.codec_context.color_trc = frame.color_trc = transfer
        container.mux(stream.encode(frame) + stream.encode())
    return path


def test_thermal_video_is_scaled_by_the_range_in_use(tmp_path):
    path = save_deep_clip(tmp_path / "a.mkv", 29_300 + NOISE[..., 0] * 4.0, "gray16le")
    assert_looks_like(next(read_frames(path)).pixels, NOISE[..., :1].repeat(3, axis=2))


# ITU-R BT.2408 gives the signal for a grey card (26 cd/m²) and for paper white (203 cd/m²).
@pytest.mark.parametrize(("transfer", "card", "paper"), [(16, 0.38, 0.58), (18, 0.38, 0.75)])
def test_hdr_video_is_tone_mapped(tmp_path, transfer, card, paper):
    signal = np.array([0, card, paper, 1]).repeat(16)[None, :, None] * np.ones((16, 1, 3))
    path = save_deep_clip(tmp_path / "a.mkv", signal * 65535, "rgb48le", transfer)
    greys = next(read_frames(path)).pixels[8, 8::16, 1]
    assert greys.tolist() == pytest.approx([0, 100, 237, 254], abs=4)


def test_typescript_and_pipes_are_not_video(tmp_path):
    (tmp_path / "app.ts").write_text("Greeting.show();")
    assert not looks_like_video(tmp_path / "app.ts")
    if hasattr(os, "mkfifo"):
        os.mkfifo(pipe := tmp_path / "pipe.ts")
        assert not looks_like_video(pipe)
        with pytest.raises(ImageError, match="pipe"):
            read_frames(pipe)
        with pytest.raises(ImageError, match="pipe"):
            VideoWriter(tmp_path / "b.mp4", like=pipe)


def test_a_title_that_is_not_utf_8_does_no_harm(tmp_path):
    path = save_clip(tmp_path / "a.avi", greys(3), codec="mpeg4")
    content = path.read_bytes()
    assert b"Lavf" in content
    path.write_bytes(content.replace(b"Lavf", "Café".encode("latin-1")))
    assert [frame.index for frame in read_frames(path)] == [0, 1, 2]
