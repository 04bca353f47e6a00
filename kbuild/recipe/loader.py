"""Read a recipe's TOML, strictly, into a Recipe."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from kbuild.base.errors import Location, RecipeError, display_path, suggest
from kbuild.recipe import keys, values
from kbuild.recipe.bases import load_with_bases
from kbuild.recipe.cases import read_cases, read_choice, read_data, shared_cases
from kbuild.recipe.declarations import (
    check_name,
    normalise_arg_dtypes,
    normalise_dtype_choices,
    parse_arg,
)
from kbuild.recipe.document import Node, Table
from kbuild.recipe.expr import Value
from kbuild.recipe.flags import read_flags
from kbuild.recipe.formula_scalars import with_formula_scalars
from kbuild.recipe.launches import (
    read_arrays,
    read_launches,
    read_structs,
    read_symbols,
    read_tensor_maps,
)
from kbuild.recipe.model import (
    COMPILERS,
    Arg,
    Condition,
    PeerSpec,
    Project,
    Recipe,
    Tolerance,
    Word,
)
from kbuild.recipe.names import check_names, find_dimensions, with_dtype_lets
from kbuild.recipe.schedule import Schedule, Schedules
from kbuild.recipe.shapes import read_shapes, read_tuning
from kbuild.recipe.waivers import read_waivers

DERIVED_SUFFIX = "_backward"  # follows a recipe's name in that of its derived backward
# In these tables, each key declares a name that the recipe's expressions can use.
_DECLARING_TABLES = ("variants", "params", "let", "formulas", "tensor_maps", "structs", "arrays")
# These are keys of a recipe, and a variant, param or let may also have them as its name.
_ALSO_VALID_NAMES = (
    "tile_sizes",
    "structs",
    "symbols",
    "overrides",
    "data",
    "backward",
    "waive",
    "extends",
    "shapes",
    "tuning",
    "compute",
    "allocate_scratch",
    "libraries",
    "prelude",
    "link",
    "arrays",
)
# Beside `source` and `launch`, these are of use only to a hand-written kernel.
_KERNEL_INPUT_KEYS = ("tensor_maps", "formulas", "structs", "arrays", "symbols", "prelude", "link")


def load_recipe(path: Path, project: Project, schedules: Schedules) -> Recipe:
    path = Path(os.path.abspath(path))
    if derived := derived_backward_at(path, project, schedules):
        return derived
    top_keys = keys.recipe_keys(schedules)
    document, bases = load_with_bases(path)
    _refuse_scenario(document)
    top = document.table(top_keys)
    _refuse_misplaced(top, top_keys)

    recipe = _read(top, top_keys, path, project, schedules)
    _check_kernel_source(recipe, top, schedules)
    declared = [
        (name, node.key_where) for key in _DECLARING_TABLES for name, node in top.items(key)
    ]
    recipe = with_dtype_lets(recipe, [name for name, _ in declared])
    recipe = with_formula_scalars(recipe, [name for name, _ in declared])
    check_names(recipe, declared)
    return replace(
        recipe,
        cases=read_cases(recipe, top.many("cases"), top_keys),
        bench=read_cases(recipe, top.many("bench"), top_keys),
        data=read_data(recipe, top.get("data"), top_keys),
        shapes=read_shapes(recipe, top.many("shapes"), top_keys),
        tuning=read_tuning(recipe, top.get("tuning"), top_keys),
        bases=bases,
    )


def _read(
    top: Table, top_keys: Collection[str], path: Path, project: Project, schedules: Schedules
) -> Recipe:
    """Read everything but the cases, which can only be checked against the rest."""

    def children(key: str, allowed: Collection[str]) -> Collection[tuple[str, Node]]:
        node = top.get(key)
        return node.table(allowed, top_keys).children.items() if node else ()

    arg_nodes = top.need("args", '["x: f32[n]"]').many()
    args = tuple(parse_arg(node, scratch=False) for node in arg_nodes)
    variants = _choices(top, "variants")
    params = _choices(top, "params")
    lets = {
        check_name(name, node.key_where): values.expression(node) for name, node in top.items("let")
    }
    scratch = tuple(parse_arg(node, scratch=True) for node in top.many("scratch"))
    value_names = {*variants, *params, *lets}
    args = normalise_arg_dtypes(args, value_names)
    scratch = normalise_arg_dtypes(scratch, value_names)

    outputs = [arg.name for arg in args if arg.is_output]
    dimensions = find_dimensions(args, value_names)
    where = (top.get("name") or top.node).where
    schedule = _schedule(top, args, top_keys, schedules)
    return Recipe(
        path=path,
        project=project,
        where=where,
        name=_recipe_name(top.text("name", path.stem), where),
        version=_version(top.get("version")),
        description=top.text("description"),
        source=top.optional("source", values.word),
        args=args,
        scratch=scratch,
        allocates_scratch=top.optional("allocate_scratch", lambda node: node.expect(bool)) or False,
        variants=normalise_dtype_choices(variants, (*args, *scratch)),
        params=normalise_dtype_choices(params, (*args, *scratch)),
        lets=lets,
        dimensions=dimensions,
        require=tuple(Condition(values.expression(node)) for node in top.many("require")),
        launches=read_launches(top, args, schedule, top_keys),
        schedule=schedule,
        tensor_maps=read_tensor_maps(top, top_keys),
        formulas={
            check_name(name, node.key_where): values.element_expression(node)
            for name, node in top.items("formulas")
        },
        defines=top.optional("defines", values.words),
        budget={name: values.expression(node) for name, node in children("budget", keys.BUDGET)},
        reference=_references(top.get("reference"), outputs, top_keys),
        waivers=read_waivers(top.many("waive"), top_keys),
        backward=top.optional("backward", values.word),
        tolerance={name: _tolerance(node) for name, node in children("tolerance", outputs)},
        peers=tuple(_peer(name, node) for name, node in top.items("peers")),
        flops=top.optional("flops", values.expression),
        compiler=_compiler(top),
        arch=values.architectures(top),
        flags=read_flags(top),
        include=values.folders(top, "include"),
        structs=read_structs(top),
        arrays=read_arrays(top, top_keys),
        symbols=read_symbols(top),
        tile_sizes={
            name: tuple(map(values.expression, node.many()))
            for name, node in children("tile_sizes", dimensions)
        },
        overrides=top.optional("overrides", values.words) or (),
        libraries=top.optional("libraries", values.words) or (),
        prelude=top.optional("prelude", values.word),
        link=top.optional("link", values.words) or (),
    )


def derived_backward(forward: Recipe) -> Recipe:
    """Return the backward that a recipe's schedule derives. Its path is that of no file."""
    assert forward.schedule and forward.backward
    path = forward.path.with_stem(forward.path.stem + DERIVED_SUFFIX)
    if os.path.exists(path):
        message = f"the derived backward takes the place of {display_path(path)}, which exists"
        raise RecipeError(message, forward.backward.where, "name that file here, or rename it")
    backward = forward.schedule.derive_backward(forward)
    return replace(
        backward,
        path=path,
        name=forward.name + DERIVED_SUFFIX,
        backward=None,
        cases=shared_cases(forward.cases, backward),
        bench=shared_cases(forward.bench, backward),
        bases=(forward.where, *forward.bases),
    )


def derived_backward_at(path: Path, project: Project, schedules: Schedules) -> Recipe | None:
    """Return the derived backward that has this path, if there is one."""
    source = path.with_name(path.name.replace(f"{DERIVED_SUFFIX}.toml", ".toml"))
    if source == path or os.path.exists(path) or not os.path.isfile(source):
        return None
    forward = load_recipe(source, project, schedules)
    return derived_backward(forward) if forward.derives_backward else None


def _refuse_scenario(document: Node) -> None:
    if "run" in document.value and "args" not in document.value:
        where = dict(document.items())["run"].key_where
        hint = (
            "run it with `kbuild colocate`, and keep it in a `scenarios` folder below the recipes"
        )
        raise RecipeError("this is a scenario, not a recipe", where, hint)


def _refuse_misplaced(top: Table, top_keys: Collection[str]) -> None:
    """Refuse a top-level key below a [table] header, where it would be taken for a new name."""
    for key in (*_DECLARING_TABLES, "peers", "symbols"):
        if key not in top.children or top.children[key].is_inline:
            continue
        for name, node in top.items(key):
            if name in top.children or name in _ALSO_VALID_NAMES:
                continue
            if hint := node.misplaced(top_keys):
                raise RecipeError(f"`{name}` ended up inside [{key}]", node.key_where, hint)


def _schedule(
    top: Table, args: tuple[Arg, ...], top_keys: Collection[str], schedules: Schedules
) -> Schedule | None:
    present = [key for key in schedules if key in top.children]
    if not present:
        return None
    key, *others = present
    schedule = schedules[key]().read(top.children[key], args, top_keys)
    if schedule.writes_kernels:
        for unused in ("source", "launch", *others, *_KERNEL_INPUT_KEYS):
            if node := top.get(unused):
                message = f"[{key}] writes the kernels and launches, so `{unused}` has no use"
                raise RecipeError(message, node.key_where, "remove one of the two")
    if others:
        message = f"a recipe has one schedule, and this has both [{key}] and [{others[0]}]"
        raise RecipeError(message, top.children[others[0]].key_where, "remove one of the two")
    return schedule


def _check_kernel_source(recipe: Recipe, top: Table, schedules: Schedules) -> None:
    """Require a source and a launch, unless the schedule writes them."""
    if recipe.schedule and recipe.schedule.writes_kernels:
        return
    if recipe.source is None:
        example = '"kernel.cu"'
        for key, schedule_class in schedules.items():
            if schedule_class().writes_kernels:
                example += f", or describe a [{key}]"
        raise top.missing("source", example)
    if not recipe.launches:
        launch = top.need("launch", '{ grid = "cdiv(n, 256)", block = 256 }')
        raise launch.error("`launch` is empty")


def _recipe_name(name: str, where: Location) -> str:
    if not name.isprintable() or re.search(r"^\.|[/\\]|^$", name) or len(name.encode()) > 200:
        hint = "a name has at most 200 bytes, no slash and no leading dot"
        raise RecipeError(f"{name!r} cannot be a recipe's name", where, hint)
    return name


def _version(node: Node | None) -> str:
    if node is None:
        return "0.0.0"
    if not re.fullmatch(r"[0-9A-Za-z][0-9A-Za-z.+_-]*", node.text()):
        raise node.error(f"{node.value!r} is not a version", 'write it like "1.2.0"')
    return node.text()


def _compiler(top: Table) -> str:
    if chosen := top.get("compiler"):
        return chosen.choice(COMPILERS)
    source = top.get("source")
    is_plain_cuda = source is not None and not source.text().endswith(".j2")
    return "nvcc" if is_plain_cuda else "nvrtc"


def _choices(top: Table, key: str) -> dict[str, tuple[Value, ...]]:
    choices = {}
    for name, node in top.items(key):
        items = node.many()
        if not items:
            raise node.error(f"`{name}` needs at least one value")
        distinct = dict.fromkeys(read_choice(item.value, item.where) for item in items)
        choices[check_name(name, node.key_where)] = tuple(distinct)
    return choices


def _references(
    node: Node | None, outputs: list[str], top_keys: Collection[str]
) -> dict[str, Word]:
    """One reference serves all the outputs, or those that a key such as "values, indices" lists."""
    if node is None:
        return {}
    if isinstance(node.value, str):
        return dict.fromkeys(outputs, values.word(node))
    lists = [key for key, _ in node.items() if "," in key]
    references: dict[str, Word] = {}
    for key, child in node.table([*outputs, *lists], top_keys).children.items():
        for name in map(str.strip, key.split(",")):
            if name not in outputs:
                message = f"`{name}` is not an output"
                raise RecipeError(message, child.key_where, suggest(name, outputs))
            if name in references:
                raise RecipeError(f"`{name}` has two references", child.key_where, "keep one")
            references[name] = values.word(child)
    return references


def _tolerance(node: Node) -> Tolerance:
    bounds = node.table(keys.TOLERANCE).children
    for bound in bounds.values():
        if type(bound.value) not in (int, float) or not 0 <= bound.value < 1e308:
            raise bound.error(f"`{bound.name}` must be a finite number, zero or more")
    return Tolerance(**{key: float(bound.value) for key, bound in bounds.items()})


def _peer(name: str, node: Node) -> PeerSpec:
    """Read `NAME = { KIND = "..." }`, or its short form `KIND = "..."`."""
    if name in keys.TORCH_PEER_OPTIONS and not _names_a_kind(node):
        hint = f'write NAME = {{ torch = "...", {name} = ... }}'
        raise RecipeError(f"`{name}` belongs inside one peer's table", node.key_where, hint)
    if isinstance(node.value, str):
        if name not in keys.PEER_KINDS:
            hint = (
                f'{suggest(name, keys.PEER_KINDS)} To name it, write {name} = {{ torch = "..." }}'
            )
            raise RecipeError(f"`{name}` is not a kind of peer", node.key_where, hint)
        label = name if name == "torch" else Path(node.text()).stem
        return PeerSpec(label, kind=name, code=values.word(node))
    table = node.table(keys.PEER)
    kinds = [kind for kind in keys.PEER_KINDS if table.get(kind)]
    if len(kinds) != 1:
        raise node.error("a peer has either `torch` or `recipe`")
    (kind,) = kinds
    for key in keys.TORCH_PEER_OPTIONS:
        if kind != "torch" and (option := table.get(key)):
            raise RecipeError(f"only a torch peer has `{key}`", option.key_where, "remove it")
    compiles = table.get("compile")
    setup = tuple(
        (check_name(key, child.key_where), values.word(child))
        for key, child in table.items("setup")
    )
    is_compiled = compiles.expect(bool) if compiles else True
    return PeerSpec(name, kind, values.word(table.children[kind]), is_compiled, setup)


def _names_a_kind(node: Node) -> bool:
    return isinstance(node.value, dict) and any(kind in node.value for kind in keys.PEER_KINDS)
