"""A plan joined with its artifact: every argument packed, and every launch checked."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from kbuild.base.errors import RecipeError
from kbuild.build.checks import check_occupancy
from kbuild.build.results import CompiledConfig
from kbuild.hardware.occupancy import PARTITIONS, BlockResources, occupancy
from kbuild.plan.artifact import CompiledKernel, Parameter
from kbuild.plan.plan import Axes, Buffer, KernelArgument, Plan, PlannedLaunch, Struct
from kbuild.plan.tensor_map import BoxedView
from kbuild.recipe.expr import Expr, Value
from kbuild.runtime.rounding import round_up
from kbuild.runtime.work import Blob, blob


@dataclass(frozen=True)
class Call:
    kernel: CompiledKernel
    step: PlannedLaunch
    args: tuple[Blob | BoxedView, ...]

    @property
    def cluster(self) -> Axes:
        x, y, z = self.kernel.cluster or self.step.cluster
        return x, y, z

    @property
    def demand(self) -> BlockResources:
        return self.kernel.demand(math.prod(self.step.block), self.step.smem, self.step.carveout)

    def packed(
        self, addresses: Mapping[str, int], encode: Callable[[BoxedView, int], bytes]
    ) -> Iterator[bytes]:
        """Each argument's bytes, given where the buffers lie and a device's form of tensor map."""
        for arg in self.args:
            if isinstance(arg, BoxedView):
                yield encode(arg, addresses[arg.buffer])
            else:
                yield filled(arg, addresses)


@dataclass(frozen=True)
class Program:
    plan: Plan
    built: CompiledConfig
    calls: tuple[Call, ...]
    symbols: tuple[tuple[str, str | Blob], ...]  # each variable, and a buffer's name or its bytes

    def check(self) -> None:
        """Raises unless the target can make every launch, within the recipe's budget."""
        for call in self.calls:
            _check_fit(call, self.plan)
            _check_residency(call, self.plan)


def bind(plan: Plan, built: CompiledConfig, passed: Collection[str] = ()) -> Program:
    program = join(plan, built, passed)
    program.check()
    return program


def join(plan: Plan, built: CompiledConfig, passed: Collection[str] = ()) -> Program:
    """A program whose launches are not yet checked. The `passed` scalars are left as patches."""
    config, artifact = plan.config, built.artifact

    def pack(
        value: KernelArgument, expr: Expr, parameter: Parameter, owner: str, user: str
    ) -> Blob:
        fields = [(0, parameter, value, expr)]
        if isinstance(value, Struct):
            exprs = config.recipe.structs[value.name]
            facts = [artifact.layout(owner, name) for name in exprs]
            fields = [(f.offset, f.type, value.members[f.member], exprs[f.member]) for f in facts]
        # None is a tensor map that is not to be used.
        found = [(at, *_field(p, v, e, user, passed)) for at, p, v, e in fields if v is not None]
        return blob(parameter.size, found)

    kernels = dict(zip(config.kernels, artifact.kernels, strict=True))
    calls = []
    for step in plan.launches:
        kernel = kernels[step.kernel]
        triples = enumerate(zip(step.args, step.launch.call.args, kernel.parameters, strict=True))
        args = tuple(
            value
            if isinstance(value, BoxedView)
            else pack(value, expr, parameter, config.owner(step.kernel, position), kernel.name)
            for position, (value, expr, parameter) in triples
        )
        calls.append(Call(kernel, step, args))
    symbols: list[tuple[str, str | Blob]] = []
    for name, value in plan.symbols.items():
        fact, expr = artifact.layout(name), config.recipe.symbols[name]
        if not isinstance(value, Buffer) or fact.type.is_pointer:
            symbols.append((fact.symbol, pack(value, expr, fact.type, name, name)))
        elif value.nbytes <= fact.type.size:
            symbols.append((fact.symbol, value.name))
        else:
            message = f"`{value.name}` is {value}, and `{name}` holds only {fact.type.size} bytes"
            raise RecipeError(message, expr.where, "rule this size out in `require`")
    return Program(plan, built, tuple(calls), tuple(symbols))


def _field(
    parameter: Parameter, value: KernelArgument, expr: Expr, user: str, passed: Collection[str]
) -> tuple[str, Value]:
    """A dtype, and a number or the name of a patch."""
    if isinstance(value, Buffer):
        if value.offset_bytes % parameter.alignment:
            raise RecipeError(
                f"`{value.name}` is {value.offset_bytes} bytes off alignment, and `{user}`"
                f" takes it as {parameter}, which needs a multiple of {parameter.alignment}",
                expr.where,
            )
        return "u64", value.name
    dtype = parameter.dtype
    if parameter.is_pointer or dtype is None:
        return "u64", 0  # a null pointer
    if expr.text in passed:
        return dtype.name, expr.text
    assert isinstance(value, int | float)
    least, most = dtype.limits
    if dtype.kind != "float" and not least <= int(value) <= most:
        raise RecipeError(
            f"`{expr}` is {value}, which does not fit {parameter} of `{user}`",
            expr.where,
            "make that parameter a `long long`, or rule this size out in `require`",
        )
    return dtype.name, value if dtype.kind == "float" else int(value)


def filled(parameter: Blob, addresses: Mapping[str, int]) -> bytes:
    data = bytearray(parameter.data)
    for offset, name in parameter.patches:
        data[offset : offset + 8] = addresses[name].to_bytes(8, "little")
    return bytes(data)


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
