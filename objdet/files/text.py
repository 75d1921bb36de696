"""Text files of each kind as people save them: with a byte-order mark, CRLF and blank lines."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from objdet.errors import ObjdetError


def read_text(path: str | PathLike[str]) -> str:
    """The whole of a UTF-8 file."""
    with _reading(path):
        return _without_nulls(Path(path).read_text(encoding="utf-8-sig"))


def read_lines(path: str | PathLike[str]) -> Iterator[str]:
    """Lazily, each line of a UTF-8 file that is not blank, without the space around it."""
    with _reading(path), Path(path).open(encoding="utf-8-sig") as file:
        for line in file:
            if text := _without_nulls(line).strip():
                yield text


def read_json(path: str | PathLike[str]) -> Any:
    with _reading(path):
        try:
            return json.loads(Path(path).read_bytes())
        except UnicodeError:
            raise
        except (ValueError, RecursionError) as error:
            raise ObjdetError(f"{path} is not valid JSON: {error}") from error


def read_yaml(path: str | PathLike[str]) -> Any:
    """Lists, dicts and strings only, so that a name such as `no` or `007` stays as written."""
    import yaml

    with _reading(path):
        try:
            return yaml.load(Path(path).read_bytes(), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise ObjdetError(
                f"{path} is not valid YAML: {' '.join(str(error).split())}"
            ) from error


def read_xml(path: str | PathLike[str]) -> ElementTree.Element:
    with _reading(path):
        try:
            return ElementTree.fromstring(Path(path).read_bytes().lstrip())
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise ObjdetError(f"{path} is not valid XML: {error}") from error


def _without_nulls(text: str) -> str:
    # UTF-16 and binary files can be valid UTF-8.
    if "\0" in text:
        raise UnicodeError
    return text


@contextmanager
def _reading(path: str | PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ObjdetError(f"cannot read {path}: {error.strerror or error}") from error
    except UnicodeError as error:
        raise ObjdetError(f"{path} is not UTF-8 text; save it as UTF-8") from error
