"""Read a recipe's TOML, strictly, into a Recipe."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from kbuild.base.errors import Location, RecipeError, suggest
from kbuild.recipe import keys, values
from kbuild.recipe.cases import read_cases, read_choice
from kbuild.recipe.declarations import (
    check_name,
    parse_arg,
    parse_call,
    parse_overload,
    respell,
    respell_choices,
)
from kbuild.recipe.document import Node, Table
from kbuild.recipe.expr import ELEMENT_FUNCTIONS, Expr, Value, parse
from kbuild.recipe.extras import read_structs, read_symbols
from kbuild.recipe.model import (
    COMPILERS,
    FINISHES,
    Arg,
    Condition,
    KernelCall,
    LaunchSpec,
    PeerSpec,
    Project,
    Recipe,
    Reduction,
    Tolerance,
)
from kbuild.recipe.names import check_names, find_dimensions
from kbuild.recipe.tiling import read_tensor_maps, read_tiling

KEYS = keys.RECIPE
_NAMING_KEYS = ("variants", "params", "let", "formulas")
_HAND_WRITTEN_KEYS = ("source", "launch", "tiling", "tensor_maps", "formulas", "structs", "symbols")
_PASSED_KEYS = ("tensor_maps", "structs")


def load_recipe(path: Path, project: Project) -> Recipe:
    path = Path(os.path.abspath(path))
    document = Node.load(path)
    found = dict(document.items())
    if "run" in found and "args" not in found:
        hint = (
            "run it with `kbuild colocate`, and keep it in a `scenarios` folder below the recipes"
        )
        raise RecipeError("this is a scenario, not a recipe", found["run"].key_where, hint)
    top = document.table(KEYS)
    _refuse_misplaced(top)
    name_node = top.get("name")
    where = name_node.where if name_node else top.node.where
    args = tuple(parse_arg(n, scratch=False) for n in top.need("args", '["x: f32[n]"]').many())
    variants, params = _choices(top, "variants"), _choices(top, "params")
    lets = {check_name(k, n.key_where): values.expression(n) for k, n in top.items("let")}
    scratch = tuple(parse_arg(node, scratch=True) for node in top.many("scratch"))
    args, scratch = (respell(each, {*variants, *params, *lets}) for each in (args, scratch))
    variants, params = (respell_choices(each, (*args, *scratch)) for each in (variants, params))
    outputs = [arg.name for arg in args if arg.is_output]
    source, compiler, flops = top.get("source"), top.get("compiler"), top.get("flops")
    is_plain = source is not None and not source.text().endswith(".j2")
    tiling = read_tiling(top.children["tiling"], KEYS) if top.get("tiling") else None
    launches = tuple(_launch(node, args, bool(tiling)) for node in top.many("launch"))
    if tiling and not top.get("launch"):
        launches = (LaunchSpec(KernelCall("", None, _in_order(args), tiling.where), (), ()),)
    recipe = Recipe(
        path=path,
        project=project,
        where=where,
        name=_recipe_name(top.text("name", path.stem), where),
        version=_version(top.get("version")),
        description=top.text("description"),
        source=values.word(source) if source else None,
        args=args,
        scratch=scratch,
        variants=variants,
        params=params,
        lets=lets,
        dimensions=find_dimensions(args, {*variants, *params, *lets}),
        require=tuple(Condition(values.expression(node)) for node in top.many("require")),
        launches=launches,
        reduction=_reduction(top, outputs),
        tiling=tiling,
        tensor_maps=read_tensor_maps(top, KEYS),
        formulas={
            check_name(key, node.key_where): parse(node.text(), node.where, ELEMENT_FUNCTIONS)
            for key, node in top.items("formulas")
        },
        defines=tuple(map(values.word, top.many("defines"))) if top.get("defines") else None,
        budget={k: values.expression(n) for k, n in _keyed(top, "budget", keys.BUDGET).items()},
        reference={k: values.word(n) for k, n in _keyed(top, "reference", outputs).items()},
        tolerance={k: _tolerance(n) for k, n in _keyed(top, "tolerance", outputs).items()},
        peers=tuple(_peer(key, node) for key, node in top.items("peers")),
        flops=values.expression(flops) if flops else None,
        compiler=compiler.choice(COMPILERS) if compiler else "nvcc" if is_plain else "nvrtc",
        arch=values.architectures(top),
        flags=values.flags(top),
        include=values.folders(top, "include", path.parent),
        structs=read_structs(top),
        symbols=read_symbols(top),
        overrides=tuple(map(values.word, top.many("overrides"))),
    )
    if recipe.reduction is None:
        top.need("source", '"kernel.cu", or describe a [reduction]')
        if not launches:
            empty = top.need("launch", '{ grid = "cdiv(n, 256)", block = 256 }')
            raise empty.error("`launch` is empty")
    elif clash := next(filter(None, map(top.get, _HAND_WRITTEN_KEYS)), None):
        message = f"[reduction] writes the kernels and launches, so `{clash.name}` has no use"
        raise RecipeError(message, clash.key_where, "remove one of the two")
    declared = [
        (k, n.key_where) for key in (*_NAMING_KEYS, *_PASSED_KEYS) for k, n in top.items(key)
    ]
    check_names(recipe, declared)
    return replace(
        recipe,
        cases=read_cases(recipe, top.many("cases"), KEYS),
        bench=read_cases(recipe, top.many("bench"), KEYS),
    )


def _refuse_misplaced(top: Table) -> None:
    """In a table with free keys, a top-level key would be taken for a new name."""
    for key in (*_NAMING_KEYS, *_PASSED_KEYS, "peers", "symbols"):
        if key in top.children and (key,) not in top.node.positions.values:
            for name, node in top.items(key):
                # Recipes had values with these names before they were keys.
                is_free = name in ("structs", "symbols", "overrides")
                if name not in top.children and not is_free and (hint := node.misplaced(KEYS)):
                    raise RecipeError(f"`{name}` ended up inside [{key}]", node.key_where, hint)


def _keyed(top: Table, key: str, allowed: Collection[str]) -> dict[str, Node]:
    node = top.get(key)
    return node.table(allowed, KEYS).children if node else {}


def _recipe_name(name: str, where: Location) -> str:
    if not name.isprintable() or re.search(r"^\.|[/\\]|^$", name) or len(name.encode()) > 200:
        hint = "a name has at most 200 bytes, no slash and no leading dot"
        raise RecipeError(f"{name!r} cannot be a recipe's name", where, hint)
    return name


def _version(node: Node | None) -> str:
    if node and not re.fullmatch(r"[0-9A-Za-z][0-9A-Za-z.+_-]*", node.text()):
        raise node.error(f"{node.value!r} is not a version", 'write it like "1.2.0"')
    return node.text() if node else "0.0.0"


def _choices(top: Table, key: str) -> dict[str, tuple[Value, ...]]:
    choices = {}
    for name, node in top.items(key):
        if not node.many():
            raise node.error(f"`{name}` needs at least one value")
        choices[check_name(name, node.key_where)] = tuple(
            dict.fromkeys(read_choice(item.value, item.where) for item in node.many())
        )
    return choices


def _in_order(args: tuple[Arg, ...]) -> tuple[Expr, ...]:
    return tuple(parse(arg.name, arg.where) for arg in args)


def _launch(node: Node, args: tuple[Arg, ...], is_tiled: bool) -> LaunchSpec:
    table = node.table(keys.LAUNCH, KEYS)
    if not is_tiled:
        table.need("grid", '"cdiv(n, 256)"'), table.need("block", "256")

    def axes(node: Node | None) -> tuple[Expr, ...]:
        if node and not 1 <= len(node.many()) <= 3:
            raise node.error(f"`{node.name}` has one to three axes")
        return tuple(map(values.expression, node.many())) if node else ()

    def optional(key: str) -> Expr | None:
        return values.expression(table.children[key]) if table.get(key) else None

    in_order = _in_order(args)
    call, carveout = table.get("call"), table.get("carveout")
    if table.get("bounds") and not 1 <= len(table.many("bounds")) <= 2:
        hint = "write bounds = 256, or bounds = [256, 2] for two blocks on each SM"
        raise table.children["bounds"].error("`bounds` has one or two numbers", hint)
    return LaunchSpec(
        call=parse_call(call, in_order) if call else KernelCall("", None, in_order, node.key_where),
        grid=axes(table.get("grid")),
        block=axes(table.get("block")),
        cluster=axes(table.get("cluster")),
        smem=optional("smem"),
        carveout=values.carveout(carveout.value, carveout.where) if carveout else None,
        when=optional("when"),
        overlap=optional("overlap"),
        cooperative=optional("cooperative"),
        bounds=tuple(map(values.expression, table.many("bounds"))),
        overload=parse_overload(table) if table.get("overload") else None,
    )


def _reduction(top: Table, outputs: list[str]) -> Reduction | None:
    node = top.get("reduction")
    if node is None:
        return None
    table = node.table(keys.REDUCTION, KEYS)

    def listed(key: str, example: str) -> list[Node]:
        if not (items := table.need(key, example).many()):
            raise table.children[key].error(f"`{key}` is empty", f"write {key} = {example}")
        return items

    def fused(key: str) -> Expr | None:
        found = table.get(key)
        return parse(found.text(), found.where, ELEMENT_FUNCTIONS) if found else None

    op, finish = table.need("op", '"sum"'), table.get("finish")
    op.choice(keys.OPS)
    tuning = {key: table.children[key] for key in keys.REDUCTION_TUNING if table.get(key)}
    return Reduction(
        op=values.word(op),
        inputs=tuple(map(values.word, listed("input", '"x"'))),
        over=tuple(map(values.expression, listed("over", '"cols"'))),
        outputs=tuple(map(values.word, listed("outputs", str(outputs).replace("'", '"')))),
        before=fused("before"),
        after=fused("after"),
        finish=finish.choice(("auto", *FINISHES)) if finish else "auto",
        tuning={key: values.expression(n) for key, n in tuning.items() if n.value != "auto"},
        where=node.key_where,
    )


def _tolerance(node: Node) -> Tolerance:
    bounds = node.table(keys.TOLERANCE).children
    for bound in bounds.values():
        if type(bound.value) not in (int, float) or not 0 <= bound.value < 1e308:
            raise bound.error(f"`{bound.name}` must be a finite number, zero or more")
    return Tolerance(**{key: float(bound.value) for key, bound in bounds.items()})


def _peer(name: str, node: Node) -> PeerSpec:
    if isinstance(node.value, str):
        if name not in keys.PEER:
            hint = f'{suggest(name, keys.PEER)} To name it, write {name} = {{ torch = "..." }}'
            raise RecipeError(f"`{name}` is not a kind of peer", node.key_where, hint)
        return PeerSpec(
            name if name == "torch" else Path(node.text()).stem, name, values.word(node)
        )
    kinds = node.table(keys.PEER).children
    if len(kinds) != 1:
        raise node.error("a peer has either `torch` or `recipe`")
    ((kind, code),) = kinds.items()
    return PeerSpec(name, kind, values.word(code))
