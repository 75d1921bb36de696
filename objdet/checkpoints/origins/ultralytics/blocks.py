"""What each of Ultralytics' blocks computes, written into a graph."""

from collections.abc import Callable

import torch

from objdet.checkpoints.origins.ultralytics.convolutions import CONVOLUTIONS, read_filters
from objdet.checkpoints.origins.ultralytics.tree import Module
from objdet.checkpoints.origins.ultralytics.writer import GraphWriter, Map, channels_of
from objdet.specs import graph as specs


def write_block(writer: GraphWriter, block: Module, x: Map) -> Map:
    if block.kind not in _BLOCKS:
        block.refuse("is a block of another architecture")
    return _BLOCKS[block.kind](writer, block, x)


def _convolution(writer: GraphWriter, block: Module, x: Map) -> Map:
    return writer.convolve(x, read_filters(block))


def _sequence(writer: GraphWriter, block: Module, x: Map) -> Map:
    for child in block.children.values():
        x = write_block(writer, child, x)
    return x


def _upsample(writer: GraphWriter, block: Module, x: Map) -> Map:
    block.require(mode="nearest", size=None, scale_factor=2)
    return tuple(part._replace(zoom=2 * part.zoom) for part in x)


def _halves(writer: GraphWriter, block: Module, x: Map) -> tuple[Map, Map]:
    """Each half has a convolution of its own, so neither is copied out of a wider map."""
    filters = read_filters(block)
    half = filters.spec.outputs // 2
    if filters.spec.groups > 1:
        block.refuse("is grouped")
    first = writer.convolve(x, filters.for_outputs(slice(half)))
    return first, writer.convolve(x, filters.for_outputs(slice(half, None)))


def _with_shortcut(writer: GraphWriter, block: Module, output: Map, x: Map) -> Map:
    return writer.add(output, x) if block.get("add", bool, False) else output


def _bottleneck(writer: GraphWriter, block: Module, x: Map) -> Map:
    first, second = block.parts("cv1 cv2")
    output = write_block(writer, second, write_block(writer, first, x))
    return _with_shortcut(writer, block, output, x)


def _c2f(writer: GraphWriter, block: Module, x: Map) -> Map:
    entrance, inner, merge = block.parts("cv1 m cv2")
    joined, x = _halves(writer, entrance, x)
    joined += x
    for child in inner.children.values():
        x = write_block(writer, child, x)
        joined += x
    return write_block(writer, merge, joined)


def _c3(writer: GraphWriter, block: Module, x: Map) -> Map:
    entrance, inner, bypass, merge = block.parts("cv1 m cv2 cv3")
    main = write_block(writer, inner, write_block(writer, entrance, x))
    return write_block(writer, merge, main + write_block(writer, bypass, x))


def _c2(writer: GraphWriter, block: Module, x: Map) -> Map:
    entrance, inner, merge = block.parts("cv1 m cv2")
    first, second = _halves(writer, entrance, x)
    return write_block(writer, merge, write_block(writer, inner, first) + second)


def _c2psa(writer: GraphWriter, block: Module, x: Map) -> Map:
    entrance, inner, merge = block.parts("cv1 m cv2")
    first, second = _halves(writer, entrance, x)
    return write_block(writer, merge, first + write_block(writer, inner, second))


def _max_pool(writer: GraphWriter, block: Module, x: Map) -> Map:
    block.require(dilation=1, ceil_mode=False)
    kernel, stride, padding = map(block.side, ("kernel_size", "stride", "padding"))
    node = specs.MaxPool(reads=(writer.value_of(x),), kernel=kernel, stride=stride, padding=padding)
    return writer.write(node, channels_of(x))


def _sppf(writer: GraphWriter, block: Module, x: Map) -> Map:
    entrance, pool, merge = block.parts("cv1 m cv2")
    joined = pooled = write_block(writer, entrance, x)
    if pool.kind != "MaxPool2d":
        pool.refuse("stands where a MaxPool2d should")
    for _ in range(block.get("n", int, 3)):
        pooled = _max_pool(writer, pool, pooled)
        joined += pooled
    return _with_shortcut(writer, block, write_block(writer, merge, joined), x)


def _psa_block(writer: GraphWriter, block: Module, x: Map) -> Map:
    for part in block.parts("attn ffn"):
        x = _with_shortcut(writer, block, write_block(writer, part, x), x)
    return x


def _attention(writer: GraphWriter, block: Module, x: Map) -> Map:
    projections, positions, output = block.parts("qkv pe proj")
    filters = read_filters(projections)
    heads, key, value = (block.get(name, int) for name in ("num_heads", "key_dim", "head_dim"))
    fits = min(heads, key, value) > 0 and filters.spec.outputs == heads * (2 * key + value)
    if not fits or filters.spec.groups > 1:
        block.refuse("has heads that do not fit its projection")
    # The file has each head's query, key and value channels in turn.
    rows = torch.arange(filters.spec.outputs).view(heads, -1).split([key, key, value], dim=1)
    query_rows, key_rows, value_rows = (part.flatten() for part in rows)
    queries_and_keys = writer.convolve(x, filters.for_outputs(torch.cat([query_rows, key_rows])))
    values = writer.convolve(x, filters.for_outputs(value_rows))
    reads = writer.value_of(queries_and_keys), writer.value_of(values)
    node = specs.Attend(reads=reads, heads=heads, scale=block.get("scale", float))
    attended = writer.write(node, channels_of(values))
    return write_block(writer, output, writer.add(write_block(writer, positions, values), attended))


_BLOCKS: dict[str, Callable[[GraphWriter, Module, Map], Map]] = {
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    "Sequential": _sequence,
    "Identity": lambda writer, block, x: x,
    "Upsample": _upsample,
    "MaxPool2d": _max_pool,
    "Bottleneck": _bottleneck,
    "C2f": _c2f,
    "C3k2": _c2f,
    "C3": _c3,
    "C3k": _c3,
    "C2": _c2,
    "C2PSA": _c2psa,
    "SPPF": _sppf,
    "PSABlock": _psa_block,
    "Attention": _attention,
}
