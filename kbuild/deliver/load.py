"""`kbuild.load`: a recipe as a Python function."""

from __future__ import annotations

import ctypes
import os
import re
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from kbuild.base.errors import CannotRun, CheckFailed, KbuildError, RecipeError, UsageError, suggest
from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.build.results import CompiledConfig
from kbuild.device.program import Program, bind
from kbuild.hardware.detect import gpu_present
from kbuild.hardware.target import Arch, Target, find_card
from kbuild.plan.config import Config, configure
from kbuild.plan.lock.choose import config_for, for_card, nearest_first
from kbuild.plan.plan import make_plan
from kbuild.plan.selection import Selection, select
from kbuild.plan.signature import arguments_of, passed_scalars
from kbuild.plan.tensor_map import BoxedView
from kbuild.recipe.cases import parse_settings, show
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Case, Data, Word
from kbuild.runtime import driver, work
from kbuild.runtime.kernel import Kernel
from kbuild.runtime.work import ALIGNMENT, ArgumentError, Card, DeviceError, Signature, Values

if TYPE_CHECKING:
    from kbuild.device.cpu import CpuDevice

_CPU_TIME_LIMIT = 30  # for one block


def work_of(program: Program) -> work.Work:
    plan, artifact = program.plan, program.built.artifact
    launches = (
        work.Launch(
            call.kernel.symbol,
            call.kernel.shared_bytes,
            tuple(arg.plain() if isinstance(arg, BoxedView) else arg for arg in call.args),
            step.grid,
            step.block,
            (1, 1, 1) if call.kernel.cluster else step.cluster,
            step.smem,
            -1 if step.carveout is None else step.carveout,
            step.overlap,
            step.cooperative,
        )
        for call, step in zip(program.calls, plan.launches, strict=True)
    )
    return work.Work(
        artifact.cubin if plan.config.arch.runs_on(plan.target.arch) else artifact.ptx.encode(),
        {name: work.Buffer(b.shape, b.nbytes, b.arg.clear) for name, b in plan.buffers.items()},
        program.symbols,
        tuple(launches),
    )


class _Loaded:
    """One recipe. Each artifact is built when it is first needed."""

    def __init__(self, selection: Selection, builder: Builder) -> None:
        (self.recipe,) = selection.recipes
        self._selection, self._builder, self._lock = selection, builder, threading.RLock()
        self._built: dict[object, CompiledConfig] = {}
        self._winners = selection.winners(self.recipe)
        self._cpu: CpuDevice | None = None

    def build(self, config: Config) -> CompiledConfig:
        with self._lock:
            if config.code not in self._built:
                self._built[config.code] = self._builder.build_one(config)
            return self._built[config.code]

    def signature(self, config: Config) -> Signature:
        arguments = arguments_of(
            config, [w for w in self._winners if w.variants == config.variants]
        )
        passed = passed_scalars(arguments)
        return Signature(
            self.recipe.name,
            config.variants,
            arguments,
            self.recipe.dimensions,
            lambda values, card: work_of(self._program(config, values, card, passed)),
            partial(self._interpret, config),
        )

    def _case(self, config: Config, values: Values) -> Case:
        case: dict[str, Value | Data] = {name: v for name, v in values.items() if "." not in name}
        for arg in (arg for arg in self.recipe.args if arg.shape is not None):
            offset = values[f"{arg.name}.alignment"] % ALIGNMENT // config.dtype(arg).size
            case[arg.name] = Data(Word("auto", arg.where), offset)
        return case

    def _tuned(self, default: Config, case: Case, target: Target) -> Iterator[Config]:
        winners = for_card(self.recipe, self._winners, default.variants, target)
        for winner in nearest_first(self.recipe, winners, case):
            try:
                yield config_for(self.recipe, winner, default.arch, case)
            except KbuildError:
                continue

    def _program(
        self, default: Config, values: Values, card: Card | None, passed: set[str]
    ) -> Program:
        target = Target.of(card) if card else self._selection.target_for(default.arch)
        if card and (arch := self._selection.arch_to_run(self.recipe, target)) != default.arch:
            default = configure(self.recipe, default.choices, arch)
        case = self._case(default, values)
        for config in self._tuned(default, case, target):
            try:
                return bind(make_plan(config, case, target), self.build(config), passed)
            except (RecipeError, CheckFailed):
                continue
        built = self.build(default)
        try:
            return bind(make_plan(default, case, target), built, passed)
        except (RecipeError, CheckFailed) as error:
            raise ArgumentError(error.message + f" ({error.where})" * bool(error.where)) from None

    def _interpret(self, config: Config, values: Values, addresses: Mapping[str, int]) -> None:
        import numpy as np

        from kbuild.device.cpu import CpuDevice

        program = self._program(config, values, None, set())
        plan = program.plan
        with self._lock:
            self._cpu = self._cpu or CpuDevice()
            with self._cpu.open(program) as session:
                for b in plan.inputs:
                    data = ctypes.string_at(addresses[b.name], b.nbytes) if b.nbytes else b""
                    session.write(b.name, np.frombuffer(data, b.dtype.numpy).reshape(b.shape))
                session.run(_CPU_TIME_LIMIT)
                for b in (b for b in plan.outputs if b.nbytes):
                    ctypes.memmove(addresses[b.name], session.read(b.name).tobytes(), b.nbytes)


def _spelled(value: object) -> str:
    return value.__name__ if isinstance(value, type) else show(value)  # such as numpy.float32


def load(
    recipe: str | os.PathLike[str],
    /,
    *,
    device: str = "auto",
    arch: str | None = None,
    target: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    **choices: object,
) -> Kernel:
    """A recipe, by name or path, as a function of arrays.

    `choices` sets variants and params. A variant that is a dtype otherwise follows the arrays.
    `device` is "auto", "cpu", "cuda" or such as "cuda:1". `target` is the CPU device's card.
    """
    place = re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,4}))?", str(device))
    if not place:
        raise UsageError(f"unknown device `{device}`", hint="choose auto, cpu, cuda or cuda:N")
    on_cpu = place[0] == "cpu" or (place[0] == "auto" and not gpu_present())
    ordinal = int(place[1]) if place[1] else None
    settings = parse_settings(f"{name}={_spelled(value)}" for name, value in choices.items())
    arches, card = [Arch.parse(arch)] if arch else [], find_card(target) if target else None
    selection = select([os.fspath(recipe)], settings, arches, card if on_cpu else None)
    if selection.errors:
        raise selection.errors[0]
    if len(selection.recipes) != 1:
        raise UsageError(f"`{recipe}` holds {len(selection.recipes)} recipes", hint="name one")
    folder = Path(cache_dir) if cache_dir else None
    cache = Cache.choose(folder, selection.recipes[0].project)
    loaded = _Loaded(selection, Builder(lambda config: cache))
    known = [*loaded.recipe.variants, *loaded.recipe.params, *loaded.recipe.knobs]
    if others := [name for name in choices if name not in known]:
        hint = f"pass it in the call; or {suggest(others[0], known) or 'leave it out'}"
        raise UsageError(f"`{others[0]}` is not a variant or a param", hint=hint)
    chosen = selection.arches_to_build(loaded.recipe)[0]
    if not on_cpu:
        try:
            gpu = driver.describe(driver.current_ordinal() if ordinal is None else ordinal)
        except DeviceError as error:
            raise CannotRun(str(error), hint='see `kbuild doctor`, or pass device="cpu"') from None
        chosen = selection.arch_to_run(loaded.recipe, Target.of(gpu))
    configs = selection.configs(loaded.recipe, [chosen])
    loaded.build(configs[0])  # so that what is wrong with the source shows now
    return Kernel(list(map(loaded.signature, configs)), ordinal, on_cpu)
