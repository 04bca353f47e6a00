"""Printing for `kbuild occupancy`."""

from __future__ import annotations

from kbuild.cli.output import Output, size_text, table
from kbuild.measure.occupancy import KernelOccupancy, LaunchOccupancy, OccupancyOutcome
from kbuild.plan.plan import Plan
from kbuild.recipe.cases import describe


def print_occupancy(output: Output, plan: Plan, outcome: OccupancyOutcome) -> None:
    output.say(f"{plan.config.label} on {plan.target.name}: {describe(plan.case)}")
    if not plan.launches:
        output.say("  no launches: there is nothing to do")
    for launch, kernel in zip(outcome.launches, outcome.result.kernels, strict=True):
        block = kernel.block
        output.say(
            f"  {kernel.name}: {kernel.grid_blocks} block(s) of {block.threads} threads,"
            f" {block.registers} registers, {size_text(block.shared_bytes)} of shared memory"
        )
        resident = f"{kernel.blocks_per_sm} block(s), {kernel.warps_per_sm} warps"
        carveout = "by default" if block.carveout is None else f"at {block.carveout}%"
        rows = [
            ("each SM", f"{resident}, {kernel.occupancy:.0%} occupancy"),
            ("limits", _limits(kernel)),
            ("carveout", f"the {kernel.carveout_step_bytes >> 10} KB step {carveout}"),
            ("waves", _waves(launch)),
        ]
        rows += [("would help", f"{advice.change}: {advice.effect}") for advice in kernel.advice]
        output.say(table(rows, "    "))
    if outcome.error:
        output.fail(outcome.error)


def _limits(kernel: KernelOccupancy) -> str:
    return ", ".join(
        f"{name} {blocks} (binds)" if name in kernel.limited_by else f"{name} {blocks}"
        for name, blocks in kernel.limits.items()
    )


def _waves(launch: LaunchOccupancy) -> str:
    waves = launch.waves
    # A cluster must fit within one GPC, so larger clusters may leave more SMs unused.
    bound = "at least " if launch.cluster_blocks > 2 else ""
    return (
        f"{bound}{waves.count:.2f}; the last has {waves.last_blocks} block(s),"
        f" with {min(waves.idle, 0.99):.0%} of the slots and {waves.idle_sms} SM(s) idle"
    )
