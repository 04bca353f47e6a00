"""Check that a compiled kernel can be launched as planned, and within the recipe's budget."""

from __future__ import annotations

from kbuild.base.errors import CheckFailed, RecipeError
from kbuild.base.terms import Formula, all_of, any_of, product, select
from kbuild.hardware.occupancy import BlockResources, Occupancy, occupancy
from kbuild.hardware.target import Target, default_target
from kbuild.plan.artifact import CompiledKernel
from kbuild.plan.config import Config
from kbuild.plan.planner.formulas import LaunchFormula
from kbuild.plan.planner.launches import is_multiple, plan_block
from kbuild.plan.planner.steps import run
from kbuild.plan.planner.writer import StepWriter
from kbuild.recipe.model import LaunchSpec


def check_resources(
    writer: StepWriter, config: Config, kernel: CompiledKernel, launch: LaunchFormula, card: Target
) -> None:
    resources = BlockResources.of(kernel.function(), launch)
    _check_block_fits(writer, kernel, launch, resources, card)
    if kernel.cluster:
        _check_cluster_dims(writer, kernel, launch)
    if "occupancy" in config.recipe.budget and not config.is_traced:
        _check_budget(writer, config, kernel, _occupancy(writer, resources, card))
    if launch.spec.cooperative:
        with writer.when(launch.cooperative):
            _check_all_resident(writer, kernel, launch, _occupancy(writer, resources, card))


def check_constant_occupancy(config: Config, kernel: CompiledKernel, spec: LaunchSpec) -> None:
    """Hold a launch to the budget for occupancy right now, if no case can change its block."""
    exprs = (*spec.block, *filter(None, (spec.smem, spec.carveout)))
    if config.is_traced or not all(expr.names <= config.constants.keys() for expr in exprs):
        return
    card = default_target(config.arch)
    writer = StepWriter(config.constants, {}, config.recipe.where)
    resources = BlockResources.of(kernel.function(), plan_block(writer, config, spec, card))
    _check_budget(writer, config, kernel, _occupancy(writer, resources, card))
    run(writer.steps, dict(config.constants))


def _occupancy(writer: StepWriter, resources: BlockResources, card: Target) -> Occupancy:
    limits = occupancy(resources, card).limits
    return Occupancy(resources, card, {name: writer.store(limits[name]) for name in limits})


def _check_block_fits(
    writer: StepWriter,
    kernel: CompiledKernel,
    launch: LaunchFormula,
    resources: BlockResources,
    card: Target,
) -> None:
    spec = launch.spec
    if kernel.max_threads:
        writer.check(
            resources.threads <= kernel.max_threads,
            "the block has {threads} threads, over the __launch_bounds__({limit}) of `{kernel}`",
            spec.block[0].where,
            threads=resources.threads,
            limit=kernel.max_threads,
            kernel=kernel.name,
        )
    writer.check(
        resources.allocated_registers <= card.registers_per_sm,
        "{threads} threads of {registers} registers take {total}, over the {limit} of an SM",
        spec.block[0].where,
        "use a smaller block, or give `{kernel}` __launch_bounds__({threads})",
        threads=resources.threads,
        registers=kernel.registers,
        total=resources.allocated_registers,
        limit=card.registers_per_sm,
        kernel=kernel.name,
    )
    if kernel.shared_bytes:
        writer.check(
            resources.shared_bytes <= card.shared_per_block,
            "`{kernel}` has {static} bytes of static shared memory and {dynamic} of dynamic,"
            " over {card}'s limit of {limit} for a block",
            spec.smem.where if spec.smem else spec.call.where,
            kernel=kernel.name,
            static=kernel.shared_bytes,
            dynamic=launch.smem,
            card=card.name,
            limit=card.shared_per_block,
        )


def _check_cluster_dims(writer: StepWriter, kernel: CompiledKernel, launch: LaunchFormula) -> None:
    spec = launch.spec
    if spec.cluster:
        pairs = zip(launch.cluster, kernel.cluster, strict=True)
        writer.check(
            all_of(*(asked == fixed for asked, fixed in pairs)),
            "`{kernel}` has __cluster_dims__{fixed}, and the launch asks for {asked}",
            spec.cluster[0].where,
            kernel=kernel.name,
            fixed=kernel.cluster,
            asked=launch.cluster,
        )
    writer.check(
        is_multiple(launch.grid, kernel.cluster),
        "the grid {grid} is not a multiple of the __cluster_dims__{fixed} of `{kernel}`",
        spec.grid[0].where,
        grid=launch.grid,
        fixed=kernel.cluster,
        kernel=kernel.name,
    )


def _check_all_resident(
    writer: StepWriter, kernel: CompiledKernel, launch: LaunchFormula, found: Occupancy
) -> None:
    blocks = product(*launch.grid)
    resident = found.resident(product(*(kernel.cluster or launch.cluster)))
    writer.check(
        blocks <= resident,
        "a cooperative grid must be resident at once: this has {blocks} blocks,"
        " and {card} holds {per_sm} x {sms} = {resident}",
        launch.spec.grid[0].where,
        "size the grid from `target.sms`, and loop inside the kernel",
        blocks=blocks,
        card=found.target.name,
        per_sm=found.blocks,
        sms=found.target.sms,
        resident=resident,
    )


def _check_budget(
    writer: StepWriter, config: Config, kernel: CompiledKernel, found: Occupancy
) -> None:
    expr = config.recipe.budget["occupancy"]
    least = config.scope().value(expr)
    is_share = isinstance(least, float)
    if isinstance(least, str) or not 0 <= least <= (1 if is_share else 32):
        hint = "write a share of the SM's warps such as 0.5, or a whole number of blocks"
        raise RecipeError(f"{least!r} is not an occupancy", expr.where, hint)

    # The hint names each resource that is a limit, so each has a field that may be empty.
    limits: dict[str, Formula] = {}
    has_earlier: Formula = False
    for name, blocks in found.limits.items():
        is_limit = blocks == found.blocks
        limits[f"{name}_limit"] = select(is_limit, select(has_earlier, f" and {name}", name), "")
        has_earlier = any_of(has_earlier, is_limit)
    writer.check(
        (found.share if is_share else found.blocks) >= least,
        "`{kernel}` has {blocks} block(s) for each SM, {share:.0%} occupancy,"
        " under its budget of {wanted}",
        expr.where,
        f"it is limited by {''.join(f'{{{field}}}' for field in limits)}: see `kbuild occupancy`",
        CheckFailed,
        kernel=kernel.name,
        blocks=found.blocks,
        share=found.share,
        wanted=f"{least:.0%}" if is_share else f"{least} block(s)",
        **limits,
    )
