"""Finding and reading Detectron2's configs, as YAML or as pickles, without running any."""

import ast
import re
from pathlib import Path
from typing import Any

from objdet.checkpoints.configs.files import Config, check_config_size, files_beside, read_config
from objdet.checkpoints.containers.reading import read_pickled
from objdet.checkpoints.containers.unpickling import StandIn, fields
from objdet.errors import CheckpointError, ObjdetError
from objdet.files.formats import file_format

# The one piece of Python in upstream's configs: Base-RetinaNet.yaml's anchor sizes.
_RETINANET_SIZES = "[[x,x*2**(1.0/3),x*2**(2.0/3)]forxin[32,64,128,256,512]]"
# Far above what real configs have. They stop a config that refers to itself.
_MOST_PARENTS = 16
_MOST_SETTINGS = 20_000

_SUFFIXES = (".yaml", ".yml", ".pkl", ".pickle")
# What tells Detectron2's configs from an application's own.
_CONTENT = rb"\b_BASE_\W?:|META_ARCHITECTURE|ROI_HEADS|_target_: detectron2"


def configs_beside(checkpoint: Path) -> list[Path]:
    """The configs in a file's folder that are most plainly named as its own."""
    found = files_beside(checkpoint, _SUFFIXES, _CONTENT)
    for name in (re.escape(checkpoint.stem), "config", ".*(config|cfg).*"):
        if named := [path for path in found if re.fullmatch(name, path.stem, re.IGNORECASE)]:
            return named
    return []


def load_config(config: Config) -> dict[Any, Any]:
    """A config's settings, over those of its parents. Upstream's defaults are not filled in."""
    path = config if isinstance(config, Path) else Path("config=")
    chain = [_parse(config) if isinstance(config, Path) else dict(config)]
    while (parent := chain[-1].pop("_BASE_", None)) is not None:
        if len(chain) > _MOST_PARENTS:
            raise CheckpointError(f"the _BASE_ of {path} leads round in a circle")
        child, path = path, path.parent / str(parent)
        try:
            chain.append(_parse(path))
        except (ObjdetError, ValueError) as error:
            raise CheckpointError(
                f"the _BASE_ of {child} is unusable ({error}); pass the complete config.yaml "
                "that training wrote, or cfg.dump(), as config="
            ) from error
    merged: dict[Any, Any] = {}
    for settings in reversed(chain):
        _merge(merged, settings)
    return merged


def _parse(path: Path) -> dict[Any, Any]:
    check_config_size(path)
    try:
        file_format(path)
    except CheckpointError:
        return _parse_yaml(path)
    settings = fields(read_pickled(path))
    if "MODEL" not in settings:
        raise CheckpointError(f"{path} is not a Detectron2 config")
    return settings


def _parse_yaml(path: Path) -> dict[Any, Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        def flatten_mapping(self, node: yaml.MappingNode) -> None:
            super().flatten_mapping(node)
            if len(node.value) > _MOST_SETTINGS:
                raise CheckpointError(f"{path} has too many settings to be a config")

    def python_tag(loader: Loader, tag: str, node: Any) -> Any:
        if tag == "tuple":
            return loader.construct_sequence(node)
        if tag.startswith("object/new:") and tag.endswith(".CfgNode"):  # From yaml.dump(cfg).
            return loader.construct_mapping(node, deep=True).get("dictitems", {})
        words = [str(item).replace(" ", "") for item in _scalars(node)]
        if tag == "object/apply:eval" and words == [_RETINANET_SIZES]:
            return [[32 * 2 ** (level + step / 3) for step in range(3)] for level in range(5)]
        raise CheckpointError(
            f"line {node.start_mark.line + 1} of {path} is Python (!!python/{tag[:50]}), which "
            "objdet never runs; write the value out, or pass the text of cfg.dump() as config="
        )

    if path.suffix == ".py":
        raise CheckpointError(f"{path} is Python (a LazyConfig), which objdet never runs")
    Loader.add_multi_constructor("tag:yaml.org,2002:python/", python_tag)
    text = read_config(path)
    try:
        settings = yaml.load(text, Loader)
    except CheckpointError:
        raise
    except Exception as error:  # PyYAML lets its constructors' own errors through.
        problem = " ".join(str(error).split())[:200]
        raise CheckpointError(f"{path} is not valid YAML: {problem}") from error
    if not isinstance(settings, dict):
        raise CheckpointError(f"{path} is not a Detectron2 config")
    if "_target_" in text and "MODEL" not in settings:
        raise CheckpointError(f"{path} is a LazyConfig, whose models objdet does not run")
    return settings


def _scalars(node: Any) -> list[str]:
    items = node.value if node.id == "sequence" else []
    return [item.value if item.id == "scalar" else "" for item in items]


def _merge(target: dict[Any, Any], settings: dict[Any, Any]) -> None:
    # Aliases can make a short file describe an endless tree, hence the budget.
    pending, budget = [(target, settings)], _MOST_SETTINGS
    while pending:
        into, group = pending.pop()
        if (budget := budget - len(group) - 1) < 0:
            raise CheckpointError("the config has too many settings, or refers to itself")
        for key, value in group.items():
            if isinstance(value, dict) or (isinstance(value, StandIn) and fields(value)):
                if not isinstance(into.get(key), dict):
                    into[key] = {}
                pending.append((into[key], fields(value)))
            else:
                into[key] = _literal(value)


def _literal(value: Any) -> Any:
    """Upstream reads a string such as "(640, 800)" as the Python literal that it spells."""
    if not isinstance(value, str) or not re.fullmatch(r"([-+.,\de()\[\] ]|True|False)+", value):
        return value
    try:
        return ast.literal_eval(value)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return value
