"""How an origin says where its files keep each of objdet's layers."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from objdet.specs import RCNN, CascadeStage, Norm

# The start of some keys: a format string or a function, given the numbers in a layer's name.
Prefix = str | Callable[..., str]


class Rule(NamedTuple):
    """`pattern` is a regular expression for objdet's layer names, in which `#` is a number.

    `prefix` leads to the original's layer, and `norm` to the norm that follows it. Unless `biased`
    says otherwise, a layer has a bias of its own if it has no `norm`. A BatchNorm may have an `eps`
    other than the model's, and keep its `statistics` apart from its weights.
    """

    pattern: str
    prefix: Prefix
    norm: Prefix | None = None
    biased: bool | None = None
    eps: float | None = None
    statistics: Prefix | None = None


class Location(NamedTuple):
    """A `Rule` with one layer's numbers filled in."""

    prefix: str
    norm: str | None = None
    biased: bool = True
    eps: float | None = None
    statistics: str | None = None


@dataclass(frozen=True)
class Keys:
    """One origin's spelling. The first of the `rules` that matches a layer applies.

    `ignored` matches tensors that inference never reads, and `renames` brings older spellings up to
    date. `background_first` matches the layers whose class outputs start with a background row.
    With `optional_statistics`, a BatchNorm may lack both its mean and its variance.
    """

    rules: list[Rule]
    ignored: str | None = None
    renames: Collection[tuple[str, str]] = ()
    background_first: str | None = None
    optional_statistics: bool = False

    def locate(self, layer: str) -> Location | None:
        for rule in self.rules:
            if match := re.fullmatch(rule.pattern.replace("#", r"(\d+)"), layer):
                numbers = [int(group) for group in match.groups()]
                norm, statistics = (
                    None if prefix is None else fill(prefix, numbers)
                    for prefix in (rule.norm, rule.statistics)
                )
                biased = norm is None if rule.biased is None else rule.biased
                return Location(fill(rule.prefix, numbers), norm, biased, rule.eps, statistics)
        return None

    def has_background_first(self, layer: str) -> bool:
        return bool(self.background_first and re.fullmatch(self.background_first, layer))


def fill(prefix: Prefix, numbers: Sequence[int]) -> str:
    return prefix.format(*numbers) if isinstance(prefix, str) else prefix(*numbers)


def conv_and_norm(pattern: str, prefix: Prefix, biased: bool = False) -> Rule:
    """A convolution and its norm, as items 0 and 1 of a `Sequential`."""
    return Rule(pattern, inside(prefix, "0"), inside(prefix, "1"), biased)


def with_norm(pattern: str, prefix: Prefix, norm_prefix: Prefix, norm: Norm | None) -> Rule:
    """A convolution that has either that `norm` or a bias."""
    return Rule(pattern, prefix, norm_prefix, eps=norm.eps) if norm else Rule(pattern, prefix)


def inside(prefix: Prefix, name: str) -> Prefix:
    """The prefix of a module's part."""
    return lambda *numbers: f"{fill(prefix, numbers)}.{name}"


def resnet_rules(
    root: str, stages: Sequence[str] = (), offsets: str = "conv_offset", norm: str = "bn"
) -> list[Rule]:
    """torchvision's spelling of a ResNet, which most origins share. `stages` renames its four."""
    stages = stages or [f"{root}.layer{number}" for number in (1, 2, 3, 4)]
    rules = [Rule("body.backbone.stem", f"{root}.conv1", f"{root}.{norm}1")]
    for index, stage in enumerate(stages):
        ours, theirs = f"body.backbone.stages.{index}.#", stage + ".{0}"
        rules += [
            Rule(f"{ours}.conv#", theirs + ".conv{1}", f"{theirs}.{norm}{{1}}"),
            Rule(f"{ours}.conv2.offsets", f"{theirs}.conv2.{offsets}"),
            conv_and_norm(f"{ours}.shortcut", f"{theirs}.downsample"),
        ]
    return rules


def roi_stages(network: RCNN) -> Iterator[tuple[str, str, CascadeStage]]:
    """Each stage's module in objdet, the number that a cascade's files give it, and its spec."""
    stages = network.stages
    for index, stage in enumerate(stages):
        ours = "roi_heads" if index == len(stages) - 1 else f"roi_heads.earlier.{index}"
        yield ours, f".{index}" if network.cascade else "", stage
