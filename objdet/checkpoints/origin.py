"""The record that says everything about one origin. `origins/` has one for each."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from objdet.checkpoints.containers.reading import Checkpoint
from objdet.checkpoints.keys import Keys
from objdet.checkpoints.recipe import Hints, Recipe
from objdet.specs import Family, ModelSpec
from objdet.zoo.manifest import ModelEntry


@dataclass(frozen=True)
class Numbering:
    """How training labels map to a classifier's outputs, which exclude a softmax's background.

    `first_id` is the category id of output 0, where training takes an annotation's id as its label.
    With `leading_background`, label 0 is the background, so users' lists often start with it.
    With `optional_background`, output 0 is a class or is unused, as the user's labels had it.
    """

    first_id: int | None = None
    leading_background: bool = False
    optional_background: bool = False


@dataclass(frozen=True, kw_only=True)
class Library:
    """For an origin whose own package builds the networks of one `family`.

    It reads the models whose names start with `prefix`, and the zoo entries that have no spec.
    """

    prefix: str
    family: type[Family]
    # From the model's name, its entry and `weights=`, to its own name, its file and its recipe.
    # The recipe's tensors are already under the network's keys.
    read: Callable[[str, ModelEntry | None, Path | None], tuple[str, Path, Recipe]]
    # The spec that reports only these outputs.
    select: Callable[[ModelSpec, Sequence[int]], ModelSpec]
    # For fingerprints: the network's fields without what changes with the package's version, and
    # those fields as objdet 0.1.0 may have hashed them.
    stable_settings: Callable[[Any], dict[str, Any]]
    first_release_settings: Callable[[Any], Iterable[dict[str, Any]]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Origin:
    """A framework whose checkpoints objdet runs."""

    # As messages and `objdet inspect` write it.
    name: str
    # A pattern for the start of a key that marks its state dicts.
    signature: str | None = None
    # Where its files hold a pickled module instead: a pattern for the root's full class name.
    module_signature: str | None = None
    # The full names of any classes that its pickles call only to rebuild data. None is ever run.
    data_calls: Collection[str] = ()
    # Patterns for the start of a key, each with the network that it shows and that objdet lacks.
    refusals: Mapping[str, str] = field(default_factory=dict)
    # How to run a file, judging by the file and its config.
    read: Callable[[Checkpoint, Hints], Recipe]
    # How to run a file that, on the user's word, is a zoo model with other classes. It is given
    # that model's recipe, and refuses a file whose own settings disagree.
    read_as_zoo_model: Callable[[Checkpoint, Hints, Recipe], Recipe] = lambda _, __, zoo: zoo
    # Where a file with these keys keeps the layers of this spec.
    keys: Callable[[ModelSpec, Collection[str]], Keys]
    numbering: Callable[[ModelSpec], Numbering] = lambda _: Numbering()
    library: Library | None = None
