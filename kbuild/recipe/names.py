"""Check that a recipe's names are declared once, known where used, and not circular."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from kbuild.base.errors import Location, RecipeError, suggest
from kbuild.hardware.target import TARGET_NAMES
from kbuild.recipe.declarations import check_name
from kbuild.recipe.expr import Expr, parse
from kbuild.recipe.expr.syntax import UNRESERVED_DTYPES
from kbuild.recipe.model import Arg, Recipe, Word
from kbuild.runtime.dtypes import AMBIGUOUS, DTYPES, dtype_name

_MAX_NESTING = 16
_MAX_NESTED_VALUES = 100_000
MAX_LET_CHAIN = 1000


def find_dimensions(args: Iterable[Arg], declared: Collection[str]) -> tuple[str, ...]:
    """Return the names in the arguments' shapes to which nothing else gives a value."""
    dimensions = []
    for arg in args:
        for size in arg.shape or ():
            for use in size.uses():
                if use.id in UNRESERVED_DTYPES and _is_used_as_dtype(use, size):
                    continue
                if use.id not in declared and "." not in use.id and use.id != "arch":
                    dimensions.append(check_name(use.id, size.locate(use)))
    return tuple(dict.fromkeys(dimensions))


def _is_used_as_dtype(use: ast.Name, size: Expr) -> bool:
    """Return whether this use of a name is within a `sizeof` or an `==`, and so is not a size."""
    for node in ast.walk(size.tree):
        match node:
            case ast.Call(func=ast.Name(id="sizeof")) | ast.Compare(ops=[ast.Eq() | ast.NotEq()]):
                if use in ast.walk(node):
                    return True
    return False


def with_dtype_lets(recipe: Recipe, declared: Iterable[str]) -> Recipe:
    """Add a let such as `f8e4m3 = "'f8e4m3'"` for each unreserved dtype that is used undeclared.

    `declared` has each name that the recipe declares outside `args` and `scratch`.
    """
    expressions = [*recipe.planning_expressions(), *recipe.formulas.values()]
    used = {name for expr in expressions for name in expr.names & UNRESERVED_DTYPES}
    if not used:
        return recipe
    free = sorted(used.difference(declared, value_names(recipe), recipe.buffers))
    lets = {name: parse(repr(name), recipe.where, verbatim=False) for name in free}
    return replace(recipe, lets={**lets, **recipe.lets})


def value_names(recipe: Recipe) -> set[str]:
    """Return every name that a planning expression may use."""
    names = {*recipe.variants, *recipe.params, *recipe.lets, *recipe.number_names}
    names.update(f"{arg.name}.alignment" for arg in recipe.args if arg.shape is not None)
    names.update(recipe.layout_names)
    names.update(("arch", *TARGET_NAMES))
    if recipe.schedule:
        names.update(recipe.schedule.names)
    return names


def let_order(recipe: Recipe) -> list[str]:
    """Return the `let` names, each after those that it uses."""
    lets = recipe.lets
    unordered = set(lets)
    order = []
    for root in lets:
        if root not in unordered:
            continue
        path = [root]  # each let on it uses the next
        while path:
            waiting_for = lets[path[-1]].names & unordered
            if not waiting_for:
                order.append(path.pop())
                unordered.remove(order[-1])
            elif (name := min(waiting_for)) in path:
                cycle = " -> ".join([*path[path.index(name) :], name])
                raise RecipeError(f"`{name}` depends on itself: {cycle}", lets[name].where)
            elif len(path) == MAX_LET_CHAIN:
                raise _chain_too_long(lets[root])
            else:
                path.append(name)
    return order


def with_dependencies(
    names: Iterable[str], lets: Mapping[str, Expr], order: Sequence[str]
) -> set[str]:
    """Return `names`, and every name that they use through the lets in `order`.

    In `order`, each let comes after those that it uses.
    """
    needed = set(names)
    for name in reversed(order):
        if name in needed:
            needed |= lets[name].names
    return needed


def _chain_too_long(let: Expr) -> RecipeError:
    return RecipeError(f"this value rests on a chain of over {MAX_LET_CHAIN} others", let.where)


def check_names(recipe: Recipe, declared: list[tuple[str, Location]]) -> None:
    """`declared` has each name that the recipe declares outside `args` and `scratch`."""
    _check_unique([*((arg.name, arg.where) for arg in (*recipe.args, *recipe.scratch)), *declared])
    known = value_names(recipe)
    if recipe.schedule:
        recipe.schedule.check_names(recipe, known)
    _check_expressions(recipe, known)
    _check_tensor_maps(recipe)
    _check_arrays(recipe)
    _check_nesting(recipe)
    _check_let_chains(recipe)
    _check_arguments(recipe)

    constants = {*recipe.variants, *recipe.params, *recipe.lets}
    for arg in (*recipe.args, *recipe.scratch):
        _check_dtype(arg.dtype, recipe, constants)
    if recipe.schedule:
        for dtype in recipe.schedule.dtypes():
            _check_dtype(dtype, recipe, constants)
    for macro in (*(recipe.defines or ()), *recipe.overrides):
        if macro.text not in constants:
            message = f"`{macro.text}` is not a variant, param or let"
            raise RecipeError(message, macro.where, suggest(macro.text, constants))


def _check_unique(declared: Iterable[tuple[str, Location]]) -> None:
    first: dict[str, Location] = {}
    for name, where in declared:
        if name in first:
            hint = f"the other is on line {first[name].line}"
            raise RecipeError(f"`{name}` is declared twice", where, hint)
        first[name] = where


def _check_expressions(recipe: Recipe, known: set[str]) -> None:
    not_numbers = {
        **dict.fromkeys(recipe.buffers, "buffer"),
        **dict.fromkeys(recipe.tensor_maps, "tensor map"),
        **dict.fromkeys(recipe.structs, "struct"),
        **dict.fromkeys(recipe.arrays, "named array"),
    }
    for expr in (*recipe.planning_expressions(), *recipe.passed()):
        _check_layout_names(recipe, expr, known)
    for expr in recipe.planning_expressions():
        if not expr.names.isdisjoint(not_numbers):
            use = next(use for use in expr.uses() if use.id in not_numbers)
            message = f"`{use.id}` is a {not_numbers[use.id]}, and a number is needed here"
            raise expr.error(use, message)
        expr.check_names(known)
    passable = known | not_numbers.keys()
    for expr in recipe.passed():
        expr.check_names(passable)


def _check_layout_names(recipe: Recipe, expr: Expr, known: set[str]) -> None:
    """Say why a buffer has no such stride, or no `given`."""
    for name in expr.names - known:
        owner, _, part = name.partition(".")
        arg = recipe.buffers.get(owner)
        if arg is None or not (part == "given" or part.startswith("stride")):
            continue
        if arg.role == "scratch":
            message, hint = f"`{owner}` is scratch, which is always there, and dense", ""
        elif part == "given":
            message, hint = f"`{owner}` is not optional", f"declare it as `{owner}: optional ...`"
        else:
            message = f"`{owner}` has no `{part}`"
            hint = f"it has {', '.join(f'`{each}`' for each in arg.stride_names) or 'no axes'}"
        raise expr.error(next(use for use in expr.uses() if use.id == name), message, hint)


def _check_arguments(recipe: Recipe) -> None:
    for arg in recipe.args:
        if arg.has_leading_axes and arg.shape and arg.shape[0].text not in recipe.dimensions:
            hint = "write a name that nothing else defines, such as `*rows`"
            raise RecipeError("only a dimension can follow `*`", arg.shape[0].where, hint)
        if arg.default is not None and arg.name in recipe.dimensions:
            message = f"`{arg.name}` is a dimension, so it cannot have a default"
            raise RecipeError(message, arg.where, "a call takes it from the arrays' shapes")
        if arg.clear and arg.name in recipe.strided_axes:
            message = f"`{arg.name}` is cleared as one block, so it cannot have strides"
            raise RecipeError(message, arg.where, "remove `zero`, and clear it in a launch")
        if arg.is_complex:
            _check_complex(recipe, arg)


def _check_complex(recipe: Recipe, arg: Arg) -> None:
    if arg.name in recipe.strided_axes:
        problem = "have strides"
    elif recipe.schedule and recipe.schedule.writes_kernels:
        problem = f"be used in `[{recipe.schedule.key}]`"
    elif recipe.backward:
        problem = "have a gradient"
    else:
        return
    hint = f"declare its parts as a last axis: `{arg.dtype.text}[..., 2]`"
    raise RecipeError(f"`{arg.name}` is complex, so it cannot {problem}", arg.where, hint)


def _check_nesting(recipe: Recipe) -> None:
    """Refuse a struct that holds itself or points to itself, through any others."""
    contents = {name: list(struct.values()) for name, struct in recipe.structs.items()}
    contents |= {name: list(array.items) for name, array in recipe.arrays.items()}

    def count_values(path: list[str]) -> int:
        count = 0
        for expr in contents[path[-1]]:
            if expr.text in path:
                cycle = " -> ".join([*path[path.index(expr.text) :], expr.text])
                raise RecipeError(f"`{expr}` contains itself: {cycle}", expr.where)
            if expr.text not in contents:
                count += 1
            elif len(path) == _MAX_NESTING:
                message = f"structs and arrays can be nested at most {_MAX_NESTING} deep"
                raise RecipeError(message, expr.where)
            else:
                count += 1 + count_values([*path, expr.text])
                if count > _MAX_NESTED_VALUES:
                    message = f"`{path[-1]}` holds over {_MAX_NESTED_VALUES} values in all"
                    raise RecipeError(message, expr.where, "pass them in a buffer")
        return count

    for name in recipe.structs:
        count_values([name])


def _check_tensor_maps(recipe: Recipe) -> None:
    for tensor_map in recipe.tensor_maps.values():
        buffer = tensor_map.buffer
        if buffer.text not in recipe.buffers:
            message = f"`{buffer.text}` is not a buffer in `args` or `scratch`"
            raise RecipeError(message, buffer.where, suggest(buffer.text, recipe.buffers))


def _check_arrays(recipe: Recipe) -> None:
    for array in recipe.arrays.values():
        first = array.items[0]
        sliced = recipe.buffers.get(first.text)
        if array.is_slices and not (sliced and sliced.shape):
            message = f"`{first}` is not a buffer with an axis to slice"
            raise RecipeError(message, first.where, suggest(first.text, recipe.buffers))
        for item in array.items:
            if item.text in recipe.arrays:
                hint = "its items are buffers, structs, tensor maps or numbers"
                raise RecipeError("an array cannot hold an array", item.where, hint)
            for kind, names in (("tensor maps", recipe.tensor_maps), ("structs", recipe.structs)):
                if (item.text in names) != (first.text in names):
                    raise RecipeError(f"an array of {kind} can hold nothing else", item.where)


def _check_let_chains(recipe: Recipe) -> None:
    depths: dict[str, int] = {}
    for name in let_order(recipe):
        let = recipe.lets[name]
        depths[name] = 1 + max((depths.get(used, 0) for used in let.names), default=0)
        if depths[name] > MAX_LET_CHAIN:
            raise _chain_too_long(let)


def _check_dtype(dtype: Word, recipe: Recipe, constants: Collection[str]) -> None:
    spelled = dtype.text
    if spelled in constants or dtype_name(spelled) in DTYPES:
        return
    if meanings := AMBIGUOUS.get(spelled):
        message = f"`{spelled}` means different types in different places"
        raise RecipeError(message, dtype.where, f"write {meanings}")
    hint = suggest(spelled, [*DTYPES, *recipe.variants])
    if "complex" in spelled.lower() or spelled in ("c64", "c128"):
        hint = "write `complex f32[n]` or `complex f64[n]`, with the type of each part"
    elif "texture" in spelled.lower() or "surface" in spelled.lower():
        hint = "kbuild cannot make a texture or a surface: pass a buffer"
    raise RecipeError(f"unknown dtype `{spelled}`", dtype.where, hint)
