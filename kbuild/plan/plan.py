"""A plan: the concrete buffers and launches of one case on one target."""

from __future__ import annotations

import hashlib
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass

from kbuild.base.errors import RecipeError, UsageError
from kbuild.hardware.occupancy import percent_for
from kbuild.hardware.target import MAX_BLOCK, MAX_GRID, Target
from kbuild.plan.config import Config
from kbuild.plan.tensor_map import BoxedView, resolve
from kbuild.recipe.expr import Expr, Value
from kbuild.recipe.model import Arg, Case, Data, LaunchSpec
from kbuild.recipe.scope import Scope
from kbuild.recipe.values import size_in_bytes
from kbuild.runtime.dtypes import DType
from kbuild.runtime.work import ALIGNMENT

LAUNCH_SHAPE = ("grid", "block", "cluster", "smem", "carveout", "overlap", "cooperative")
Axes = tuple[int, int, int]


@dataclass(frozen=True)
class Buffer:
    arg: Arg
    dtype: DType
    shape: tuple[int, ...]
    data: Data | None

    @property
    def name(self) -> str:
        return self.arg.name

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    @property
    def offset_bytes(self) -> int:
        """How far the case moves this buffer off its 256-byte alignment."""
        return self.data.offset * self.dtype.size if self.data else 0

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Struct:
    name: str
    members: Mapping[str, Buffer | Value]


KernelArgument = (
    Buffer | BoxedView | Struct | Value | None
)  # None is a tensor map whose `when` does not hold


@dataclass(frozen=True)
class PlannedLaunch:
    """One kernel launch."""

    kernel: str
    launch: LaunchSpec
    args: tuple[KernelArgument, ...]
    grid: Axes
    block: Axes
    cluster: Axes
    smem: int
    carveout: int | None
    overlap: bool  # may start before the launch ahead of it has ended
    cooperative: bool  # all its blocks are resident at once


@dataclass(frozen=True)
class Plan:
    config: Config
    target: Target
    case: Case  # with the scalars that were drawn
    seed: int
    values: Mapping[str, Value]
    buffers: Mapping[str, Buffer]
    launches: tuple[PlannedLaunch, ...]
    notes: tuple[str, ...]
    flops: float | None
    symbols: Mapping[str, KernelArgument]

    @property
    def inputs(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers.values() if buffer.arg.is_input]

    @property
    def outputs(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers.values() if buffer.arg.is_output]

    @property
    def scratch(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers.values() if buffer.arg.role == "scratch"]

    @property
    def bytes_moved(self) -> int:
        """The least traffic: each input read once, and each output written once."""
        return sum(buffer.nbytes for buffer in (*self.inputs, *self.outputs))

    def digest(self) -> str:
        """Equal for two plans that give an artifact the same buffers and launches."""

        def spelled(arg: KernelArgument) -> object:
            if isinstance(arg, BoxedView):
                return [arg.buffer, arg.shape, arg.box, arg.swizzle]
            if isinstance(arg, Struct):
                return {name: spelled(member) for name, member in arg.members.items()}
            return arg.name if isinstance(arg, Buffer) else arg

        buffers = [(b.name, str(b), b.arg.role, b.arg.clear) for b in self.buffers.values()]
        steps = [
            (s.kernel, [*map(spelled, s.args)], *(getattr(s, key) for key in LAUNCH_SHAPE))
            for s in self.launches
        ]
        steps += [(name, spelled(arg)) for name, arg in self.symbols.items()]
        return hashlib.sha256(ascii((buffers, steps)).encode()).hexdigest()[:16]


def make_plan(config: Config, case: Case, target: Target, seed: int = 0) -> Plan:
    recipe = config.recipe
    bound = _bind(config, case, seed)
    data = {name: value for name, value in case.items() if isinstance(value, Data)}
    scope = config.scope({**bound, **target.values(), **_alignments(config, data)})
    for condition in recipe.require:
        scope.check(condition)
    for name in recipe.lets:
        scope.lookup(name)
    buffers = {
        name: Buffer(
            arg,
            scope.dtype(arg),
            tuple(scope.integer(size, f"a size of `{name}`") for size in arg.shape or ()),
            data.get(name),
        )
        for name, arg in recipe.buffers.items()
    }
    for buffer in buffers.values():
        if buffer.nbytes >= 2**63:
            raise RecipeError(f"`{buffer.name}` is {buffer}, over 2**63 bytes", buffer.arg.where)
    steps = [
        _step(kernel, launch, scope, buffers, config, target)
        for kernel, launch in config.launches
        if launch.when is None or scope.value(launch.when)
    ]
    return Plan(
        config=config,
        target=target,
        case={**bound, **data},
        seed=seed,
        values=scope.values,
        buffers=buffers,
        launches=tuple(step for step in steps if step),
        notes=tuple(scope.fill(note.message) for note in recipe.notes if scope.value(note.test)),
        flops=_flops(recipe.flops, scope),
        symbols={name: _argument(e, scope, buffers, config) for name, e in recipe.symbols.items()},
    )


def _alignments(config: Config, data: Mapping[str, Data]) -> dict[str, int]:
    return {
        f"{arg.name}.alignment": math.gcd(
            ALIGNMENT, data[arg.name].offset * config.dtype(arg).size if arg.name in data else 0
        )
        for arg in config.recipe.args
        if arg.shape is not None
    }


def _argument(
    expr: Expr, scope: Scope, buffers: Mapping[str, Buffer], config: Config
) -> KernelArgument:
    if (members := config.recipe.structs.get(expr.text)) is not None:
        return Struct(
            expr.text, {n: buffers.get(e.text) or scope.value(e) for n, e in members.items()}
        )
    declared = config.recipe.tensor_maps.get(expr.text)
    if declared is None:
        return buffers.get(expr.text) or scope.value(expr)
    if config.arch.number < 90:
        message = f"{config.arch} has no tensor maps"
        raise RecipeError(message, declared.where, "they need sm_90 or later")
    buffer = buffers[declared.buffer.text]
    alignment = math.gcd(ALIGNMENT, buffer.offset_bytes)
    return resolve(declared, scope, buffer.dtype, buffer.shape, alignment)


def _flops(expr: Expr | None, scope: Scope) -> float | None:
    if expr and scope.kind(expr) == "str":
        raise RecipeError("`flops` must be a number", expr.where)
    return float(scope.value(expr)) if expr else None


def _bind(config: Config, case: Case, seed: int) -> dict[str, Value]:
    recipe = config.recipe
    bound = {}
    for name in dict.fromkeys((*recipe.dimensions, *recipe.scalars)):
        scalar = recipe.scalars.get(name)
        dtype = config.dtype(scalar) if scalar else None
        value = case.get(name)
        if value is None and dtype and dtype.kind == "float":
            draw = random.Random(f"{seed} {name}")
            value = draw.randrange(65, 256, 2) / 128  # exact in every float type, and never 1
        if value is None or isinstance(value, Data):
            hint = f"bind it in `cases` and `bench`, or pass --set {name}=VALUE"
            raise UsageError(
                f"`{name}` has no value", scalar.where if scalar else recipe.where, hint
            )
        if scalar and dtype and dtype.kind == "float":
            value = float(value)
        elif scalar and dtype:
            least, most = dtype.limits
            if not isinstance(value, int) or not least <= value <= most:
                hint = f"{dtype} holds whole numbers from {least} to {most}"
                raise RecipeError(
                    f"{name}={value} does not fit `{dtype}`", scalar.dtype.where, hint
                )
        bound[name] = value
    return bound


def _axes(scope: Scope, what: str, sizes: tuple[Expr, ...], least: int, limits: Axes) -> Axes:
    found = [1, 1, 1]
    for axis, size in enumerate(sizes):
        name = f"{what}.{'xyz'[axis]}"
        found[axis] = scope.integer(size, name, least)
        if found[axis] > limits[axis]:
            hint = "grid.x takes up to 2147483647 blocks" if what == "grid" and axis else ""
            message = f"{name} is {found[axis]}, over its limit of {limits[axis]}"
            raise RecipeError(message, size.where, hint)
    return found[0], found[1], found[2]


def carveout_percent(expr: Expr, scope: Scope, target: Target) -> int:
    """The driver takes a percentage, so a size becomes the least one whose step holds it."""
    value = scope.value(expr)
    if (nbytes := size_in_bytes(value)) is not None:
        if nbytes > target.shared_per_sm:
            most = f"{target.name}'s {target.shared_per_sm >> 10} KB for an SM"
            raise RecipeError(f"the carveout is {value}, over {most}", expr.where)
        return percent_for(nbytes, target)
    if (percent := scope.integer(expr, "carveout")) > 100:
        hint = 'write a size with its unit, such as "64KB"'
        raise RecipeError(f"carveout is a percentage, and is {percent}", expr.where, hint)
    return percent


def _step(
    kernel: str,
    launch: LaunchSpec,
    scope: Scope,
    buffers: Mapping[str, Buffer],
    config: Config,
    target: Target,
) -> PlannedLaunch | None:
    """The launch, checked against the target; None for an empty grid, which has nothing to do."""
    grid = _axes(scope, "grid", launch.grid, 0, MAX_GRID)
    if 0 in grid:
        return None
    block = _axes(scope, "block", launch.block, 1, MAX_BLOCK)
    if math.prod(block) > target.threads_per_block:
        message = (
            f"the block has {math.prod(block)} threads,"
            f" over the limit of {target.threads_per_block}"
        )
        raise RecipeError(message, launch.block[0].where)
    cluster = _axes(scope, "cluster", launch.cluster, 1, MAX_GRID)
    if (blocks := math.prod(cluster)) > 1:
        where = launch.cluster[0].where
        if config.arch.number < 90:
            raise RecipeError(f"{config.arch} has no clusters", where, "they need sm_90 or later")
        if blocks > target.max_cluster:
            message = (
                f"the cluster has {blocks} blocks,"
                f" over {target.name}'s limit of {target.max_cluster}"
            )
            raise RecipeError(message, where)
        if any(size % step for size, step in zip(grid, cluster, strict=True)):
            raise RecipeError(f"the grid {grid} is not a multiple of the cluster {cluster}", where)
    smem = scope.integer(launch.smem, "smem") if launch.smem else 0
    if launch.smem and smem > target.shared_per_block:
        message = (
            f"smem is {smem} bytes,"
            f" over {target.name}'s limit of {target.shared_per_block} for a block"
        )
        raise RecipeError(message, launch.smem.where)
    carveout = carveout_percent(launch.carveout, scope, target) if launch.carveout else None
    args = tuple(_argument(arg, scope, buffers, config) for arg in launch.call.args)
    overlap = bool(launch.overlap and scope.value(launch.overlap))
    if launch.overlap and overlap and config.arch.number < 90:
        hint = 'write overlap = "arch >= 90"'
        raise RecipeError(f"{config.arch} cannot overlap launches", launch.overlap.where, hint)
    cooperative = bool(launch.cooperative and scope.value(launch.cooperative))
    if launch.cooperative and cooperative and overlap:
        message = "a cooperative launch needs the whole GPU, so it cannot overlap another"
        raise RecipeError(message, launch.cooperative.where)
    return PlannedLaunch(
        kernel, launch, args, grid, block, cluster, smem, carveout, overlap, cooperative
    )
