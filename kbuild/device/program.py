"""A plan joined with its artifact: every argument packed, and every launch checked."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from kbuild.build import Built
from kbuild.build.checks import check_occupancy
from kbuild.errors import RecipeError
from kbuild.expr import Expr
from kbuild.occupancy import PARTITIONS, Demand, occupancy
from kbuild.plan import Argument, Axes, Buffer, Plan, Step
from kbuild.rounding import round_up
from kbuild.tensor_map import BoxedView
from kbuild.toolchain.artifact import Kernel, Parameter


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    step: Step
    args: tuple[Buffer | BoxedView | bytes, ...]

    @property
    def cluster(self) -> Axes:
        x, y, z = self.kernel.cluster or self.step.cluster
        return x, y, z

    @property
    def demand(self) -> Demand:
        return self.kernel.demand(math.prod(self.step.block), self.step.smem, self.step.carveout)

    def packed(
        self, addresses: Mapping[str, int], encode: Callable[[BoxedView, int], bytes]
    ) -> Iterator[bytes]:
        """Each argument's bytes, given where the buffers lie and a device's form of tensor map."""
        for arg in self.args:
            if isinstance(arg, BoxedView):
                yield encode(arg, addresses[arg.buffer])
            else:
                yield addresses[arg.name].to_bytes(8, "little") if isinstance(arg, Buffer) else arg


@dataclass(frozen=True)
class Program:
    plan: Plan
    built: Built
    calls: tuple[Call, ...]

    def check(self) -> None:
        """Raises unless the target can make every launch, within the recipe's budget."""
        for call in self.calls:
            _check_fit(call, self.plan)
            _check_residency(call, self.plan)


def bind(plan: Plan, built: Built) -> Program:
    program = join(plan, built)
    program.check()
    return program


def join(plan: Plan, built: Built) -> Program:
    """A program whose launches are not yet checked."""
    kernels = dict(zip(plan.config.kernels, built.artifact.kernels, strict=True))
    calls = []
    for step in plan.steps:
        kernel = kernels[step.kernel]
        triples = zip(step.args, step.launch.call.args, kernel.parameters, strict=True)
        calls.append(Call(kernel, step, tuple(_pack(*triple, kernel) for triple in triples)))
    return Program(plan, built, tuple(calls))


def _pack(
    value: Argument, expr: Expr, parameter: Parameter, kernel: Kernel
) -> Buffer | BoxedView | bytes:
    if isinstance(value, BoxedView):
        return value
    if isinstance(value, Buffer):
        if value.offset_bytes % parameter.alignment:
            raise RecipeError(
                f"`{value.name}` is {value.offset_bytes} bytes off alignment, and `{kernel.name}`"
                f" takes it as {parameter}, which needs a multiple of {parameter.alignment}",
                expr.where,
            )
        return value
    dtype = parameter.dtype
    if parameter.is_pointer or dtype is None or value is None:
        return bytes(parameter.size)  # a null pointer, or a tensor map that is not to be used
    least, most = dtype.limits
    if dtype.kind != "float" and not least <= int(value) <= most:
        raise RecipeError(
            f"`{expr}` is {value}, which does not fit {parameter} of `{kernel.name}`",
            expr.where,
            "make that parameter a `long long`, or rule this size out in `require`",
        )
    with np.errstate(over="ignore"):
        return np.array(value).astype(dtype.numpy).tobytes()


def _check_residency(call: Call, plan: Plan) -> None:
    check_occupancy(plan.config, call.kernel, call.demand, plan.target)
    found, grid = occupancy(call.demand, plan.target), math.prod(call.step.grid)
    if call.step.cooperative and grid > (most := found.resident(math.prod(call.cluster))):
        raise RecipeError(
            f"a cooperative grid must be resident at once: this has {grid} blocks, and"
            f" {plan.target.name} holds {found.blocks} x {plan.target.sms} = {most}",
            call.step.launch.grid[0].where,
            "size the grid from `target.sms`, and loop inside the kernel",
        )


def _check_fit(call: Call, plan: Plan) -> None:
    step, kernel = call.step, call.kernel
    launch, target, threads = step.launch, plan.target, math.prod(step.block)
    if kernel.max_threads and threads > kernel.max_threads:
        message = (
            f"the block has {threads} threads,"
            f" over the __launch_bounds__({kernel.max_threads}) of `{kernel.name}`"
        )
        raise RecipeError(message, launch.block[0].where)
    registers = call.demand.warp_registers * round_up(call.demand.warps, PARTITIONS)
    if registers > target.registers_per_sm:
        raise RecipeError(
            f"{threads} threads of {kernel.registers} registers take {registers},"
            f" over the {target.registers_per_sm} of an SM",
            launch.block[0].where,
            f"use a smaller block, or give `{kernel.name}` __launch_bounds__({threads})",
        )
    if kernel.shared_bytes + step.smem > target.shared_per_block:
        raise RecipeError(
            f"`{kernel.name}` has {kernel.shared_bytes} bytes of static shared"
            f" memory and {step.smem} of dynamic,"
            f" over {target.name}'s limit of {target.shared_per_block} for a block",
            launch.smem.where if launch.smem else launch.call.where,
        )
    if kernel.cluster and launch.cluster and kernel.cluster != step.cluster:
        message = (
            f"`{kernel.name}` has __cluster_dims__{kernel.cluster},"
            f" and the launch asks for {step.cluster}"
        )
        raise RecipeError(message, launch.cluster[0].where)
    if any(size % part for size, part in zip(step.grid, kernel.cluster, strict=False)):
        message = (
            f"the grid {step.grid} is not a multiple of the"
            f" __cluster_dims__{kernel.cluster} of `{kernel.name}`"
        )
        raise RecipeError(message, launch.grid[0].where)
