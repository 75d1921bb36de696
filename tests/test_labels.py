import json

import numpy as np
import pytest

from objdet import ObjdetError
from objdet.files.text import read_json, read_lines
from objdet.labels import read_label_list, read_labels

NAMES = ("écrou", "wood screw", "垫圈")
CATEGORIES = [{"id": 7, "name": NAMES[2]}, {"id": 1, "name": NAMES[0]}, {"id": 3, "name": NAMES[1]}]


@pytest.mark.parametrize("container", [list, tuple, iter, np.array])
def test_names_in_memory(container):
    names = read_labels(container(NAMES))
    assert names == NAMES
    assert {type(name) for name in names} == {str}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n\t"])
def test_text_files_as_people_save_them(tmp_path, encoding, newline):
    path = tmp_path / "names.txt"
    path.write_bytes((newline.join(NAMES) + newline * 2).encode(encoding))
    assert read_labels(path) == read_labels(str(path)) == tuple(read_lines(path)) == NAMES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("content", [{"images": [], "categories": CATEGORIES}, list(NAMES)])
def test_json_files_give_names_by_rising_id(tmp_path, encoding, content):
    path = tmp_path / "Train.JSON"
    path.write_text(json.dumps(content, ensure_ascii=False, indent=1), encoding, newline="\r\n")
    assert read_labels(path) == NAMES
    assert read_json(path) == content


@pytest.mark.parametrize(
    ("parent", "used", "expected"),
    [("", [1], False), ("", [1, 0], True), ("all", [], False), ("", [], None)],
)
def test_a_first_category_with_no_objects_is_noticed(tmp_path, parent, used, expected):
    categories = [{"id": 0, "name": "all"}, {"id": 1, "name": "nut", "supercategory": parent}]
    content = {"categories": categories, "annotations": [{"category_id": n} for n in used]}
    (tmp_path / "train.json").write_text(json.dumps(content))
    assert read_label_list(tmp_path / "train.json").first_is_used is expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"\n \n", "no class names"),
        ("a.txt", "écrou\nvis".encode("cp1252"), "not UTF-8"),
        ("a.txt", "nut\nbolt".encode("utf-16"), "not UTF-8"),
        ("a.txt", "nut\nbolt".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", b"nut, bolt\n", "several names on one line"),
        ("a.txt", b'{"categories": []}', "seems to be JSON"),
        ("a.yaml", b"names:\n- nut", "YAML"),
        ("a.json", b'{"categories": [', "not valid JSON"),
        ("a.json", b"[" * 100_000, "not valid JSON"),
        ("a.json", b'{"images": []}', "categories"),
        ("a.json", b'{"categories": [{"id": 1}]}', "'name'"),
        ("a.json", b'{"categories": [{"id": 1, "name": "a"}, {"id": 1, "name": "b"}]}', "same id"),
        ("a.json", b'[{"image_id": 1}]', "class 0"),
    ],
    ids=range(13),
)
def test_bad_files_name_their_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ObjdetError, match=cause) as caught:
        read_labels(tmp_path / name)
    assert name in str(caught.value)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([], "no class names"),
        (["nut", 3], "class 1"),
        (["nut", " "], "class 1"),
        ({"nut", "bolt"}, "class order"),
        ({"nut": 1, "bolt": 0}, "class order"),
        (3, "not int"),
        ("no_such_file.txt", "cannot read no_such_file.txt"),
    ],
)
def test_bad_values_name_their_cause(labels, cause):
    with pytest.raises(ObjdetError, match=cause):
        read_labels(labels)
