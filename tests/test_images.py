import io
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps

from objdet import ImageError, read_image
from objdet.images import source_path
from objdet.listing import list_images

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
