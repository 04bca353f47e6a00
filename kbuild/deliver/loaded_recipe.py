"""What stands behind a kernel from `kbuild.load`: its builds, planners and the CPU device."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from kbuild.base.errors import CheckFailed, RecipeError
from kbuild.build.builder import Builder
from kbuild.build.results import CompiledConfig
from kbuild.deliver.printers.python import PythonPrinter, checks_function, preamble
from kbuild.deliver.printers.python_rule import rule_function
from kbuild.deliver.shape_log import ShapeLog
from kbuild.device.program import Program, bind
from kbuild.hardware.target import Target
from kbuild.measure.verify.verdicts import VerdictStore
from kbuild.plan.config import Config, configure
from kbuild.plan.lock.choose import EntryUse, RuleUse, map_choices, tuned_choices
from kbuild.plan.lock.entries import tuned_config
from kbuild.plan.lock.rule import Rule
from kbuild.plan.plan import Buffer
from kbuild.plan.planner.artifact_planner import artifact_planner
from kbuild.plan.planner.evaluate import image_for, make_plan
from kbuild.plan.planner.recipe_planner import recipe_planner
from kbuild.plan.schedule import SCHEDULES
from kbuild.plan.selection import Selection
from kbuild.plan.signature import arguments_of
from kbuild.recipe.backward import backward_of
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Case, Data, Word
from kbuild.runtime import driver
from kbuild.runtime.card import Card
from kbuild.runtime.choice import planning_with_lock, planning_with_rule
from kbuild.runtime.driver_version import for_cubins
from kbuild.runtime.errors import ArgumentError
from kbuild.runtime.kernel import Kernel
from kbuild.runtime.signature import PlanFunction, Signature, Values
from kbuild.runtime.strides import DENSE, passed_stride_name
from kbuild.runtime.work import ALIGNMENT, Work

if TYPE_CHECKING:
    from kbuild.device.cpu import CpuDevice

_PRINTED = "printed"
_CPU_TIME_LIMIT = 30  # seconds, for one block


class LoadedRecipe:
    """One recipe. Each artifact is built when a call first needs it."""

    def __init__(
        self,
        selection: Selection,
        builder: Builder,
        load_other: Callable[..., Kernel],
        log: ShapeLog | None,
    ) -> None:
        """`load_other` loads another recipe for the same device and cache."""
        (self.recipe,) = selection.recipes
        self._selection = selection
        self._builder = builder
        self._lock = threading.RLock()
        self._built: dict[object, CompiledConfig] = {}
        self._restricted_configs: dict[str, Config] = {}
        self._entries = selection.lock_entries(self.recipe)
        self._cpu: CpuDevice | None = None
        self._load_other = load_other
        self._log = log
        self.backward = backward_of(self.recipe, SCHEDULES)

    def build(self, config: Config) -> CompiledConfig:
        with self._lock:
            if config.code not in self._built:
                self._built[config.code] = self._builder.build_one(config)
            return self._built[config.code]

    def first_key(self, default: Config) -> str:
        """Return the key of the default's artifact.

        It is built now, so that an error in the source shows before any call. But under a rule no
        call may ever need it, so it is then only rendered.
        """
        if any(entry.in_rule for entry in self._entries):
            return self._builder.job_for(default)[1]
        return self.build(default).entry.key

    def _restricted(self, config: Config) -> Config:
        """Return `config`, refusing the calls on which `verify` saw it fault."""
        with self._lock:
            if config.label not in self._restricted_configs:
                standing = VerdictStore(self.recipe, config, self.build(config)).standing()
                self._restricted_configs[config.label] = standing.restrict(config)
            return self._restricted_configs[config.label]

    def signature(self, config: Config) -> Signature:
        entries = [entry for entry in self._entries if entry.variants == config.variants]
        return Signature(
            self.recipe.name,
            config.variants,
            arguments_of(config, entries),
            self.recipe.dimensions,
            partial(self._logged_planner_for, config),
            partial(self._emulate, config),
            cache(partial(self._load_backward, config)) if self.backward else None,
        )

    def _load_backward(self, config: Config) -> Kernel:
        assert self.backward
        shared = {n: value for n, value in config.variants.items() if n in self.backward.variants}
        return self._load_other(self.backward.path, **shared)

    def _logged_planner_for(self, default: Config, card: Card | None) -> PlanFunction:
        plan = self._planner_for(default, card)
        return self._log.watching(plan, default) if self._log else plan

    def _planner_for(self, default: Config, card: Card | None) -> PlanFunction:
        """A GPU gets the planner as a wheel has it, since evaluating its steps takes far longer."""
        if card is None:
            return lambda values: self._program_on_cpu(default, values).work
        target = Target.of(card)
        arch = self._selection.arch_to_run(self.recipe, target)
        if arch != default.arch:
            default = configure(self.recipe, default.choices, arch)

        configs = {default.label: default}  # entries with equal choices share one planner

        def of_entry(use: EntryUse) -> Config | RuleUse:
            config = tuned_config(self.recipe, use.entry, arch, use.with_schedule)
            return configs.setdefault(config.label, config)

        def plan_function(chosen: Config | RuleUse) -> PlanFunction:
            if isinstance(chosen, Config):
                return self._lazy_planner(chosen, target, is_default=chosen is default)
            rule = Rule.of(self.recipe, chosen.entries, arch)
            planners = [self._lazy_planner(c.config, target, False) for c in rule.choices]
            return planning_with_rule(_define(rule_function(_PRINTED, rule))(card), planners)

        tuned = tuned_choices(self.recipe, self._entries, default.variants)
        choices = map_choices(tuned, of_entry, lambda use: use)
        return planning_with_lock(choices, default, card, plan_function)

    def _printed_planner(self, config: Config, target: Target) -> PlanFunction:
        built = self.build(config)
        artifact = built.artifact
        needed = built.job.compiler.cuda_version
        if config.arch.runs_on(target.arch):
            needed = for_cubins(needed)
        driver.require_version(needed, f"`{self.recipe.name}`")
        printer = PythonPrinter(artifact_planner(self._restricted(config), artifact))
        image = image_for(config, artifact, target)
        plan: PlanFunction = _define(printer.function(_PRINTED))(target.card(), lambda: image)
        return plan

    def _lazy_planner(self, config: Config, target: Target, is_default: bool) -> PlanFunction:
        """Return a planner that is printed, and its artifact built, when a call first needs it."""
        printed: PlanFunction | None = None

        @cache
        def recipe_checks() -> Callable[[Values], object]:
            try:
                source = checks_function(_PRINTED, recipe_planner(config))
            except RecipeError:
                return _refuse_all
            check: Callable[[Values], object] = _define(source)(target.card())
            return check

        def plan(values: Values) -> Work:
            nonlocal printed
            if printed is None:
                if not is_default:
                    recipe_checks()(values)  # so that a choice which refuses is not compiled
                try:
                    printed = self._printed_planner(config, target)
                except (RecipeError, CheckFailed):
                    if is_default:
                        raise
                    printed = _refuse_all
            try:
                return printed(values)
            except ArgumentError:
                if is_default:  # evaluating the steps refuses too, and says at which line
                    self._program(config, values, target)
                raise

        return plan

    def _case(self, config: Config, values: Values) -> Case:
        case: dict[str, Value | Data] = {name: v for name, v in values.items() if "." not in name}
        for arg in self.recipe.args:
            if arg.shape is not None:
                offset = values[f"{arg.name}.alignment"] % ALIGNMENT // config.dtype(arg).size
                case[arg.name] = Data(Word("auto", arg.where), offset)
            if arg.is_optional:
                case[arg.given_name] = values[arg.given_name]
            for axis, name in enumerate(arg.stride_names):
                if (stride := values.get(passed_stride_name(arg.name, axis), DENSE)) != DENSE:
                    case[name] = stride
        return case

    def _program(self, config: Config, values: Values, target: Target) -> Program:
        built = self.build(config)
        try:
            return bind(
                make_plan(self._restricted(config), self._case(config, values), target), built
            )
        except (RecipeError, CheckFailed) as error:
            place = f" ({error.where})" if error.where else ""
            raise ArgumentError(error.message + place) from None

    def _program_on_cpu(self, default: Config, values: Values) -> Program:
        target = self._selection.target_for(default.arch)
        case = self._case(default, values)

        def attempt(config: Config) -> Program:
            if config is default:
                return self._program(config, values, target)
            make_plan(config, case, target)  # so that a choice which refuses is not compiled
            return bind(make_plan(self._restricted(config), case, target), self.build(config))

        return self._selection.choose(self.recipe, default, case, target, attempt)

    def _emulate(self, config: Config, values: Values, addresses: Mapping[str, int]) -> None:
        import numpy as np

        from kbuild.device.cpu import CpuDevice

        def callers_array(buffer: Buffer) -> Any:
            memory = (ctypes.c_uint8 * buffer.nbytes).from_address(addresses[buffer.name])
            return buffer.from_bytes(np.ctypeslib.as_array(memory))

        program = self._program_on_cpu(config, values)
        with self._lock:
            self._cpu = self._cpu or CpuDevice()
            with self._cpu.open(program) as session:
                for buffer in program.plan.inputs:
                    if buffer.nbytes:
                        session.write(buffer.name, callers_array(buffer))
                session.run(_CPU_TIME_LIMIT)
                for buffer in program.plan.outputs:
                    if buffer.nbytes:
                        callers_array(buffer)[...] = session.read(buffer.name)


def _define(source: str) -> Any:
    """Return the function that a printer has written under the name _PRINTED."""
    scope: dict[str, Any] = {}
    exec(compile(preamble("kbuild.runtime") + source, "<kbuild planner>", "exec"), scope)
    return scope[_PRINTED]


def _refuse_all(values: Values) -> Work:
    raise ArgumentError("this entry of the lock no longer builds")
