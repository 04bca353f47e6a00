"""Lower `[reduction]` to the keys that a hand-written recipe would use.

`$name` stands for `reduction.name`. Verdicts' keys hash the text of these lets and conditions,
messages included, so a change to one makes users verify their reductions again.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from kbuild.base.errors import Location, RecipeError
from kbuild.plan.schedule.reduction import split
from kbuild.plan.schedule.reduction.problem import Problem, Shape
from kbuild.plan.schedule.reduction.strides import Strides, read_strides
from kbuild.plan.schedule.shorthand import Shorthand, product
from kbuild.recipe.expr import Expr, Value
from kbuild.recipe.model import Arg, Condition, KernelCall, LaunchSpec, Recipe, Word
from kbuild.recipe.scope import Scope

if TYPE_CHECKING:
    from kbuild.plan.schedule.reduction.schedule import Reduction

_TEMPLATE = "kbuild/reduction.cu.j2"
_STRIDED_TEMPLATE = "kbuild/reduction_strided.cu.j2"
_STRIDED_KERNELS = {
    "reduce_short_rows": "strided_short_rows",
    "reduce_rows": "strided_rows",
    "reduce_columns": "strided_columns",
    "merge_partials": "strided_merge",
}
_MAX_UNROLL = 16
_SHORTHAND = Shorthand("reduction")
_expr = _SHORTHAND.expr
_condition = _SHORTHAND.condition


def lower_reduction(reduction: Reduction, constants: Scope, knobs: Mapping[str, Value]) -> Recipe:
    recipe = constants.recipe
    where = reduction.where
    problem = Problem(reduction, constants)
    for key, expr in reduction.tuning.items():
        if constants.kind(expr) != "int":
            raise RecipeError(f'`{key}` must be "auto" or an integer', expr.where)
    rules = split.COLUMNS if problem.inner else split.ROWS
    finish = str(knobs.get("reduction.finish", reduction.finish))
    lets = _lets(problem, reduction, rules, finish, _unroll(problem, reduction, constants))
    tuned_lets = {
        _let_name(key): _expr(str(knobs[f"reduction.{key}"]), where)
        for key in ("split", "threads")
        if f"reduction.{key}" in knobs
    }

    conditions = list(_conditions(problem, reduction))
    if "reduction.split" in knobs:
        split_notes = split.TUNED_NOTES
        test, message = split.WORTH_TRYING
        conditions.append(_condition(test, where, message))
    elif "split" in reduction.tuning:
        split_notes = split.FIXED_NOTES
    else:
        split_notes = split.AUTO_NOTES
    notes = [*split_notes, *rules.notes, *split.FINISH_NOTES]

    scratch = _scratch(problem, where)
    template = _TEMPLATE
    launches = _launches(problem, scratch, where)
    if strides := read_strides(problem, recipe):
        template = _STRIDED_TEMPLATE
        lets["reduction.strided"] = _expr(strides.any_differs, where)
        launches = tuple(_with_strided_launches(problem, launches, strides, where))
    return replace(
        recipe,
        source=Word(template, where),
        lets={**recipe.lets, **lets, **tuned_lets},
        # As constants these would rule kernels out, and a knob must not change the artifact.
        runtime_lets=frozenset(tuned_lets),
        require=(*recipe.require, *conditions),
        scratch=(*recipe.scratch, *scratch),
        launches=launches,
        notes=tuple(_condition(test, where, message) for test, message in notes),
        # Fused multiply-adds could differ between the aligned and the unaligned path.
        flags=("--fmad=false", *recipe.flags),
    )


def _let_name(key: str) -> str:
    """Return the let that a tuning key or a knob sets."""
    return "reduction.splits" if key == "split" else f"reduction.{key}"


def _elements(shape: Shape) -> str:
    return product(f"({size})" for size in shape)


def _unroll(problem: Problem, reduction: Reduction, constants: Scope) -> int:
    expr = reduction.tuning.get("unroll")
    if expr is None:
        # Few blocks fit on an SM when each thread holds several columns, so each thread needs
        # more loads in flight, if it has the registers for them.
        is_light = problem.width <= 4 and len(problem.inputs) == 1 and problem.op != "logsumexp"
        return 8 if problem.inner and is_light else 4
    if not constants.knows(expr):
        raise RecipeError("`unroll` cannot depend on a run-time value", expr.where)
    unroll = constants.integer(expr, "`unroll`", least=1)
    if unroll > _MAX_UNROLL:
        raise RecipeError(f"`unroll` is at most {_MAX_UNROLL}, and is {unroll}", expr.where)
    return unroll


def _lets(
    problem: Problem, reduction: Reduction, rules: split.SplitRules, finish: str, unroll: int
) -> dict[str, Expr]:
    if finish == "auto":
        finish = split.AUTO_FINISH
    finish_codes = " else ".join(
        f"{code} if $finish == {name!r}" for code, name in enumerate(split.FINISHES, 1)
    )
    texts = {
        "outer": _elements(problem.outer),
        "length": _elements(problem.reduced),
        "inner": _elements(problem.inner),
        "width": str(problem.width),
        "unroll": str(unroll),
        "max_cluster": "target.max_cluster if arch >= 90 else 1",
        **rules.lets,
        "splits": split.AUTO_CLUSTER_SPLITS if finish == "cluster" else split.AUTO_SPLITS,
        "finish": f"'none' if $splits == 1 else {finish!r}",
        "finish_code": f"{finish_codes} else 0",
        "cluster": "$splits if $finish == 'cluster' else 1",
        "stored": "$splits if $finish in ('second-kernel', 'last-block') else 0",
        "merge_threads": (
            f"clamp(next_pow2(cdiv($splits, 4)) * $merge_lanes, 32, {problem.max_threads})"
        ),
        "smem": f"($slots + $cluster) * $held * {problem.state_bytes}",
    }
    if "split" in reduction.tuning:
        texts.update(rules.lets_for_fixed_split)
    lets = {f"reduction.{name}": _expr(text, reduction.where) for name, text in texts.items()}
    for key, expr in reduction.tuning.items():
        lets[_let_name(key)] = expr
    return lets


def _conditions(problem: Problem, reduction: Reduction) -> Iterator[Condition]:
    def at(key: str) -> Location:
        written = reduction.tuning.get(key)
        return written.where if written else reduction.where

    def power_of_two(key: str, least: int, most: str) -> Condition:
        shown_most = "{$threads}" if most == "$threads" else most
        test = f"${key} == next_pow2(${key}) and {least} <= ${key} <= {most}"
        message = f"`{key}` must be a power of two from {least} to {shown_most}, and is {{${key}}}"
        return _condition(test, at(key), message)

    yield _condition("$splits >= 1", at("split"), "`split` must be at least 1, and is {$splits}")
    yield power_of_two("threads", 32, str(problem.max_threads))
    yield power_of_two("lanes", 1, "$threads" if problem.inner else "32")
    message = "a block takes under 2**31 elements, and this split gives it {$chunk}"
    yield _condition("$chunk < 2**31", at("split"), message)
    message = "a cluster cannot merge {$splits} splits: here it has at most {$max_cluster} block(s)"
    yield _condition("$cluster <= $max_cluster", at("split"), message)
    at_over = reduction.over[0].where
    if problem.op in ("min", "max"):
        yield _condition("$length > 0", at_over, f"an empty axis has no {problem.op}imum")
    if problem.index:
        _, greatest_index = problem.index.dtype.limits
        most = min(greatest_index + 1, 2**32 - 1)  # the kernels hold an index in 32 bits
        message = f"`{problem.index.name}` can index {most} elements, and the axis has {{$length}}"
        yield _condition(f"$length <= {most}", at_over, message)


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
    operands = (*problem.inputs, *problem.late_inputs, *problem.scalars, *problem.outputs)
    common_args = [operand.name for operand in operands]
    common_args += [buffer.name for buffer in scratch]
    common_args += ["$outer", "$length", "$inner", "$chunk", "$splits"]

    def expr(text: str) -> Expr:
        return _expr(text, where)

    def call(kernel: str, lanes: str) -> KernelCall:
        args = tuple(map(expr, (*common_args, lanes, "$finish_code")))
        return KernelCall(kernel, None, args, where)

    grid = (expr("$blocks"),)
    block = (expr("$threads"),)
    by_blocks = LaunchSpec(
        call("reduce_columns" if problem.inner else "reduce_rows", "$lanes"),
        grid,
        block,
        cluster=(expr("$cluster"),),
        smem=expr("$smem"),
        when=None if problem.inner else expr("not $per_warp"),
    )
    merge = LaunchSpec(
        call("merge_partials", "$merge_lanes"),
        grid=(expr("cdiv($outer * $inner, $merge_lanes)"),),
        block=(expr("$merge_threads"),),
        smem=expr(f"$merge_threads // 32 * $merge_lanes * {problem.state_bytes}"),
        when=expr("$finish == 'second-kernel'"),
        overlap=expr("arch >= 90"),
    )
    if problem.inner:
        return by_blocks, merge
    by_warps = LaunchSpec(call("reduce_short_rows", "$lanes"), grid, block, when=expr("$per_warp"))
    return by_warps, by_blocks, merge


def _with_strided_launches(
    problem: Problem, launches: Iterable[LaunchSpec], strides: Strides, where: Location
) -> Iterator[LaunchSpec]:
    """Follow each launch with the one that replaces it when a buffer is not dense.

    Dense buffers keep kernels of their own, so they pay nothing for strides.
    """
    stride_args = tuple(_expr(text, where) for text in strides.arguments)
    for launch in launches:
        call = launch.call
        if problem.inner and call.kernel == "merge_partials":
            yield launch  # it reads only scratch, and the results of columns are dense
            continue
        also = f" and {launch.when}" if launch.when else ""
        yield replace(launch, when=_expr(f"not $strided{also}", where))
        call = replace(call, kernel=_STRIDED_KERNELS[call.kernel], args=call.args + stride_args)
        yield replace(launch, call=call, when=_expr(f"$strided{also}", where))
