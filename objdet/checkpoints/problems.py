"""Errors that say which file could not be loaded, and why."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from objdet.errors import CheckpointError, ObjdetError


@contextmanager
def loading(subject: object) -> Iterator[None]:
    try:
        yield
    except ObjdetError as error:
        raise CheckpointError(f"cannot load {subject}: {error}") from error
    except ValidationError as error:
        raise CheckpointError(f"cannot load {subject}: {first_problem(error)}") from error


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
