import io
import os
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps

from objdet import ImageError, read_image
from objdet.files.listing import list_images
from objdet.images import count_pages, read_pages, source_path
from tests.folders import ROOT

COLOURS = np.array([[(250, 10, 10), (10, 250, 10)], [(10, 10, 250), (240, 240, 20)]], np.uint8)
UPRIGHT = COLOURS.repeat(16, axis=0).repeat(24, axis=1)
# How a camera stores an upright scene under each EXIF orientation.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.transpose(1, 0, 2),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(UPRIGHT, -1),
}
NOISE = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)


def encoded(image, kind, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    file = io.BytesIO()
    if kind == "HEIF":
        pytest.importorskip("pillow_heif").from_pillow(image).save(file, **options)
    else:
        image.save(file, kind, **options)
    return file.getvalue()


def assert_looks_like(pixels, expected):
    assert (pixels.shape, pixels.dtype) == (expected.shape, np.uint8)
    assert pixels.flags.c_contiguous
    assert np.abs(pixels.astype(int) - expected).mean() < 8


@pytest.mark.parametrize("kind", ["JPEG", "MPO", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_every_orientation_comes_out_upright(kind, tmp_path):
    for orientation, stored in STORED.items():
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        path = tmp_path / f"{orientation}.wrong"
        path.write_bytes(encoded(stored, kind, exif=exif.tobytes()))
        assert_looks_like(read_image(path), UPRIGHT)
        if kind != "HEIF":
            with Image.open(path) as image:
                assert_looks_like(read_image(image), UPRIGHT)
                assert_looks_like(read_image(image), UPRIGHT)


@pytest.mark.parametrize("orientation", STORED)
def test_a_large_photo_is_turned_exactly_as_pillow_turns_it(orientation):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (1201, 1000, 3), np.uint8))
    image.getexif()[ExifTags.Base.Orientation] = orientation
    assert np.array_equal(read_image(image), ImageOps.exif_transpose(image))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_broken_exif_does_not_lose_the_picture(kind):
    assert_looks_like(read_image(encoded(UPRIGHT, kind, exif=b"Exif\0\0not a tiff")), UPRIGHT)


def test_every_way_in_gives_the_same_pixels(tmp_path):
    data = encoded(UPRIGHT, "PNG")
    path = tmp_path / "café.jpg"
    path.write_bytes(data)
    reader, writer = os.pipe()
    os.write(writer, data)
    os.close(writer)
    tensor = torch.from_numpy(UPRIGHT).permute(2, 0, 1)
    with path.open("rb") as file, os.fdopen(reader, "rb") as pipe:
        sources = [
            *(path, str(path), data, bytearray(data), memoryview(data), file, file, pipe),
            *(Image.fromarray(UPRIGHT), UPRIGHT, np.asfortranarray(UPRIGHT)),
            *(UPRIGHT[..., ::-1].copy()[..., ::-1], UPRIGHT[::-1].copy()[::-1]),
            *(UPRIGHT / 255, UPRIGHT.astype(">u2") * 257, (UPRIGHT / 255).astype(np.float16)),
            *(tensor, torch.from_numpy(UPRIGHT), (tensor / 255).requires_grad_()),
        ]
        for source in sources:
            pixels = read_image(source)
            assert np.array_equal(pixels, UPRIGHT)
            assert (pixels.dtype, pixels.flags.c_contiguous) == (np.uint8, True)
    assert [source_path(source) for source in sources[:3]] == [str(path), str(path), None]


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("L", "JPEG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "GIF"), ("1", "TIFF"), ("P", "BMP")],
)
def test_other_colour_modes(mode, kind):
    image = Image.fromarray(UPRIGHT).convert(mode)
    assert_looks_like(read_image(encoded(image, kind)), np.asarray(image.convert("RGB")))


def test_transparency_lies_over_white():
    rgba = np.array([[(0, 0, 0, 0), (0, 0, 0, 255), (0, 0, 0, 128)]], np.uint8)
    image = Image.fromarray(rgba)
    for source in (rgba, rgba / 255, encoded(image, "PNG"), encoded(image.convert("LA"), "PNG")):
        assert read_image(source).tolist() == [[[255] * 3, [0] * 3, [127] * 3]]
    grey = np.array([[7, 0]], np.uint8)
    for keyed in (grey, grey.astype(np.uint16), Image.fromarray(grey).convert("P")):
        assert read_image(encoded(keyed, "PNG", transparency=7))[0, :, 0].tolist() == [255, 0]


@pytest.mark.parametrize("white", [4095, 65535])
@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_deep_grey_is_scaled_not_clipped(white, kind):
    ramp = np.linspace(0, white, 256).round().astype(np.uint16)[None]
    for source in (ramp, encoded(ramp, kind)):
        assert np.array_equal(read_image(source)[0, :, 1], np.arange(256))


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_an_animation_gives_its_first_frame(kind):
    later = [Image.fromarray(255 - UPRIGHT)]
    data = encoded(UPRIGHT, kind, save_all=True, append_images=later)
    assert_looks_like(read_image(data), UPRIGHT)


@pytest.mark.parametrize("shape", [(1, 1, 3), (10, 10_000, 3), (10_000, 10, 3)])
def test_extreme_sizes(shape):
    pixels = np.full(shape, 9, np.uint8)
    for source in (pixels, encoded(pixels, "PNG"), torch.from_numpy(pixels).permute(2, 0, 1)):
        assert np.array_equal(read_image(source), pixels)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF"])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.95])
def test_a_cut_file_is_an_error(kind, share):
    data = encoded(NOISE, kind)
    with pytest.raises(ImageError, match="damaged"):
        read_image(data[: int(len(data) * share)])
    assert ImageFile.LOAD_TRUNCATED_IMAGES is False


@pytest.mark.parametrize("kind", ["PNG", "HEIF"])
def test_past_the_pixel_limit_the_error_names_the_setting(kind, monkeypatch):
    data = encoded(NOISE, kind)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(ImageError, match="MAX_IMAGE_PIXELS"):
        read_image(data[:-100] + bytes(100))  # Decoding this would fail in another way.


def test_heic_without_the_extra_names_it(monkeypatch):
    data = encoded(UPRIGHT, "HEIF")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match="HEIC, which needs the 'heif' extra"):
        read_image(data)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("missing.jpg", "missing.jpg: no such file"),
        (Path(__file__).parent, "is a directory"),
        ("http://127.0.0.1/a.jpg", "does not fetch URLs"),
        (b"", "empty"),
        (b"<html>Not found</html>", "not an image"),
        (encoded(UPRIGHT, "EPS"), "PostScript"),
        (io.StringIO("text"), "binary mode"),
        (None, "not NoneType"),
        (UPRIGHT.astype(np.float32), "from 10 to 250"),
        (UPRIGHT / 255 - 0.5, "range from 0 to 1"),
        (np.full((8, 8), np.nan), "nan"),
        (UPRIGHT.astype(np.int64), "int64 is ambiguous"),
        (UPRIGHT.transpose(2, 0, 1), "channels seem to come first"),
        (UPRIGHT[None], "predict_many"),
        (UPRIGHT[:0], "no pixels"),
        (UPRIGHT[..., :2], "1, 3 or 4 channels"),
        (torch.zeros(3, 50, 3), "ambiguous"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(source, cause):
    with pytest.raises(ImageError, match=cause):
        read_image(source)


def test_listing_is_sorted_recursive_and_skips_what_is_not_a_photo(tmp_path):
    wanted = ["a/deep/x.PNG", "a/y.jpeg", "b.JPG", "c.jpg/z.heic"]
    for name in (*wanted, "._b.JPG", ".thumbnails/t.jpg", "notes.txt", "jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/up").symlink_to(tmp_path)
    (tmp_path / "itself").symlink_to(tmp_path / "itself")
    assert list(list_images(tmp_path)) == [tmp_path / name for name in wanted]
    with pytest.raises(ImageError, match="cannot list"):
        list(list_images(tmp_path / "missing"))


PHOTO = read_image(ROOT / "examples/coffee.jpg")[::3, ::3]
GREY = np.asarray(Image.fromarray(PHOTO).convert("L"))


def deepened(pixels, bits):
    return (pixels / 255 * (2**bits - 1)).round().astype(np.uint16)


def as_tiff(samples, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, samples, **options)
    return file.getvalue()


def as_ppm(samples):
    return b"P6 %d %d 65535\n" % samples.shape[1::-1] + samples.astype(">u2").tobytes()


def as_planes(samples, **options):
    return as_tiff(samples.transpose(2, 0, 1), planarconfig="separate", **options)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(
    "save",
    [
        np.asarray,
        imagecodecs.png_encode,
        lambda samples: Image.open(io.BytesIO(imagecodecs.png_encode(samples))),
        lambda samples: imagecodecs.jpeg2k_encode(samples, reversible=True),
        as_ppm,
        as_tiff,
        lambda samples: Image.open(io.BytesIO(as_tiff(samples))),
        lambda samples: as_tiff(samples, compression="lzw", predictor=True, byteorder=">"),
        lambda samples: as_tiff(samples, photometric="minisblack", planarconfig="contig"),
        lambda samples: as_planes(samples, photometric="rgb", tile=(32, 32), bigtiff=True),
        lambda samples: as_planes(samples, photometric="minisblack"),
    ],
)
def test_deep_colour_gives_the_picture_that_it_was_made_from(bits, save):
    assert np.array_equal(read_image(save(deepened(PHOTO, bits))), PHOTO)


@pytest.mark.parametrize("hot", [5000, 20_000, 65_535])
def test_hot_pixels_do_not_darken_a_frame(hot):
    frame = deepened(GREY, 12)
    frame[5, 5] = hot
    if hot > 10_000:
        frame[:, 9] = hot
    is_good = frame != hot
    assert np.array_equal(read_image(encoded(frame, "PNG"))[..., 0][is_good], GREY[is_good])


@pytest.mark.parametrize(
    ("dtype", "low", "high", "fill"),
    [
        (np.uint16, 29_300, 30_300, 0),
        (np.uint16, 7000, 7600, 65_535),
        (np.int16, -400, 600, -32_768),
        (np.int32, 100_000, 101_000, 0),
        (np.float32, 18, 36, np.nan),
        (np.float32, 0.01, 0.1, -3.4028235e38),
        (np.float64, 290, 310, -9999),
    ],
)
def test_a_thermal_frame_is_stretched_whatever_fills_its_border(dtype, low, high, fill):
    frame = (low + GREY / 255 * (high - low)).astype(dtype)
    frame[:20] = fill
    no_data = [(42113, "s", 0, "-9999")] if fill == -9999 else []
    pixels = read_image(as_tiff(frame, extratags=no_data))
    assert_looks_like(pixels[20:, :, 0].copy(), GREY[20:])


def test_a_dim_picture_widened_to_16_bits_keeps_its_tones():
    assert np.array_equal(read_image(deepened(PHOTO // 5, 16)), PHOTO // 5)


def test_a_small_object_on_a_blank_deep_frame_is_kept():
    frame = np.full((200, 200), 1000, np.uint16)
    assert np.ptp(read_image(frame)) == 0
    frame[:4, :4] = 1100
    assert read_image(frame)[[0, 9], 0, 0].tolist() == [255, 0]


def test_other_tiff_layouts():
    opaque = np.full((*GREY.shape, 1), 255, np.uint8)
    for data in (
        as_tiff(PHOTO, photometric="minisblack", planarconfig="contig"),
        as_planes(PHOTO, photometric="rgb"),
        as_tiff((PHOTO / 255).astype(np.float32), photometric="rgb"),
        as_tiff(PHOTO.astype(np.float32), photometric="rgb"),
        as_tiff(deepened(np.dstack([PHOTO, opaque]), 12), photometric="rgb", extrasamples=[2]),
        as_tiff(np.dstack([PHOTO, GREY, GREY]), photometric="rgb", extrasamples=[0, 0]),
        as_tiff(np.rot90(deepened(PHOTO, 12)), extratags=[(274, "H", 1, 6)]),
    ):
        assert np.array_equal(read_image(data), PHOTO)
    for inverted in (255 - GREY, deepened(255 - GREY, 16), deepened(255 - GREY, 12)):
        assert np.array_equal(read_image(as_tiff(inverted, photometric="miniswhite"))[..., 0], GREY)
    half_clear = np.array([[[0, 0, 0, 32_896], [65_535] * 4]], np.uint16)
    for alpha in (1, 2):
        data = as_tiff(half_clear, photometric="rgb", extrasamples=[alpha])
        assert read_image(data)[0, :, 0].tolist() == [127, 255]


def test_a_tiff_that_cannot_be_read_says_why(monkeypatch):
    bands = deepened(np.dstack([PHOTO, GREY, GREY]), 12)
    with pytest.raises(ImageError, match="5 bands, and does not say which are red"):
        read_image(as_planes(bands, photometric="minisblack"))
    for compression in (None, "lzw"):
        with pytest.raises(ImageError, match="cut short"):
            read_image(as_tiff(bands[..., :3], compression=compression)[:-500])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(ImageError, match="MAX_IMAGE_PIXELS"):
        read_image(as_tiff(bands[..., :3]))


def test_a_raw_files_preview_is_not_taken_for_the_picture(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.dng") as writer:
        writer.write(UPRIGHT, subfiletype=1, subifds=1)
        writer.write(deepened(GREY, 12))
    with pytest.raises(ImageError, match="raw file"):
        read_image(tmp_path / "a.dng")


def test_every_page_can_be_counted_and_read(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.TIF") as writer:
        writer.write(PHOTO[::8, ::8], subfiletype=1)
        writer.write(PHOTO)
        writer.write(deepened(NOISE, 12))
        writer.write(UPRIGHT)
    assert count_pages(path) == 3
    assert np.array_equal(read_image(path), PHOTO)
    for page, expected in zip(read_pages(path), (PHOTO, NOISE, UPRIGHT), strict=True):
        assert np.array_equal(page.pixels, expected)
    assert [page.index for page in read_pages(path, stride=2)] == [0, 2]
    with tifffile.TiffFile(path) as whole:
        last_page_start = whole.pages[-1].offset
    path.write_bytes(path.read_bytes()[:last_page_start])
    with pytest.raises(ImageError, match="pages are missing"):
        list(read_pages(path))
    later = {"save_all": True, "append_images": [Image.fromarray(255 - UPRIGHT)], "duration": 50}
    for name, kind in (("a.gif", "GIF"), ("a.webp", "WEBP"), ("a.apng", "PNG")):
        (path := tmp_path / name).write_bytes(encoded(UPRIGHT, kind, **later))
        first, second = read_pages(path)
        assert (count_pages(path), first.time, second.time) == (2, 0, 0.05)
        assert_looks_like(second.pixels, 255 - UPRIGHT)
    (path := tmp_path / "photo.tif").write_bytes(encoded(UPRIGHT, "MPO", **later))
    assert count_pages(path) == len(list(read_pages(path))) == count_pages(tmp_path / "no.tif") == 1


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("restarts", [0, 1])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_jpeg_may_lack_its_end_marker_but_nothing_more(progressive, restarts, mode):
    options = {"progressive": progressive, "restart_marker_rows": restarts}
    thumbnail = b"Exif\0\0" + encoded(UPRIGHT, "JPEG")
    for shift in range(8):
        picture = Image.fromarray(np.roll(NOISE[:32, :48], shift)).convert(mode)
        data = encoded(picture, "JPEG", exif=thumbnail, **options)
        for cut in (data[:-1], data[:-2], Image.open(io.BytesIO(data[:-2]))):
            assert np.array_equal(read_image(cut), read_image(data))
    before_markers = [at for at in range(1, len(data) - 2) if data[at] == 0xFF and data[at + 1]]
    for end in (*before_markers, *range(len(data) - 4, 0, -97)):
        with pytest.raises(ImageError, match="damaged"):
            read_image(data[:end])


def test_an_end_marker_does_not_mend_a_cut_jpeg():
    data = encoded(PHOTO, "JPEG")
    with pytest.raises(ImageError, match="cut short"):
        read_image(data[: len(data) // 2] + data[-2:])
    grey = np.full_like(PHOTO, 128)
    assert np.array_equal(read_image(encoded(grey, "JPEG")), grey)


def test_a_profile_is_applied_only_if_it_is_far_from_srgb():
    srgb_primaries = (0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
    linear = imagecodecs.cms_profile(
        "rgb", whitepoint=(0.3127, 0.329, 1), primaries=srgb_primaries, gamma=1
    )
    light = (PHOTO / 255) ** 2.2 * 255
    assert_looks_like(read_image(as_tiff(deepened(light, 16), iccprofile=linear)), PHOTO)
    assert_looks_like(
        read_image(encoded(light.round().astype("u1"), "PNG", icc_profile=linear)), PHOTO
    )
    for profile in (
        imagecodecs.cms_profile("adobergb"),
        imagecodecs.cms_profile("srgb"),
        b"broken",
    ):
        assert np.array_equal(read_image(encoded(PHOTO, "PNG", icc_profile=profile)), PHOTO)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_only_a_pipe_that_the_shell_set_up_is_read(tmp_path):
    os.mkfifo(tmp_path / "b.tif")
    (tmp_path / "c.jpg").symlink_to("/dev/zero")
    for name, cause in (("b.tif", "named pipe"), ("c.jpg", "device")):
        assert count_pages(tmp_path / name) == 1
        with pytest.raises(ImageError, match=cause):
            read_image(tmp_path / name)
    reader, writer = os.pipe()
    os.write(writer, encoded(UPRIGHT, "PNG"))
    os.close(writer)
    assert np.array_equal(read_image(f"/dev/fd/{reader}"), UPRIGHT)
    assert source_path(f"/dev/fd/{reader}") is None  # So a result keeps the pixels, to draw on.
    os.close(reader)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_an_image_too_big_for_memory_is_an_image_error(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "a.png")
    program = """
import resource, sys, numpy
from objdet import ImageError, read_image
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 100_000_000,) * 2)
for source in (sys.argv[1], numpy.broadcast_to(numpy.uint8(0), (9000, 9000))):
    try:
        read_image(source)
    except ImageError as error:
        print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / "a.png"], text=True)
    assert output.count("too large for the memory") == 2


@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"subsampling": 1, "progressive": True}, {"keep_rgb": True}]
)
def test_an_ordinary_jpeg_has_pillows_pixels(options):
    file, noise = io.BytesIO(), np.random.default_rng(0).integers(0, 256, (37, 53, 3), np.uint8)
    Image.fromarray(noise).save(file, "JPEG", **options)
    assert np.array_equal(read_image(file.getvalue()), np.asarray(Image.open(file)))
