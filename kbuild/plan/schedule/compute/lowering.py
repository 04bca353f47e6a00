"""Lower a computation to the keys that a hand-written recipe would use.

Verdicts' keys hash the text of the lets and conditions, messages included, so a change to one makes
users verify their recipes again.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from kbuild.base.errors import Location
from kbuild.plan.schedule.compute import column_rules, graph, row_rules, short_column_rules
from kbuild.plan.schedule.compute.formulas import Formulas, numbered_axes
from kbuild.plan.schedule.compute.passes import Passes
from kbuild.plan.schedule.compute.rules import Choices, Kernel, Launch, Rules
from kbuild.plan.schedule.compute.source import StageSource
from kbuild.plan.schedule.compute.stages import Buffer, Stage, add_transposed_stage, divide
from kbuild.plan.schedule.shorthand import Shorthand, product
from kbuild.recipe.expr import Expr, parse
from kbuild.recipe.model import Arg, Condition, KernelCall, LaunchSpec, Recipe, Word
from kbuild.recipe.scope import Scope
from kbuild.runtime.strides import stride_name

TEMPLATE = "kbuild/compute.cu.j2"
_FLAGS = (
    # A value must have the same bits in every pass and kernel that computes it.
    "--fmad=false",
    # A stage has up to ten kernels, which ptxas can then optimise side by side.
    "-Xptxas=--split-compile=8",
)


def elements(axes: Sequence[str]) -> str:
    return product(axis if axis.isidentifier() else f"({axis})" for axis in axes)


@dataclass
class Computation:
    """What a recipe's table asks of the engine, in one configuration."""

    formulas: Formulas
    buffers: Mapping[str, Buffer]
    # A buffer that is not here may have any stride on each axis that no stage takes in vectors.
    strides: Mapping[str, Sequence[str]] = field(default_factory=dict)
    is_exact: bool = False  # If so, every function and quotient is CUDA's own, and fp8 overflows.


@dataclass
class LoweredStage:
    """The template reads its attributes."""

    number: int
    prefix: str  # of its lets, with no dot
    suffix: str  # of its kernels' names
    passes: Passes
    source: StageSource
    rules: Rules
    when: str = "true"

    @property
    def shorthand(self) -> Shorthand:
        return Shorthand(self.prefix)

    @property
    def struct(self) -> str:
        return "TransposedStage" if self.passes.domain.is_transposed else f"Stage{self.suffix}"

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(launch.kernel for launch in self.rules.launches))


class Lowering:
    def __init__(
        self, computation: Computation, choices: Choices, scope: Scope, key: str, where: Location
    ) -> None:
        """`key` is the name of the recipe's table."""
        self.computation = computation
        self.choices = choices
        self._scope = scope
        self._key = key
        self._where = where
        self.program = divide(computation.formulas, computation.buffers, f"{key}.")
        goes_down = any(stage.domain.down for stage in self.program.stages)
        if goes_down and not choices.are_in_recipe:
            add_transposed_stage(self.program, computation.formulas)
        self._passes = {stage: Passes(stage, self.program) for stage in self.program.every_stage}
        self._strides = {name: self._strides_of(name) for name in self.program.buffers}

    def _strides_of(self, name: str) -> Sequence[str]:
        if name in self.computation.strides:
            return self.computation.strides[name]
        axes = self.program.buffers[name].axes
        arg = self._scope.recipe.buffers[name] if name in self.computation.buffers else None
        dense = {axis for passes in self._passes.values() for axis in passes.contiguous_axes(name)}
        strides: list[str] = []
        nested = "1"
        for position, axis in reversed(numbered_axes(arg) if arg else list(enumerate(axes))):
            is_free = arg and not arg.clear and axis not in dense
            strides.insert(0, stride_name(name, position) if is_free else nested)
            nested = elements([axis]) if strides[0] == "1" else f"{strides[0]} * {elements([axis])}"
        return strides

    @cached_property
    def stages(self) -> list[LoweredStage]:
        scalars = {name: self._scope.dtype(arg) for name, arg in self._scope.recipe.scalars.items()}
        numbered = [stage for stage in self._passes if not stage.domain.is_transposed]
        lowered: dict[Stage, LoweredStage] = {}
        for stage, passes in self._passes.items():
            # A transposed stage runs in place of all the others, and does not change their names.
            number, prefix, suffix = 1, self._key, ""
            if stage.domain.is_transposed:
                prefix = f"{self._key}.transposed"
            elif len(numbered) > 1:
                number = numbered.index(stage) + 1
                prefix, suffix = f"{self._key}.stage{number}", str(number)
            source = StageSource(passes, self._strides, scalars, self.computation.is_exact)
            rules = self._rules(passes, source, is_first=number == 1)
            lowered[stage] = LoweredStage(number, prefix, suffix, passes, source, rules)
        for stage in self.program.stages:
            own = lowered[stage]
            if stage.otherwise:
                fits = "$fits" if own.passes.merges else "true"
                own.rules.lets["runs"] = _both(fits, self._is_wanted(stage.otherwise))
                own.when = own.shorthand.expand("$runs")
            for each in stage.otherwise or [stage]:
                is_needed = f"not {own.when}" if stage.otherwise else "true"
                lowered[each].when = _both(is_needed, self._is_wanted([each]))
        return list(lowered.values())

    @property
    def headers(self) -> list[str]:
        return sorted({kernel.header for stage in self.stages for kernel in stage.kernels})

    def _is_wanted(self, stages: Sequence[Stage]) -> str:
        """Return whether the caller has given some output of each of these stages."""
        tests = [
            f"({' or '.join(f'{name}.given' for name in stage.stores)})"
            for stage in stages
            if all(self.program.buffers[name].is_optional for name in stage.stores)
        ]
        return " and ".join(tests) or "true"

    def _rules(self, passes: Passes, source: StageSource, is_first: bool) -> Rules:
        if passes.domain.is_transposed:
            rules = short_column_rules.short_columns(passes, self.choices)
        elif not passes.domain.down:
            rules = row_rules.along_rows(passes, self.choices, is_first)
        elif passes.merges:
            rules = column_rules.along_rows_and_down_columns(passes, self.choices)
        else:
            rules = column_rules.down_columns(passes, self.choices, int(self._scope.values["arch"]))
        return rules._replace(
            lets={**self._sizes(passes, source), **rules.lets, **self.choices.lets}
        )

    def _sizes(self, passes: Passes, source: StageSource) -> dict[str, str]:
        domain = passes.domain
        lets = {"cols": elements(domain.cols)}
        if domain.down:
            lets |= {"groups": elements(domain.groups), "length": elements(domain.down)}
        else:
            lets["rows"] = elements(domain.rows)
        lets["dense"] = " and ".join(self._dense_tests(passes)) or "true"
        if passes.may_use_32_bits:
            stride_bits = " | ".join(f"({stride})" for stride in source.used_strides) or "0"
            lets["has_small_strides"] = f"0 <= ({stride_bits}) < 2**32"
        if domain.is_transposed:
            return lets | {"inner": elements(domain.inner)}
        # These are the strides from one row to the next.
        strides = {name: self._strides[name][: -len(domain.cols)] for name in passes.vector_buffers}
        whole = domain.rows + domain.cols
        multiples = " | ".join(dict.fromkeys(f"({s})" for own in strides.values() for s in own))
        is_one_row = multiples and self._may_be_one_row(passes)
        if is_one_row:
            lets["cols"] = f"{elements(whole)} if $dense else {lets['cols']}"
            lets["rows"] = f"1 if $dense else {lets['rows']}"

        def is_aligned(width: int) -> str:
            tests = [f"$cols % {width} == 0"]
            if is_one_row:
                tests.append(f"($dense or ({multiples}) % {width} == 0)")
            elif multiples:
                tests.append(f"({multiples}) % {width} == 0")
            return " and ".join(sorted(tests + self._alignment_tests(strides, width)))

        lets["aligned"] = is_aligned(passes.width)
        if passes.is_elementwise:
            tests = self._alignment_tests(passes.own_buffers, passes.width)
            lets["starts_aligned"] = " and ".join(tests) or "true"
        elif not domain.down and passes.has_pairs:
            lets["aligned_pairs"] = is_aligned(2)
        return lets

    def _dense_tests(self, passes: Passes) -> Iterator[str]:
        """Yield what must hold for a stage's rows to lie end to end in each of its own buffers.

        A transposed stage asks only that they have no gaps.
        """
        domain = passes.domain
        for name in passes.own_buffers:
            axes = self.program.buffers[name].axes
            order = axes if domain.is_transposed else domain.rows + domain.cols
            for axis, stride in zip(axes, self._strides[name], strict=True):
                if axis not in passes.contiguous_axes(name):
                    yield f"{stride} == {elements(order[order.index(axis) + 1 :])}"

    def _alignment_tests(self, names: Iterable[str], width: int) -> list[str]:
        """Scratch is always aligned, so it needs no test."""
        buffers = self.computation.buffers
        given = (name for name in names if name in buffers)
        return [f"{name}.alignment >= {width * buffers[name].dtype.size}" for name in given]

    def _may_be_one_row(self, passes: Passes) -> bool:
        """Return whether it works on equal shapes, so that dense buffers are each one long row."""
        whole = passes.domain.rows + passes.domain.cols
        if passes.reducer_of or passes.row_stores:
            return False
        leaves = graph.walk(passes.stage.stores.values(), lambda node: node.op == "load")
        loads = [node for node in leaves if node.op == "load" and node.axes]
        return all(node.op != "index" for node in leaves) and all(
            passes.is_vector(load) and self.program.buffers[load.detail].axes == whole
            for load in loads
        )

    def recipe(self) -> Recipe:
        recipe, where = self._scope.recipe, self._where
        lets: dict[str, Expr] = {}
        structs: dict[str, dict[str, Expr]] = {}
        conditions = list(self._axis_conditions())
        notes: list[Condition] = []
        launches: list[LaunchSpec] = []
        scratch = [
            self._scratch(name, buffer.dtype.name, buffer.axes)
            for name, buffer in self.program.buffers.items()
            if buffer.is_scratch
        ]
        for stage in self.stages:
            short = stage.shorthand
            for name, text in stage.rules.lets.items():
                lets[short.expand(f"${name}")] = short.expr(" ".join(text.split()), where)
            for let, test, message in stage.rules.limits:
                place = self.choices.places.get(let, where)
                conditions.append(short.condition(_implied(stage.when, test), place, message))
            title = f"stage {stage.number}: " if stage.suffix else ""
            for test, message in stage.rules.notes:
                notes.append(short.condition(_both(stage.when, test), where, title + message))
            scratch += self._merging_scratch(stage)
            launches += self._launches(stage, structs)
        return replace(
            recipe,
            source=Word(TEMPLATE, where),
            lets={**recipe.lets, **lets},
            # As constants these would rule kernels out, and a knob must not change the artifact.
            runtime_lets=frozenset(lets),
            require=(*recipe.require, *conditions),
            scratch=(*recipe.scratch, *scratch),
            structs=structs,
            launches=tuple(launches),
            notes=tuple(notes),
            flags=(*_FLAGS, *recipe.flags),
        )

    def _scratch(self, name: str, dtype: str, sizes: Sequence[str], clear: str = "") -> Arg:
        shape = tuple(parse(size, self._where, verbatim=False) for size in sizes or "1")
        return Arg(name, Word(dtype, self._where), shape, "scratch", clear, self._where)

    def _merging_scratch(self, stage: LoweredStage) -> list[Arg]:
        """Return the partial results of a stage that is split, and its counters."""

        def shape(first: str, *others: str) -> list[str]:
            if stage.when != "true":
                first = f"({first}) if {stage.when} else 0"
            return [stage.shorthand.expand(size) for size in (first, *others)]

        dtype = stage.passes.partial_dtype
        words = stage.passes.partial_bytes // dtype.size
        partials = shape(*stage.rules.partials, *([str(words)] if words > 1 else []))
        return [
            self._scratch(f"{stage.prefix}.partials", dtype.name, partials),
            self._scratch(f"{stage.prefix}.arrivals", "u32", shape(stage.rules.arrivals), "clean"),
        ]

    def _launches(
        self, stage: LoweredStage, structs: dict[str, dict[str, Expr]]
    ) -> Iterator[LaunchSpec]:
        """Add the kernels' arguments to `structs`."""

        def expr(text: str) -> Expr:
            return stage.shorthand.expr(text, self._where)

        def schedule_of(launch: Launch) -> str:
            number = schedules.index(launch.schedule) + 1
            return f"{stage.prefix}.schedule{number}"

        arguments = f"{stage.prefix}.arguments"
        structs[arguments] = {each.name: expr(each.value) for each in stage.source.members}
        structs[arguments] |= {"partials": expr("$partials"), "arrivals": expr("$arrivals")}
        schedules: list[Mapping[str, str]] = []
        for launch in stage.rules.launches:
            if launch.schedule not in schedules:
                schedules.append(launch.schedule)
                structs[schedule_of(launch)] = {n: expr(t) for n, t in launch.schedule.items()}
            args = expr(arguments), expr(schedule_of(launch))
            yield LaunchSpec(
                KernelCall(launch.kernel.name + stage.suffix, None, args, self._where),
                grid=(expr(launch.grid),),
                block=tuple(map(expr, launch.block)),
                cluster=(expr(launch.cluster),),
                smem=expr(launch.smem),
                when=expr(_both(stage.when, launch.when)),
                overlap_stream=expr("arch >= 90"),
            )

    def _axis_conditions(self) -> Iterator[Condition]:
        """An extreme of no elements is refused, unless the outputs that need it are empty too."""
        formulas = self.computation.formulas
        found: dict[str, Condition] = {}
        for name, value in formulas.stores.items():
            for node in graph.walk([value]):
                extreme = node.how.removeprefix("arg")
                if extreme not in ("min", "max"):
                    continue
                where = formulas.places.get(node, self._where)
                length, output = elements(node.over), self.program.buffers[name]
                tests = {}
                if not set(node.over) <= set(output.axes):
                    tests[f"{length} > 0"] = f"an empty axis has no {extreme}imum"
                if extreme != node.how:
                    most, indexer = 2**32 - 1, node.how  # The kernels hold an index in 32 bits.
                    if node is value and output.dtype.kind == "int":
                        most, indexer = min(most, output.dtype.limits[1] + 1), name
                    message = f"`{indexer}` can index {most} elements, and the axis has"
                    tests[f"{length} <= {most}"] = f"{message} {{{length}}}"
                for test, message in tests.items():
                    found.setdefault(test, Condition(parse(test, where, verbatim=False), message))
        return iter(found.values())


def _both(first: str, second: str) -> str:
    if "true" in (first, second):
        return second if first == "true" else first
    return f"{first} and ({second})"


def _implied(when: str, test: str) -> str:
    return test if when == "true" else f"not ({when}) or {test}"
