"""What `[compute]` and `[reduction]` share: their lowering, their knobs and their plans.

"The engine" is the code generator in this package, which writes the kernels for both tables.
"""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping

from kbuild.base.errors import Location, RecipeError, suggest
from kbuild.plan.schedule.compute import graph
from kbuild.plan.schedule.compute.formulas import show_axes
from kbuild.plan.schedule.compute.lowering import Computation, LoweredStage, Lowering
from kbuild.plan.schedule.compute.rules import FINISHES, Choices
from kbuild.recipe.cases import read_number
from kbuild.recipe.expr import Value, parse
from kbuild.recipe.model import Recipe
from kbuild.recipe.schedule import Rows, Schedule
from kbuild.recipe.scope import Scope

FINISH_CHOICES = ("auto", *FINISHES)
SPLIT_CHOICES = ("auto", *(2**bits for bits in range(13)))
_LISTED_LETS = ("aligned", "splits", "lanes", "finish")


def constants_of(recipe: Recipe, values: Mapping[str, Value]) -> Scope:
    """Return the scope that formulas see. It leaves out any of `values` that belong to a case."""
    given = {name: values[name] for name in (*recipe.variants, *recipe.params, "arch")}
    return Scope(recipe, given).compile_time()


class EngineSchedule(Schedule):
    """A table whose kernels the engine writes."""

    writes_kernels = True
    where: Location

    @abstractmethod
    def computation(self, constants: Scope) -> Computation:
        """Return what the table computes in one configuration."""

    @abstractmethod
    def choices(self, constants: Scope, knobs: Mapping[str, str]) -> Choices:
        """Return what overrides the automatic schedule.

        `knobs` has the knobs that are not "auto", under short names such as "split".
        """

    def read_knob(self, name: str, raw: object, where: Location) -> Value:
        if name == f"{self.key}.finish":
            if raw not in FINISH_CHOICES:
                hint = suggest(str(raw), FINISH_CHOICES)
                raise RecipeError(f"unknown finish `{raw}`", where, hint)
            return str(raw)
        if raw == "auto":
            return "auto"
        count = read_number(raw, where) if isinstance(raw, str) else raw
        if type(count) is not int or count < 1:
            raise RecipeError(f'`{name}` is "auto" or an integer from 1 up', where)
        return count

    def lowering(self, constants: Scope, knobs: Mapping[str, Value]) -> Lowering:
        own = {name.removeprefix(f"{self.key}."): str(value) for name, value in knobs.items()}
        choices = self.choices(constants, own)
        return Lowering(self.computation(constants), choices, constants, self.key, self.where)

    def lower(self, constants: Scope, knobs: Mapping[str, Value]) -> Recipe:
        return self.lowering(constants, knobs).recipe()

    def _lowering_of(self, scope: Scope) -> Lowering:
        return self.lowering(constants_of(scope.recipe, scope.values), {})

    def template_values(self, scope: Scope) -> Mapping[str, object]:
        lowering = self._lowering_of(scope)
        return {
            "compute": {
                "real": lowering.program.real.ctype,
                "stages": lowering.stages,
                "headers": lowering.headers,
                "has_fixed_order": lowering.choices.has_fixed_order,
            }
        }

    def lists_let(self, name: str) -> bool:
        return not name.startswith(f"{self.key}.") or name.rpartition(".")[2] in _LISTED_LETS

    def edge_sizes(self, dimension: str, constants: Mapping[str, Value]) -> list[int]:
        return [8, 32, 128, 1024]

    def _running_stages(self, scope: Scope) -> list[LoweredStage]:
        stages = self._lowering_of(scope).stages
        return [stage for stage in stages if scope.value(parse(stage.when, self.where))]

    def plan_fields(self, scope: Scope) -> Mapping[str, object]:
        stages = self._running_stages(scope)
        described = [
            {"stage": stage.number, "work": _work(stage), "stores": list(stage.passes.stage.stores)}
            for stage in stages
        ]
        return {"stages": described, "reads": _reads(stages, scope)}

    def plan_tables(self, scope: Scope, size_text: Callable[[int], str]) -> Mapping[str, Rows]:
        stages = self._running_stages(scope)
        words = {0: "never", 1: "once", 2: "twice"}
        reads = _reads(stages, scope)
        return {
            "stages": [
                (stage.number, _work(stage), f"stores {', '.join(stage.passes.stage.stores)}")
                for stage in stages
            ],
            "reads": [(name, words.get(count, f"{count} times")) for name, count in reads.items()],
        }


def _work(stage: LoweredStage) -> str:
    passes, domain = stage.passes, stage.passes.domain
    work = []
    if passes.row_reducers:
        work.append(f"{len(passes.row_reducers)} reduction(s) along {show_axes(domain.cols)}")
    if passes.column_reducers:
        work.append(f"{len(passes.column_reducers)} reduction(s) down {show_axes(domain.down)}")
    return f"{' and '.join(work) or 'each element'} of {show_axes(domain.rows + domain.cols)}"


def _reads(stages: list[LoweredStage], scope: Scope) -> dict[str, int]:
    """Count the passes that load each input. What every row shares then comes from the cache."""
    reads: Counter[str] = Counter()
    for stage in stages:
        reads.update(_reads_of_stage(stage, scope))
    inputs = [arg.name for arg in scope.recipe.args if arg.is_input and arg.shape is not None]
    return {name: reads[name] for name in inputs}


def _reads_of_stage(stage: LoweredStage, scope: Scope) -> dict[str, int]:
    passes = stage.passes
    lets = (f"{stage.prefix}.{name}" for name in ("held", "short", "singly", "fits", "is_tiny"))
    is_held = any(name in scope.recipe.lets and scope.lookup(name) for name in lets)
    reads: Counter[str] = Counter()
    for number in range(passes.count):
        nodes = graph.walk(passes.nodes_in(number), lambda node: not passes.has_columns(node))
        reads.update({n.detail for n in nodes if n.op == "load" and passes.has_columns(n)})
    return {name: 1 if is_held else max(1, reads[name]) for name in passes.stage.loaded}
