"""Plan one launch, and check it against the card's limits."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import replace

from kbuild.base.terms import Formula, all_of, any_of, is_known, negate, product, select
from kbuild.hardware.occupancy import percent_for
from kbuild.hardware.target import MAX_BLOCK, MAX_GRID, Target
from kbuild.plan.config import Config
from kbuild.plan.planner.formulas import LaunchFormula
from kbuild.plan.planner.writer import StepWriter
from kbuild.recipe.expr import Expr
from kbuild.recipe.expr.syntax import free_names
from kbuild.recipe.model import LaunchSpec
from kbuild.recipe.values import size_in_bytes
from kbuild.runtime.work import OVERLAPS_CALL, OVERLAPS_STREAM, LaunchConfig

Axes = tuple[Formula, Formula, Formula]


def plan_launch(
    writer: StepWriter,
    config: Config,
    kernel: str,
    spec: LaunchSpec,
    card: Target,
    plan_argument: Callable[[Expr], Formula],
) -> LaunchFormula:
    """A launch is on if its `when` holds and its grid is not empty. Only then is it checked."""
    is_wanted = writer.flag(spec.when, default=True)
    with writer.when(is_wanted):
        grid = _axes(writer, "grid", spec.grid, 0, MAX_GRID)
    is_on = writer.store(all_of(is_wanted, *(size > 0 for size in grid)))
    with writer.when(is_on):
        block = _block(writer, spec, card)
        cluster = _cluster(writer, config, spec, grid, card)
        smem = _shared_memory(writer, spec, card)
        carveout = _carveout(writer, config, spec.carveout, card) if spec.carveout else None
        args = tuple(map(plan_argument, spec.call.args))
        overlap, cooperative = _ordering(writer, config, spec)
    return LaunchFormula(
        grid, block, cluster, smem, carveout, overlap, cooperative, kernel, spec, is_on, args
    )


def plan_block(
    writer: StepWriter, config: Config, spec: LaunchSpec, card: Target
) -> LaunchConfig[Formula]:
    """Plan only what occupancy depends on, as a launch of one block."""
    block = _block(writer, spec, card)
    smem = _shared_memory(writer, spec, card)
    carveout = _carveout(writer, config, spec.carveout, card) if spec.carveout else None
    return LaunchConfig((1, 1, 1), block, (1, 1, 1), smem, carveout, False, False)


def _axes(
    writer: StepWriter, what: str, exprs: Sequence[Expr], least: int, limits: Sequence[int]
) -> Axes:
    sizes: list[Formula] = [1, 1, 1]
    for axis, expr in enumerate(exprs):
        name = f"{what}.{'xyz'[axis]}"
        size = sizes[axis] = writer.integer(expr, name, least)
        hint = f"grid.x takes up to {MAX_GRID[0]} blocks" if what == "grid" and axis else ""
        message = f"{name} is {{size}}, over its limit of {limits[axis]}"
        writer.check(size <= limits[axis], message, expr.where, hint, size=size)
    return sizes[0], sizes[1], sizes[2]


def _block(writer: StepWriter, spec: LaunchSpec, card: Target) -> Axes:
    block = _axes(writer, "block", spec.block, 1, MAX_BLOCK)
    threads = product(*block)
    writer.check(
        threads <= card.threads_per_block,
        "the block has {threads} threads, over the limit of {limit}",
        spec.block[0].where,
        threads=threads,
        limit=card.threads_per_block,
    )
    return block


def _cluster(
    writer: StepWriter, config: Config, spec: LaunchSpec, grid: Axes, card: Target
) -> Axes:
    cluster = _axes(writer, "cluster", spec.cluster, 1, MAX_GRID)
    if not spec.cluster:
        return cluster
    where = spec.cluster[0].where
    blocks = writer.store(product(*cluster), where)
    if config.arch.number < 90:
        message = f"{config.arch} has no clusters"
        writer.check(blocks == 1, message, where, "they need sm_90 or later")
        return cluster
    writer.check(
        blocks <= card.max_cluster,
        "the cluster has {blocks} blocks, over {card}'s limit of {limit}",
        where,
        blocks=blocks,
        card=card.name,
        limit=card.max_cluster,
    )
    message = "the grid {grid} is not a multiple of the cluster {cluster}"
    writer.check(is_multiple(grid, cluster), message, where, grid=grid, cluster=cluster)
    return cluster


def is_multiple(grid: Sequence[Formula], cluster: Sequence[Formula]) -> Formula:
    pairs = zip(grid, cluster, strict=True)
    return all_of(*(size % part == 0 for size, part in pairs if not is_known(part) or part != 1))


def _shared_memory(writer: StepWriter, spec: LaunchSpec, card: Target) -> Formula:
    if spec.smem is None:
        return 0
    smem = writer.integer(spec.smem, "smem")
    writer.check(
        smem <= card.shared_per_block,
        "smem is {smem} bytes, over {card}'s limit of {limit} for a block",
        spec.smem.where,
        smem=smem,
        card=card.name,
        limit=card.shared_per_block,
    )
    return smem


def _carveout(writer: StepWriter, config: Config, expr: Expr, card: Target) -> Formula:
    """The driver takes a percentage, so a size such as "64KB" becomes the least that holds it."""

    def part(node: ast.expr) -> Expr:
        return replace(expr, tree=node, names=free_names(node))

    node = expr.tree
    if writer.kind(node) == "str" and not expr.names <= writer.constants.keys():
        # The text depends on the case. Each text that it may be is written somewhere in it.
        if isinstance(node, ast.Name):
            return _carveout(writer, config, config.recipe.lets[node.id], card)
        if isinstance(node, ast.IfExp):
            test = writer.flag(part(node.test), default=True)
            with writer.when(test):
                if_true = _carveout(writer, config, part(node.body), card)
            with writer.when(writer.store(negate(test))):
                if_false = _carveout(writer, config, part(node.orelse), card)
            return writer.store(select(test, if_true, if_false))
    if expr.names <= writer.constants.keys():
        size = writer.value(expr)
        if (nbytes := size_in_bytes(size)) is not None:
            writer.check(
                nbytes <= card.shared_per_sm,
                "the carveout is {size}, over {card}'s {limit} KB for an SM",
                expr.where,
                size=size,
                card=card.name,
                limit=card.shared_per_sm // 1024,
            )
            return writer.store(percent_for(nbytes, card))
    percent = writer.integer(expr, "carveout")
    hint = 'write a size with its unit, such as "64KB"'
    message = "carveout is a percentage, and is {percent}"
    writer.check(percent <= 100, message, expr.where, hint, percent=percent)
    return percent


def _ordering(writer: StepWriter, config: Config, spec: LaunchSpec) -> tuple[Formula, Formula]:
    """Return what the launch overlaps, and whether it is cooperative."""
    overlap: Formula = 0
    for key, condition, level in (
        ("overlap", spec.overlap, OVERLAPS_CALL),
        ("overlap_stream", spec.overlap_stream, OVERLAPS_STREAM),
    ):
        holds = writer.flag(condition, default=False)
        if condition and config.arch.number < 90:
            message = f"{config.arch} cannot overlap launches"
            writer.check(negate(holds), message, condition.where, f'write {key} = "arch >= 90"')
        overlap = select(holds, level, overlap)
    cooperative = writer.flag(spec.cooperative, default=False)
    if spec.cooperative:
        message = "a cooperative launch needs the whole GPU, so it cannot overlap another"
        writer.check(any_of(negate(cooperative), overlap == 0), message, spec.cooperative.where)
    return overlap, cooperative
