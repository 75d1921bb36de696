import os

import pytest

from objdet import ObjdetError
from objdet.scoring.sources import find_sources
from testkit.scoring_support import make_photos


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ("day1/a.jpg", "day1/B.PNG", "day2/a.jpg", "day2/été 2.JPG", "top.jpg")
    folder = make_photos(tmp_path / "photos", *names, ".hidden/x.jpg", "day1/._a.jpg")
    (folder / "notes.md").write_text("not a picture")
    return folder


EVERYTHING = ["day1/B.PNG", "day1/a.jpg", "day2/a.jpg", "day2/été 2.JPG", "top.jpg"]


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        ("photos", EVERYTHING),
        ("photos/day1/../", EVERYTHING),
        ("photos/**", EVERYTHING),
        ("photos/**/*", EVERYTHING),
        ("photos/*", EVERYTHING),
        ("photos/**/*.jpg", ["day1/a.jpg", "day2/a.jpg", "top.jpg"]),
        ("photos/day?/a.jpg", ["day1/a.jpg", "day2/a.jpg"]),
        ("photos/day1/a.jpg", ["a.jpg"]),
        (["photos/day1/a.jpg", "photos/day2/a.jpg"], ["day1/a.jpg", "day2/a.jpg"]),
        (["photos/day1", "photos/day2"], EVERYTHING[:4]),
        (["photos", "photos/day1", "./photos/top.jpg"], EVERYTHING),
    ],
)
def test_keys_are_relative_to_the_folder_that_holds_all_sources(source, keys):
    sources = find_sources(source)
    assert sources.keys == keys
    assert all((sources.root / key).is_file() for key in keys)


@pytest.mark.parametrize("source", ["photos", "photos/**/*"])
def test_a_link_loop_ends_without_repeats(photos, source):
    (photos / "day1/loop").symlink_to(photos)
    assert sorted(find_sources(source).keys) == EVERYTHING


def test_a_name_with_brackets_is_a_name_before_it_is_a_pattern(tmp_path):
    make_photos(tmp_path, "shoot [1]/a.jpg")
    assert find_sources("shoot [1]").keys == ["a.jpg"]


def test_dots_after_a_link_climb_from_its_target(photos, tmp_path):
    (tmp_path / "latest").symlink_to(photos / "day2")
    assert find_sources("latest/../top.jpg").root == photos.resolve()


@pytest.mark.parametrize(
    "text",
    [
        "day1/a.jpg\nday2/été 2.JPG\n",
        "\ufeffday1/a.jpg\r\n\r\n  ./day2/été 2.JPG  \r\nday1/a.jpg",
        '"day1/a.jpg"\n"day2/été 2.JPG"\n',
        "{photos}/day1/a.jpg\n{photos}/day2/été 2.JPG\n",
    ],
)
def test_path_lists_as_people_save_them(photos, text):
    (photos / "list.txt").write_bytes(text.format(photos=photos).encode())
    assert find_sources("photos/list.txt").keys == ["day1/a.jpg", "day2/été 2.JPG"]


def test_a_list_may_be_relative_to_the_working_directory(tmp_path):
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/all.txt").write_text("photos/gone.jpg\nphotos/top.jpg\n")
    sources = find_sources("lists/all.txt")
    assert (sources.root, sources.keys) == (tmp_path, ["photos/gone.jpg", "photos/top.jpg"])


def test_a_list_that_fits_two_folders_is_refused(photos, tmp_path):
    make_photos(tmp_path, "top.jpg")
    (photos / "list.txt").write_text("top.jpg\n")
    with pytest.raises(ObjdetError, match="both beside the list and in the working directory"):
        find_sources("photos/list.txt")


def test_a_list_cannot_lead_a_key_out_of_the_root(photos):
    (photos / "day1/list.txt").write_text("a.jpg\n../day2/a.jpg\n")
    assert find_sources("photos/day1/list.txt").keys == ["day1/a.jpg", "day2/a.jpg"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("gone", "no such file or folder"),
        ("empty", "no images found"),
        ("photos/*.gif", "no images found"),
        ("photos/a**.jpg", "must be a whole name"),
        ("prose.txt", "none of the listed paths exists"),
        ("blank.txt", "no images found"),
        ("http://localhost/a.jpg?size=2", "does not fetch URLs"),
        ("", "empty"),
        ([], "no source"),
    ],
)
def test_bad_sources_name_their_cause(tmp_path, source, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "prose.txt").write_text("Dear reader,\n" + "x" * 5000)
    (tmp_path / "blank.txt").write_text(os.linesep)
    with pytest.raises(ObjdetError, match=message):
        find_sources(source)
