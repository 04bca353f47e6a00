"""Lower `[reduction]` to the keys that a hand-written recipe would use."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from kbuild.base.errors import Location, RecipeError
from kbuild.plan.schedule import split
from kbuild.plan.schedule.problem import Problem, Shape, analyse
from kbuild.recipe.expr import Expr, Value, parse
from kbuild.recipe.model import (
    FINISHES,
    Arg,
    Condition,
    KernelCall,
    LaunchSpec,
    Recipe,
    Reduction,
    Word,
)
from kbuild.recipe.scope import Scope

TEMPLATE = "kbuild/reduction.cu.j2"


def _full(text: str) -> str:
    return text.replace("$", "reduction.")


def _expr(text: str, where: Location) -> Expr:
    return parse(_full(text), where, verbatim=False)


def _product(shape: Shape) -> str:
    return " * ".join(f"({size})" for size in shape) or "1"


def lower_reduction(recipe: Recipe, constants: Scope, knobs: Mapping[str, Value]) -> Recipe:
    reduction = recipe.reduction
    assert reduction
    reduction = replace(reduction, finish=str(knobs.get("reduction.finish", reduction.finish)))
    problem = analyse(reduction, constants)
    for key, expr in reduction.tuning.items():
        if constants.kind(expr) != "int":
            raise RecipeError(f'`{key}` must be "auto" or an integer', expr.where)
    unroll = _unroll(problem, reduction, constants)
    rules = split.COLUMNS if problem.inner else split.ROWS
    reasons = split.FIXED_NOTES if "split" in reduction.tuning else split.AUTO_NOTES
    lets = _lets(problem, reduction, rules, unroll)
    conditions = list(_conditions(problem, reduction))
    for knob, let in (("split", "splits"), ("threads", "threads")):
        if (value := knobs.get(f"reduction.{knob}")) is not None:
            # As a constant it would rule kernels out, and a knob must not change the artifact.
            lets[f"reduction.{let}"] = _expr(f"{value} + 0 * target.sms", reduction.where)
    if "reduction.split" in knobs:
        reasons = split.TUNED_NOTES
        test, message = split.WORTH_TRYING
        conditions.append(Condition(_expr(test, reduction.where), _full(message)))
    notes = [*reasons, *rules.notes, *split.FINISH_NOTES]
    scratch = _scratch(problem, reduction.where)
    return replace(
        recipe,
        source=Word(TEMPLATE, reduction.where),
        lets={**recipe.lets, **lets},
        require=(*recipe.require, *conditions),
        scratch=(*recipe.scratch, *scratch),
        launches=_launches(problem, scratch, reduction.where),
        notes=tuple(Condition(_expr(test, reduction.where), _full(text)) for test, text in notes),
        # Fused multiply-adds could differ between the aligned and the unaligned path.
        flags=("--fmad=false", *recipe.flags),
        template_values={"problem": problem, "unroll": unroll},
    )


def _unroll(problem: Problem, reduction: Reduction, constants: Scope) -> int:
    expr = reduction.tuning.get("unroll")
    if expr is None:
        # Few blocks fit where each thread holds several columns, so each needs more in flight.
        is_light = problem.width <= 4 and len(problem.inputs) == 1 and problem.op != "logsumexp"
        return 8 if problem.inner and is_light else 4
    if not constants.knows(expr):
        raise RecipeError("`unroll` cannot depend on a run-time value", expr.where)
    if (unroll := constants.integer(expr, "`unroll`", least=1)) > 16:
        raise RecipeError(f"`unroll` is at most 16, and is {unroll}", expr.where)
    return unroll


def _lets(
    problem: Problem, reduction: Reduction, rules: split.Rules, unroll: int
) -> dict[str, Expr]:
    finish = split.AUTO_FINISH if reduction.finish == "auto" else reduction.finish
    codes = " else ".join(f"{i} if $finish == {name!r}" for i, name in enumerate(FINISHES, 1))
    texts = {
        "outer": _product(problem.outer),
        "length": _product(problem.reduced),
        "inner": _product(problem.inner),
        "width": str(problem.width),
        "unroll": str(unroll),
        "max_cluster": "target.max_cluster if arch >= 90 else 1",
        **rules.lets,
        **(rules.fixed if "split" in reduction.tuning else {}),
        "splits": split.AUTO_CLUSTER_SPLITS if reduction.finish == "cluster" else split.AUTO_SPLITS,
        "finish": f"'none' if $splits == 1 else {finish!r}",
        "finish_code": f"{codes} else 0",
        "cluster": "$splits if $finish == 'cluster' else 1",
        "stored": "$splits if $finish in ('second-kernel', 'last-block') else 0",
        "merge_threads": (
            f"clamp(next_pow2(cdiv($splits, 4)) * $merge_lanes, 32, {problem.max_threads})"
        ),
        "smem": f"($slots + $cluster) * $held * {problem.state_bytes}",
    }
    lets = {f"reduction.{name}": _expr(text, reduction.where) for name, text in texts.items()}
    for key, expr in reduction.tuning.items():
        lets["reduction.splits" if key == "split" else f"reduction.{key}"] = expr
    return lets


def _conditions(problem: Problem, reduction: Reduction) -> Iterator[Condition]:
    def need(test: str, key: str, message: str) -> Condition:
        written = reduction.over[0] if key == "over" else reduction.tuning.get(key)
        return Condition(_expr(test, written.where if written else reduction.where), _full(message))

    def power_of_two(key: str, least: int, most: str) -> Condition:
        limit = "{$threads}" if most == "$threads" else most
        message = f"`{key}` must be a power of two from {least} to {limit}, and is {{${key}}}"
        return need(f"${key} == next_pow2(${key}) and {least} <= ${key} <= {most}", key, message)

    yield need("$splits >= 1", "split", "`split` must be at least 1, and is {$splits}")
    yield power_of_two("threads", 32, str(problem.max_threads))
    yield power_of_two("lanes", 1, "$threads" if problem.inner else "32")
    message = "a block takes under 2**31 elements, and this split gives it {$chunk}"
    yield need("$chunk < 2**31", "split", message)
    message = "a cluster cannot merge {$splits} splits: here it has at most {$max_cluster} block(s)"
    yield need("$cluster <= $max_cluster", "split", message)
    if problem.op in ("min", "max"):
        yield need("$length > 0", "over", f"an empty axis has no {problem.op}imum")
    if problem.index:
        most = min(problem.index.dtype.limits[1] + 1, 2**32 - 1)
        message = f"`{problem.index.name}` can index {most} elements, and the axis has {{$length}}"
        yield need(f"$length <= {most}", "over", message)


def _scratch(problem: Problem, where: Location) -> list[Arg]:
    def buffer(name: str, dtype: str, shape: Shape, clear: str = "") -> Arg:
        return Arg(f"reduction.{name}", Word(dtype, where), shape, "scratch", clear, where)

    shape = (*problem.outer, _expr("$stored", where), *problem.inner)
    scratch = [buffer("partials", problem.accumulator.name, shape)]
    if problem.extra:
        name = "partial_indices" if problem.index else "partial_sums"
        scratch.append(buffer(name, problem.extra.name, shape))
    tickets = _expr("$tiles if $finish == 'last-block' else 0", where)
    return [*scratch, buffer("tickets", "u32", (tickets,), "clean")]


def _launches(problem: Problem, scratch: list[Arg], where: Location) -> tuple[LaunchSpec, ...]:
    outputs = [operand for operand in (problem.value, problem.index) if operand]
    operands = (*problem.inputs, *problem.late_inputs, *problem.scalars, *outputs)
    names = [*(o.name for o in operands), *(buffer.name for buffer in scratch)]
    names += ["$outer", "$length", "$inner", "$chunk", "$splits"]

    def launch(kernel: str, lanes: str, grid: str, block: str, **more: str) -> LaunchSpec:
        args = tuple(_expr(name, where) for name in (*names, lanes, "$finish_code"))
        keys = {key: _expr(text, where) for key, text in more.items()}
        cluster = (keys.pop("cluster"),) if "cluster" in keys else ()
        call = KernelCall(kernel, None, args, where)
        shape = (_expr(grid, where),), (_expr(block, where),), cluster
        return LaunchSpec(
            call, *shape, keys.get("smem"), when=keys.get("when"), overlap=keys.get("overlap")
        )

    scan = partial(launch, lanes="$lanes", grid="$blocks", block="$threads")
    merge = launch(
        "merge_partials",
        lanes="$merge_lanes",
        grid="cdiv($outer * $inner, $merge_lanes)",
        block="$merge_threads",
        smem=f"$merge_threads // 32 * $merge_lanes * {problem.state_bytes}",
        when="$finish == 'second-kernel'",
        overlap="arch >= 90",
    )
    if problem.inner:
        return scan("reduce_columns", smem="$smem", cluster="$cluster"), merge
    return (
        scan("reduce_short_rows", when="$per_warp"),
        scan("reduce_rows", smem="$smem", cluster="$cluster", when="not $per_warp"),
        merge,
    )
