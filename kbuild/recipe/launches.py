"""Read `launch`, and what a launch passes beside buffers and scalars.

Those are `tensor_maps`, `structs`, `arrays` and `symbols`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from kbuild.base.errors import RecipeError, suggest
from kbuild.recipe import keys, values
from kbuild.recipe.declarations import IDENTIFIER, check_name, parse_call, parse_overload
from kbuild.recipe.document import Node, Table
from kbuild.recipe.expr import Expr, parse
from kbuild.recipe.model import Arg, ArraySpec, KernelCall, LaunchSpec, TensorMapSpec, Word
from kbuild.recipe.schedule import Schedule


def read_launches(
    top: Table, args: tuple[Arg, ...], schedule: Schedule | None, top_keys: Collection[str]
) -> tuple[LaunchSpec, ...]:
    if schedule and schedule.writes_kernels:
        return ()
    all_args = tuple(parse(arg.name, arg.where) for arg in args)
    needs_sizes = True
    if schedule and schedule.sizes_launches:
        needs_sizes = False
        if top.get("launch") is None:
            only_kernel = KernelCall("", None, all_args, top.children[schedule.key].key_where)
            return (LaunchSpec(only_kernel, grid=(), block=()),)
    return tuple(
        _launch(node.table(keys.LAUNCH, top_keys), args, all_args, needs_sizes)
        for node in top.many("launch")
    )


def _launch(
    table: Table, args: tuple[Arg, ...], all_args: tuple[Expr, ...], needs_sizes: bool
) -> LaunchSpec:
    if needs_sizes:
        table.need("grid", '"cdiv(n, 256)"')
        table.need("block", "256")
    bounds = table.get("bounds")
    if bounds and not 1 <= len(bounds.many()) <= 2:
        hint = "write bounds = 256, or bounds = [256, 2] for two blocks on each SM"
        raise bounds.error("`bounds` has one or two numbers", hint)
    if call_node := table.get("call"):
        call = parse_call(call_node, all_args)
    else:
        call = KernelCall("", None, all_args, table.node.key_where)
    return LaunchSpec(
        call=call,
        grid=table.optional("grid", _xyz) or (),
        block=table.optional("block", _xyz) or (),
        cluster=table.optional("cluster", _xyz) or (),
        smem=table.optional("smem", values.expression),
        carveout=table.optional("carveout", lambda node: values.carveout(node.value, node.where)),
        when=table.optional("when", values.expression),
        overlap=table.optional("overlap", values.expression),
        overlap_stream=table.optional("overlap_stream", values.expression),
        cooperative=table.optional("cooperative", values.expression),
        bounds=tuple(map(values.expression, table.many("bounds"))),
        overload=parse_overload(table) if table.get("overload") else None,
        speculative_reads=_speculative_reads(table, args),
    )


def _speculative_reads(table: Table, args: tuple[Arg, ...]) -> tuple[Word, ...]:
    names = table.optional("speculative_reads", values.words) or ()
    inputs = [arg.name for arg in args if arg.is_input and arg.shape is not None]
    for name in names:
        if name.text not in inputs:
            hint = suggest(name.text, inputs)
            raise RecipeError(f"`{name.text}` is not an input buffer", name.where, hint)
        if not (table.get("overlap") or table.get("overlap_stream")):
            message = "only a launch that starts early can read anything speculatively"
            raise RecipeError(message, name.where, "add `overlap_stream = true`")
    return names


def _xyz(node: Node) -> tuple[Expr, ...]:
    sizes = node.many()
    if not 1 <= len(sizes) <= 3:
        raise node.error(f"`{node.name}` has one to three axes")
    return tuple(map(values.expression, sizes))


def read_tensor_maps(top: Table, top_keys: Collection[str]) -> dict[str, TensorMapSpec]:
    maps = {}
    for name, node in top.items("tensor_maps"):
        table = node.table(keys.TENSOR_MAP, top_keys)
        maps[name] = TensorMapSpec(
            name=check_name(name, node.key_where),
            buffer=values.word(table.need("buffer", '"x"')),
            box=_expressions(table.need("box", "[64, 64]")),
            shape=table.optional("shape", _expressions),
            strides=table.optional("strides", _expressions),
            swizzle=table.optional("swizzle", values.expression),
            when=table.optional("when", values.expression),
            where=node.key_where,
        )
    return maps


def _expressions(node: Node) -> tuple[Expr, ...]:
    if not node.many():
        raise node.error(f"`{node.name}` is empty")
    return tuple(map(values.expression, node.many()))


def read_structs(top: Table) -> dict[str, dict[str, Expr]]:
    structs = {}
    for name, node in top.items("structs"):
        node.expect(dict)
        check_name(name, node.key_where)
        structs[name] = dict(_members("", node))
    return structs


def _members(path: str, node: Node) -> Iterator[tuple[str, Expr]]:
    """Yield each innermost member under its C++ name, such as `size.x` or `strides[0]`."""
    if isinstance(node.value, list):
        for index, item in enumerate(node.many()):
            yield from _members(f"{path}[{index}]", item)
    elif isinstance(node.value, dict):
        for key, child in node.items():
            if not re.fullmatch(IDENTIFIER, key):
                hint = "a table stands for a nested struct, and a list for an array"
                raise RecipeError(f"`{key}` is not a member's name", child.key_where, hint)
            yield from _members(f"{path}.{key}" if path else key, child)
    else:
        yield path, values.expression(node)


def read_arrays(top: Table, top_keys: Collection[str]) -> dict[str, ArraySpec]:
    arrays = {}
    for name, node in top.items("arrays"):
        check_name(name, node.key_where)
        if isinstance(node.value, dict):
            buffer = node.table(keys.SLICES, top_keys).need("slices", '"x"')
            arrays[name] = ArraySpec((values.expression(buffer),), is_slices=True)
        elif isinstance(node.value, list):
            arrays[name] = ArraySpec(_expressions(node))
        else:
            raise node.wrong_type('a list such as ["a", "b"], or { slices = "x" }')
    return arrays


def read_symbols(top: Table) -> dict[str, Expr]:
    symbols = {}
    for name, node in top.items("symbols"):
        if not re.fullmatch(rf"{IDENTIFIER}(::{IDENTIFIER})*", name):
            raise RecipeError(f"`{name}` is not a variable's name", node.key_where)
        symbols[name] = values.expression(node)
    return symbols
