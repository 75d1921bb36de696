"""Reading an MMDetection config, which is Python, from its syntax tree. Nothing in it is run."""

import ast
import re
from dataclasses import dataclass
from typing import Any

from objdet.checkpoints.configs.files import LARGEST_CONFIG
from objdet.errors import CheckpointError

_USE_THE_DUMP = "pass the resolved config that training wrote into its work_dir as config="
# Calls that cannot alter the config, so they matter only if their own value is needed.
_PURE_CALLS = ("dict", "float", "int", "len", "list", "range", "set", "tuple")
_MERGE_MARKERS = ("_delete_", "_scope_")


@dataclass(frozen=True)
class _Unevaluated:
    """In place of an expression that is not a literal. No setting accepts it."""

    line: int

    def __repr__(self) -> str:
        return f"<Python on line {self.line}>"


def parse_config(text: str, source: str) -> dict[str, Any]:
    """The top-level variables of a config that does not inherit."""
    if len(text) > LARGEST_CONFIG:
        raise CheckpointError(f"{source} is too large to be a config")
    variables: dict[str, Any] = {}
    try:
        for statement in ast.parse(text).body:
            if _inherits(statement):
                raise CheckpointError(f"{source} inherits through _base_; {_USE_THE_DUMP}")
            match statement:
                case ast.Import() | ast.ImportFrom() | ast.Expr(value=ast.Constant()):
                    pass
                case ast.Assign(targets=[ast.Name(id=name)], value=value) if _is_pure(value):
                    variables[name] = _evaluate(value, variables)
                case _:
                    raise CheckpointError(
                        f"line {statement.lineno} of {source} is code, which objdet never runs; "
                        f"{_USE_THE_DUMP}"
                    )
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise CheckpointError(f"{source} is not an MMDetection config: {error}") from error
    return variables


def _inherits(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign(targets=[ast.Name(id="_base_")]):
            return True
        case ast.With(items=[ast.withitem(context_expr=ast.Call(func=ast.Name(id="read_base")))]):
            return True
    return False


def _is_pure(expression: ast.expr) -> bool:
    return all(
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Name)
        and node.func.id in _PURE_CALLS
        for node in ast.walk(expression)
        if isinstance(node, ast.Call | ast.NamedExpr)
    )


def _evaluate(node: ast.expr, variables: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(value=value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
            return -value
        case ast.Name(id=name) if name in variables:
            return variables[name]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_evaluate(item, variables) for item in items]
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            return _dict(node, [(word.arg, word.value) for word in keywords], variables)
        case ast.Call(func=ast.Name(id="dict"), args=[ast.Dict() as inner], keywords=[]):
            return _evaluate(inner, variables)
        case ast.Dict(keys=keys, values=values):
            names = [key and str(getattr(key, "value", key)) for key in keys]
            return _dict(node, list(zip(names, values, strict=True)), variables)
    return _Unevaluated(node.lineno)


def _dict(node: ast.expr, pairs: list[tuple[Any, ast.expr]], variables: dict[str, Any]) -> Any:
    entries: dict[str, Any] = {}
    for key, expression in pairs:
        value = _evaluate(expression, variables)
        if key is None:  # **other
            if not isinstance(value, dict):
                return _Unevaluated(node.lineno)
            entries.update(value)
        elif key == "type" and isinstance(value, str):
            # "mmdet.FasterRCNN" and "mmdet.models.detectors.FasterRCNN" are the same class.
            entries[key] = re.sub(r"^(mmdet|mmcv|mmengine|torch)\.(\w+\.)*", "", value)
        elif key not in _MERGE_MARKERS:
            entries[key] = value
    return entries
