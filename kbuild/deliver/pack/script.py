"""One configuration's planning as straight-line steps, which Python and C are written from.

The steps are the recipe's own expressions, and the checks that `make_plan` and `bind` make.
"""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass

from kbuild.base.errors import RecipeError
from kbuild.build.results import CompiledConfig
from kbuild.hardware import occupancy
from kbuild.hardware.target import MAX_BLOCK, MAX_GRID, TARGET_NAMES
from kbuild.plan.artifact import CompiledKernel, Parameter
from kbuild.plan.config import Config
from kbuild.plan.tensor_map import LARGEST_BOX, MOST_AXES, UNIT
from kbuild.recipe.expr import Expr, Kind, Value, evaluate, infer, kind_of, parse
from kbuild.recipe.model import Arg, LaunchSpec, TensorMapSpec
from kbuild.recipe.names import let_order
from kbuild.recipe.values import size_in_bytes
from kbuild.runtime.work import ALIGNMENT


@dataclass(frozen=True)
class Step:
    """Gives `name` a value; or, with no name, refuses the case unless `expr` holds."""

    name: str
    expr: Expr
    guard: str  # the step is skipped, and a value is 0, unless this one is true
    message: str = ""  # may have expressions in braces
    is_whole: bool = False


@dataclass(frozen=True)
class Field:
    offset: int
    dtype: str
    source: str  # a buffer, a scalar that passes through, or a value
    kind: str  # "buffer", "passed" or "value"


@dataclass(frozen=True)
class Packed:
    size: int
    fields: tuple[Field, ...]


@dataclass(frozen=True)
class Mapped:
    is_on: str
    buffer: str
    dtype: str
    shape: tuple[str, ...]
    box: tuple[str, ...]
    swizzle: str


@dataclass(frozen=True)
class Launched:
    """Every string is the name of a value."""

    is_on: str
    kernel: CompiledKernel
    parameters: tuple[Packed | Mapped, ...]
    grid: tuple[str, ...]
    block: tuple[str, ...]
    cluster: tuple[str, ...]
    options: tuple[str, ...]  # smem, carveout, overlap and cooperative


@dataclass(frozen=True)
class Sized:
    arg: Arg
    shape: tuple[str, ...]
    nbytes: str


def _product(names: tuple[str, ...]) -> str:
    return " * ".join(names) or "1"


class Script:
    def __init__(self, config: Config, built: CompiledConfig, passed: set[str]) -> None:
        recipe = config.recipe
        self.config, self.built, self._passed = config, built, passed
        self.constants = dict(config.constants)
        self.kinds: dict[str, Kind] = {
            **dict.fromkeys((*recipe.dimensions, *TARGET_NAMES, "target.arch"), "int"),
            **{f"{arg.name}.alignment": "int" for arg in recipe.args if arg.shape is not None},
            **{name: config.dtype(arg).kind for name, arg in recipe.scalars.items()},
        }
        self.inputs, self.steps, self._guard = list(self.kinds), list[Step](), ""
        for name in (name for name in recipe.dimensions if name in recipe.scalars):
            self._check_range(name, config.dtype(recipe.scalars[name]).limits, f"`{name}`")
        for condition in recipe.require:
            self._define(condition.test.names)
            self._check(condition.test, condition.message or self._unmet(condition.test))
        self._define(set(recipe.lets))
        self.buffers = {name: self._buffer(arg) for name, arg in recipe.buffers.items()}
        self.symbols = [self._symbol(name, expr) for name, expr in recipe.symbols.items()]
        kernels = dict(zip(config.kernels, built.artifact.kernels, strict=True))
        self.launches = [self._launch(name, kernels[name], each) for name, each in config.launches]

    def kind_of(self, name: str) -> Kind:
        return kind_of(self.constants[name]) if name in self.constants else self.kinds[name]

    def parse(self, expr: Expr | str) -> Expr:
        where = self.config.recipe.where
        return parse(expr, where, verbatim=False) if isinstance(expr, str) else expr

    def _fold(self, expr: Expr) -> Value | None:
        if expr.names <= self.constants.keys():
            with contextlib.suppress(RecipeError):  # left to fail if it is ever reached
                return evaluate(expr, self.constants.__getitem__)
        return None

    def _let(self, expr: Expr | str, name: str = "", is_whole: bool = False) -> str:
        name, expr = name or f"step.n{len(self.kinds) + len(self.constants)}", self.parse(expr)
        if (value := self._fold(expr)) is not None and (isinstance(value, int) or not is_whole):
            self.constants[name] = int(value) if is_whole else value
        elif (
            expr.text in self.kinds and self.kinds[expr.text] == "int" and name.startswith("step.")
        ):
            return expr.text
        else:
            self.kinds[name] = "int" if is_whole else infer(expr.tree, self.kind_of)
            self.steps.append(Step(name, expr, self._guard, is_whole=is_whole))
        return name

    def _flag(self, expr: Expr | str | None, default: bool) -> str:
        """True only where the guard is, too."""
        value = self._let(str(default) if expr is None else expr)
        return self._let(f"{self._guard or 'true'} and {value}")

    def _check(self, test: Expr | str, message: str) -> None:
        if not self._fold(test := self.parse(test)):
            self.steps.append(Step("", test, self._guard, message))

    def _whole(self, expr: Expr, what: str, least: int = 0, most: int | None = None) -> str:
        name = self._let(expr, is_whole=True)
        self._check(f"{name} >= {least}", f"{what} must be at least {least}, and is {{{name}}}")
        if most is not None:
            self._check(f"{name} <= {most}", f"{what} is {{{name}}}, over its limit of {most}")
        return name

    def _check_range(self, name: str, limits: tuple[int, int], what: str) -> None:
        least, most = max(limits[0], 1 - 2**63), min(limits[1], 2**63 - 1)
        self._check(
            f"{least} <= {name} <= {most}", f"{what} is {{{name}}}, which does not fit its type"
        )

    def _unmet(self, test: Expr) -> str:
        values = " ".join(f"{name}={{{name}}}" for name in sorted(test.names))
        return f"`{re.sub('[{}]', '', test.text)}` does not hold for {values}"

    def _define(self, wanted: frozenset[str] | set[str]) -> None:
        recipe, needed = self.config.recipe, set(wanted)
        order = let_order(recipe)
        for name in reversed(order):
            needed |= recipe.lets[name].names if name in needed else set()
        for name in order:
            if name in needed and name not in self.kinds and name not in self.constants:
                self._let(recipe.lets[name], name)

    def _buffer(self, arg: Arg) -> Sized:
        shape = tuple(self._whole(size, f"a size of `{arg.name}`") for size in arg.shape or ())
        empty = " or ".join(f"{size} == 0" for size in shape) or "false"
        nbytes = f"0 if {empty} else {_product(shape)} * {self.config.dtype(arg).size}"
        return Sized(arg, shape, self._let(nbytes))

    def _alignment(self, buffer: str) -> str:
        is_scratch = self.buffers[buffer].arg.role == "scratch"
        return str(ALIGNMENT) if is_scratch else f"{buffer}.alignment"

    def _field(self, offset: int, parameter: Parameter, expr: Expr) -> Field:
        if expr.text in self.buffers:
            if (need := parameter.alignment) > self.config.dtype(self.buffers[expr.text].arg).size:
                message = f"`{expr}` is off the alignment of {need} bytes that the kernel needs"
                self._check(f"{self._alignment(expr.text)} % {need} == 0", message)
            return Field(offset, "u64", expr.text, "buffer")
        if parameter.is_pointer or parameter.dtype is None:
            return Field(offset, "u64", self._let("0"), "value")
        if expr.text in self._passed:
            return Field(offset, parameter.dtype.name, expr.text, "passed")
        name = self._let(expr)
        if parameter.dtype.kind != "float" and expr.text not in self.config.recipe.scalars:
            self._check_range(name, parameter.dtype.limits, f"`{expr}`")
        return Field(offset, parameter.dtype.name, name, "value")

    def _packed(self, parameter: Parameter, expr: Expr, owner: str) -> Packed:
        members = self.config.recipe.structs.get(expr.text)
        if members is None:
            return Packed(parameter.size, (self._field(0, parameter, expr),))
        facts = [self.built.artifact.layout(owner, name) for name in members]
        return Packed(
            parameter.size, tuple(self._field(f.offset, f.type, members[f.member]) for f in facts)
        )

    def _symbol(self, name: str, expr: Expr) -> tuple[str, str | Packed]:
        fact = self.built.artifact.layout(name)
        if expr.text not in self.buffers or fact.type.is_pointer:
            return fact.symbol, self._packed(fact.type, expr, name)
        message = f"`{expr}` is larger than the {fact.type.size} bytes of `{name}`"
        self._check(f"{self.buffers[expr.text].nbytes} <= {fact.type.size}", message)
        return fact.symbol, expr.text

    def _mapped(self, declared: TensorMapSpec) -> Mapped:
        outer, buffer, what = self._guard, declared.buffer.text, f"`{declared.name}`"
        self._guard = is_on = self._flag(declared.when, True)
        whole, dtype = self.buffers[buffer].shape, self.config.dtype(self.buffers[buffer].arg)
        size = f"a size of {what}"
        shape = (
            tuple(self._whole(each, size) for each in declared.shape) if declared.shape else whole
        )
        box = tuple(self._whole(each, size, 1, LARGEST_BOX) for each in declared.box)
        swizzle = self._let(declared.swizzle or "0", is_whole=True)
        row = f"{box[-1]} * {dtype.size}"
        for test in (
            f"{self.config.arch.number} >= 90 and {len(box)} == {len(shape)} <= {MOST_AXES}",
            f"{row} % {UNIT} == 0 and {swizzle} in (0, 32, 64, 128) and {swizzle} in (0, {row})",
            f"{_product(shape)} <= {_product(whole)}",
            " and ".join(f"1 <= {size} <= 2**32" for size in shape),
            f"{_product(shape[1:])} * {dtype.size} < 2**40",
            f"{shape[-1]} * {dtype.size} % {UNIT} == 0 and {self._alignment(buffer)} >= {UNIT}",
        ):
            self._check(test, f"{what} cannot map `{buffer}` at this shape and alignment")
        self._guard = outer
        return Mapped(is_on, buffer, dtype.name, shape, box, swizzle)

    def _axes(
        self, what: str, sizes: tuple[Expr, ...], least: int, most: tuple[int, ...]
    ) -> tuple[str, ...]:
        named = zip(sizes, "xyz", most, strict=False)
        found = [self._whole(size, f"{what}.{axis}", least, limit) for size, axis, limit in named]
        return *found, *(self._let("1") for _ in range(3 - len(found)))

    def _carveout(self, expr: Expr | None) -> str:
        nbytes = size_in_bytes(self._fold(expr)) if expr else None
        if nbytes is None:
            if expr and infer(expr.tree, self.kind_of) == "str":
                raise RecipeError("a package needs a percentage, or a constant size", expr.where)
            return self._whole(expr, "carveout", 0, 100) if expr else self._let("-1")
        self._check(f"{nbytes} <= target.shared_per_sm", "the carveout is more than an SM has")
        below = max((kb << 10 for kb in occupancy.STEPS_KB if kb << 10 < nbytes), default=-1)
        return self._let(f"cdiv(100 * {below + 1}, target.shared_per_sm)")

    def _launch(self, name: str, kernel: CompiledKernel, launch: LaunchSpec) -> Launched:
        self._guard = ""
        self._guard = self._flag(launch.when, True)
        grid = self._axes("grid", launch.grid, 0, MAX_GRID)
        self._guard = is_on = self._flag(" and ".join(f"{size} > 0" for size in grid), True)
        block = self._axes("block", launch.block, 1, MAX_BLOCK)
        cluster = self._axes("cluster", launch.cluster, 1, MAX_GRID)
        smem = self._whole(launch.smem, "smem") if launch.smem else self._let("0")
        overlap, cooperative = (
            self._flag(launch.overlap, False),
            self._flag(launch.cooperative, False),
        )
        carveout, threads = self._carveout(launch.carveout), self._let(_product(block))
        own = tuple(self._let(str(size)) for size in kernel.cluster) or cluster
        warp_registers = occupancy.warp_registers(kernel.registers)
        is_new = self.config.arch.number >= 90
        for test, problem in (
            (
                f"{threads} <= min(target.threads_per_block, {kernel.max_threads or 1024})",
                "threads",
            ),
            (
                f"{warp_registers} * round_up(cdiv({threads}, 32), {occupancy.PARTITIONS})"
                " <= target.registers_per_sm",
                "registers",
            ),
            (f"{smem} + {kernel.shared_bytes} <= target.shared_per_block", "shared memory"),
            (f"{_product(cluster)} <= {'target.max_cluster' if is_new else 1}", "cluster"),
            *(
                (f"{size} % {part} == 0", "cluster")
                for size, part in zip(grid, own, strict=True)
                if self.constants.get(part) != 1
            ),
            *(
                (f"{a} == {b}", "cluster")
                for a, b in zip(cluster, own, strict=True)
                if launch.cluster and a != b
            ),
            *[(f"not {overlap} or ({is_new} and not {cooperative})", "overlap")]
            * bool(launch.overlap),
        ):
            self._check(test, f"`{kernel.name}` cannot be launched here, because of its {problem}")
        if launch.cooperative or "occupancy" in self.config.recipe.budget:
            blocks = self._blocks_per_sm(kernel, threads, smem, carveout, warp_registers)
            resident = f"{blocks} * target.sms // ({_product(own)}) * ({_product(own)})"
            message = "a cooperative grid must be resident at once, and this one is too large"
            self._check(f"not {cooperative} or {_product(grid)} <= {resident}", message)
            if least := self._fold(self.config.recipe.budget.get("occupancy") or self.parse("0")):
                share = f"32 * {blocks} * cdiv({threads}, 32) / target.threads_per_sm"
                found = share if isinstance(least, float) else blocks
                self._check(
                    f"{found} >= {least}", f"`{kernel.name}` is under its budget of occupancy"
                )
        maps, pairs = (
            self.config.recipe.tensor_maps,
            zip(kernel.parameters, launch.call.args, strict=True),
        )
        parameters = tuple(
            self._mapped(maps[arg.text])
            if arg.text in maps
            else self._packed(parameter, arg, self.config.owner(name, position))
            for position, (parameter, arg) in enumerate(pairs)
        )
        asked = (self._let("1"),) * 3 if kernel.cluster else cluster
        return Launched(
            is_on, kernel, parameters, grid, block, asked, (smem, carveout, overlap, cooperative)
        )

    def _blocks_per_sm(
        self, kernel: CompiledKernel, threads: str, smem: str, carveout: str, warp_registers: int
    ) -> str:
        """As `occupancy` has it."""
        warps, all_shared = f"cdiv({threads}, 32)", "target.shared_per_sm"
        need = f"{smem} + {kernel.shared_bytes + occupancy.RESERVED_SHARED}"
        own = self._let(f"round_up({need}, {occupancy.SHARED_UNIT})")
        asked = self._let(
            f"{all_shared} if {carveout} < 0 else max({carveout} * {all_shared} // 100, {own})"
        )
        steps = "".join(f"{kb << 10} if {asked} <= {kb << 10} else " for kb in occupancy.STEPS_KB)
        slots = "target.blocks_per_sm"
        if kernel.barriers:
            named = f"{slots} * (2 if {slots} == 32 else 1) // {kernel.barriers}"
            slots = f"(min({slots}, {named}) if target.arch >= 90 else {slots})"
        parts = occupancy.PARTITIONS
        return self._let(
            f"min({parts} * (target.registers_per_sm // {parts} // {warp_registers}) // {warps},"
            f" min({steps}{all_shared}, {all_shared}) // {own},"
            f" target.threads_per_sm // 32 // {warps}, {slots})"
        )
