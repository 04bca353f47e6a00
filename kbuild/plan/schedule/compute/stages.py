"""Divide the formulas into stages, each of which is one pass of kernels over some rows and columns.

A stage does its own reductions, and computes every other value again where it needs it. What it
needs of another stage's reductions passes through scratch.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kbuild.plan.schedule.compute import graph
from kbuild.plan.schedule.compute.formulas import Formulas
from kbuild.plan.schedule.compute.graph import Node
from kbuild.plan.schedule.compute.patterns import online_form
from kbuild.runtime.dtypes import DTYPES, DType

Axes = tuple[str, ...]
_DIVISIBLE = ("sum", "mean", "min", "max", "logsumexp")  # These can go one axis after another.


class Buffer(NamedTuple):
    axes: Axes
    dtype: DType
    is_optional: bool = False
    is_scratch: bool = False


class Domain(NamedTuple):
    """What a stage runs over. Its threads lie along `cols`, which are the buffers' last axes."""

    rows: Axes
    cols: Axes
    down: Axes = ()  # those of `rows` that it reduces, for each column
    # In a transposed stage, `cols` is an earlier axis, and these of `rows` are the buffers' last.
    inner: Axes = ()

    @property
    def is_transposed(self) -> bool:
        return bool(self.inner)

    def is_whole(self, axes: Axes) -> bool:
        """Return whether a buffer with these axes has an element for each of the stage's."""
        whole = self.rows + self.cols
        return set(axes) == set(whole) if self.is_transposed else axes == whole

    @property
    def groups(self) -> Axes:
        return tuple(axis for axis in self.rows if axis not in self.down)

    @property
    def result_axes(self) -> frozenset[str]:
        return frozenset((*self.groups, *self.cols) if self.down else self.rows)


@dataclass(eq=False)
class Stage:
    domain: Domain
    stores: dict[str, Node]
    # A stage that fuses work along rows with work down columns keeps the two unfused stages here.
    # They run in its place if a block cannot hold a row, or if no column's result is wanted. A
    # transposed stage keeps those that run if its threads cannot hold a column.
    otherwise: Sequence[Stage] = ()

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return graph.walk(self.stores.values())

    @property
    def loaded(self) -> set[str]:
        return {node.detail for node in self.nodes if node.op == "load"}

    @property
    def reduces(self) -> bool:
        return any(node.op == "reduce" for node in self.nodes)


@dataclass
class Program:
    buffers: dict[str, Buffer]
    real: DType
    names: dict[Node, str]
    stages: list[Stage] = field(default_factory=list)

    @property
    def every_stage(self) -> list[Stage]:
        return [each for stage in self.stages for each in (stage, *stage.otherwise)]


def is_plain(load: Node, buffer: Buffer) -> bool:
    """Return whether a load is at the stage's own place on each axis."""
    return load.operands == tuple(map(graph.index, buffer.axes))


def _is_reduction(node: Node) -> bool:
    return node.op == "reduce"


def _nearest_reductions(value: Node) -> list[Node]:
    return list(filter(_is_reduction, graph.walk([value], _is_reduction)))


def divide(formulas: Formulas, buffers: Mapping[str, Buffer], prefix: str) -> Program:
    """Return the formulas as stages. The names of their scratch buffers start with `prefix`.

    If a stage could overwrite an `inout` buffer before it has been read, the division is repeated
    with that buffer first copied to scratch.
    """
    copied: list[Node] = []
    while True:
        program = Program(dict(buffers), formulas.real, dict(formulas.names))
        _Divider(program, prefix).run(formulas.stores, copied)
        unsafe = _overwritten_loads(program)
        if not unsafe:
            return program
        copied += unsafe


def add_transposed_stage(program: Program, formulas: Formulas) -> None:
    """Add a stage that does all the work on short columns, if no column depends on another."""
    if any(stage.otherwise for stage in program.stages):
        return
    buffers = {name: each for name, each in program.buffers.items() if not each.is_scratch}
    transposed = Program(buffers, program.real, program.names)
    _TransposingDivider(transposed, prefix="").run(formulas.stores, copied=())
    if len(transposed.stages) > 1 or _overwritten_loads(transposed):
        return
    (stage,) = transposed.stages
    if stage.domain.is_transposed and len(stage.domain.cols) == 1:
        program.stages = [replace(stage, otherwise=program.stages)]


def _overwritten_loads(program: Program) -> list[Node]:
    """Return the loads from `inout` buffers that another thread's store may get ahead of."""
    unsafe: dict[Node, None] = {}
    written: set[str] = set()
    for stage in program.stages:
        for each in stage.otherwise or [stage]:
            for node in each.nodes:
                is_late = node.op == "load" and node.detail in written
                is_own = node.op == "load" and node.detail in each.stores
                if is_late or (is_own and not _is_read_by_its_writer(node, each, program)):
                    unsafe[node] = None
            written.update(name for name in each.stores if not program.buffers[name].is_scratch)
    return list(unsafe)


def _is_read_by_its_writer(load: Node, stage: Stage, program: Program) -> bool:
    axes = program.buffers[load.detail].axes
    if not is_plain(load, program.buffers[load.detail]):
        return False
    if stage.domain.is_whole(axes):
        return True
    shared = [
        value for name, value in stage.stores.items() if {*program.buffers[name].axes} != {*axes}
    ]
    return load not in graph.walk([*shared, *filter(_is_reduction, stage.nodes)])


class _Divider:
    def __init__(self, program: Program, prefix: str) -> None:
        self._program = program
        self._prefix = prefix
        self._saved: dict[Node, str] = {}  # the scratch that holds each such value

    def run(self, outputs: Mapping[str, Node], copied: Sequence[Node]) -> None:
        """The `copied` loads go to scratch before anything else happens."""
        values = self._rewrite(outputs.values(), self._with_fewer_passes)
        values = self._rewrite(values, self._without_gather)
        copies = {load: self._through_scratch(load) for load in copied}
        first = {load.detail for load in copies.values()}

        def from_copies(value: Node) -> Node:
            return self._rewrite([value], lambda n: copies.get(n, n), copies.__contains__)[0]

        placed: dict[str, tuple[Domain | None, Node]] = {}
        pending = dict(zip(outputs, values, strict=True))
        while pending:
            for name, value in pending.items():
                value = value if name in first else from_copies(value)
                domain = self._home(value, self._program.buffers[name].axes)
                placed[name] = domain, self._own_part(value, domain)
            pending = {name: value for value, name in self._saved.items() if name not in placed}
        self._program.stages = self._fused(self._stages(placed, first, set(outputs)))

    def _rewrite(
        self, values: Iterable[Node], change: graph.Change, stops: graph.Stops = graph.never
    ) -> list[Node]:
        return graph.rewrite(list(values), change, self._program.names, stops)

    def _through_scratch(self, value: Node) -> Node:
        buffers = self._program.buffers
        if value not in self._saved:
            self._saved[value] = name = f"{self._prefix}saved{len(self._saved) + 1}"
            dtypes = {"float": self._program.real, "int": DTYPES["i64"], "bool": DTYPES["bool"]}
            buffers[name] = Buffer(self._ordered(value), dtypes[value.kind], is_scratch=True)
        name = self._saved[value]
        return graph.load(name, value.kind, buffers[name].axes)

    # ---- Rewriting

    def _with_fewer_passes(self, node: Node) -> Node:
        """Use a reduction's online form, or else reduce its last axes first if that is quicker."""
        if node.op != "reduce":
            return node
        (operand,) = node.operands
        last = self._last_reduced_axes(node)
        if not last or set(last) == set(node.over):
            if not last or self._moves_together(operand, last) or node.how not in _DIVISIBLE:
                return online_form(node)
            last = last[-1:]
        elif node.how not in _DIVISIBLE:
            return node
        others = [axis for axis in node.over if axis not in last]
        return graph.reduce(node.how, graph.reduce(node.how, operand, last), others)

    def _without_gather(self, node: Node) -> Node:
        """Move an `at` down to the loads of its value."""
        if node.op != "at":
            return node
        (value, position), axis = node.operands, node.detail
        own = graph.index(axis)

        def moved(each: Node) -> Node:
            if each.op == "reduce" and axis in each.axes:
                saved = self._through_scratch(each)
                return graph.with_operands(saved, [moved(index) for index in saved.operands])
            if each.op == "load" and self._program.buffers[each.detail].is_optional:
                given = graph.scalar(f"{each.detail}.given", "bool")
                return graph.where(given, each, graph.as_kind(graph.constant(0), each.kind))
            return position if each is own else each

        (result,) = graph.rewrite(
            [value], moved, {}, lambda each: each.op == "reduce" or axis not in each.axes
        )
        if result.op == "load" and value.op == "load" and own in value.operands:
            return result  # A load checks its own positions.
        return graph.where(graph.is_inside(position, axis), result, graph.outside_value(node.kind))

    # ---- Domains

    def _ordered(self, value: Node) -> Axes:
        """Return a value's axes in the order in which its largest input has them."""
        loads = (each for each in graph.walk([value]) if each.op == "load")
        orders = [[axis for at in load.operands for axis in sorted(at.axes)] for load in loads]
        orders += [list(buffer.axes) for buffer in self._program.buffers.values()]
        best = max(orders, key=lambda order: len(value.axes.intersection(order)), default=[])
        known = [axis for axis in dict.fromkeys(best) if axis in value.axes]
        return (*sorted(value.axes.difference(known)), *known)

    def _last_reduced_axes(self, reduction: Node) -> Axes:
        axes = self._ordered(reduction.operands[0])
        kept = [position for position, axis in enumerate(axes) if axis not in reduction.over]
        return axes[max(kept, default=-1) + 1 :]

    @staticmethod
    def _moves_together(value: Node, axes: Axes) -> bool:
        """Return whether each of a value's inputs has all of these axes, or none."""
        leaves = graph.walk([value], lambda node: node.op in ("load", "reduce"))
        return all(node.axes.isdisjoint(axes) or node.axes >= set(axes) for node in leaves)

    def _domain(self, reduction: Node) -> Domain:
        (operand,) = reduction.operands
        axes, over = self._ordered(operand), reduction.over
        if not axes or axes[-1] in over or not over:
            return Domain(tuple(axis for axis in axes if axis not in over), over)
        cols = axes[max(map(axes.index, over)) + 1 :]
        if not self._moves_together(operand, cols):
            cols = cols[-1:]
        return Domain(axes[: -len(cols)], cols, over)

    def _home(self, value: Node, axes: Axes) -> Domain | None:
        """Return the domain of a reduction whose stage can also store this value."""
        for domain in map(self._domain, reversed(_nearest_reductions(value))):
            if _can_store(domain, axes):
                return domain
        return None

    def _own_part(self, value: Node, home: Domain | None) -> Node:
        """Return `value` with loads from scratch in place of what other stages must compute."""

        def foreign_parts(root: Node, own: Domain | None) -> Node:
            def is_foreign(node: Node) -> bool:
                reductions = _nearest_reductions(node)
                domains = set(map(self._domain, reductions))
                return len(domains) == 1 and own not in domains and node.axes == reductions[0].axes

            def stops(node: Node) -> bool:
                return is_foreign(node) or (_is_reduction(node) and bool(own and own.down))

            # What stops keeps its operands, and so is still the node that was asked about.
            ends = set(filter(stops, graph.walk([root], stops)))

            def changed(node: Node) -> Node:
                if node not in ends:
                    return node
                if is_foreign(node):
                    return self._through_scratch(node)
                # A reduction down columns is known only when its stage has ended.
                return graph.with_operands(node, [foreign_parts(node.operands[0], None)])

            return self._rewrite([root], changed, ends.__contains__)[0]

        return foreign_parts(value, home)

    # ---- The order of the stages

    def _stages(
        self, placed: Mapping[str, tuple[Domain | None, Node]], first: set[str], outputs: set[str]
    ) -> list[Stage]:
        @functools.cache
        def depth(name: str) -> int:
            """Return the length of the chain of scratch buffers that ends with this buffer."""
            loads = (node.detail for node in graph.walk([placed[name][1]]) if node.op == "load")
            earlier = [depth(each) for each in loads if each in placed and each not in outputs]
            return 1 + max(earlier, default=-1 if name in first else 0)

        homes = [home for home, _ in placed.values() if home and not home.down]
        domains = {}
        for name, (home, _) in placed.items():
            axes = self._program.buffers[name].axes
            joined = (each for each in homes if _can_store(each, axes) and name not in first)
            domains[name] = home or next(joined, Domain(axes[:-1], axes[-1:]))
        stages: dict[tuple[int, Domain], Stage] = {}
        for name, domain in domains.items():
            # Nothing waits for an output, so it joins the last stage that has its domain.
            alike = [other for other in domains if domains[other] == domain]
            key = max(map(depth, alike if name in outputs else [name])), domain
            stages.setdefault(key, Stage(domain, {})).stores[name] = placed[name][1]
        read = {name for stage in stages.values() for name in stage.loaded} & outputs
        order = sorted(stages, key=lambda key: (key[0], not read.isdisjoint(stages[key].stores)))
        return [stages[key] for key in order]

    def _fused(self, stages: list[Stage]) -> list[Stage]:
        """Join each stage down columns with one along the same rows, to share their reads."""
        for down in [stage for stage in stages if stage.domain.down]:
            for along in stages:
                if along.domain == down.domain._replace(down=()) and self._can_join(
                    along, down, stages
                ):
                    position = stages.index(along)
                    stages[position] = self._joined(along, down, stages)
                    stages.remove(down)
                    break
        return stages

    def _can_join(self, along: Stage, down: Stage, stages: Sequence[Stage]) -> bool:
        """The joined stage takes the place of the one along rows."""
        later = stages[stages.index(along) + 1 :]
        if any(not down.loaded.isdisjoint(each.stores) for each in later if each is not down):
            return False
        if down not in later and any(
            not each.loaded.isdisjoint(down.stores) for each in stages if each not in later
        ):
            return False
        at_the_end = graph.walk(down.stores.values(), _is_reduction)
        if any(node.op == "load" and node.detail in along.stores for node in at_the_end):
            return False
        loads = (node for node in down.nodes if node.op == "load" and node.detail in along.stores)
        if not all(is_plain(load, self._program.buffers[load.detail]) for load in loads):
            return False
        shared = (self._program.buffers[name] for name in along.loaded & down.loaded)
        return any(buffer.axes == along.domain.rows + along.domain.cols for buffer in shared)

    def _joined(self, along: Stage, down: Stage, stages: Sequence[Stage]) -> Stage:
        buffers = self._program.buffers
        saved = {name: value for name, value in along.stores.items() if buffers[name].is_scratch}

        def inlined(node: Node) -> Node:
            return saved.get(node.detail, node) if node.op == "load" else node

        values = self._rewrite(down.stores.values(), inlined)
        read = {name for each in stages if each is not down for name in each.loaded}
        kept = {n: value for n, value in along.stores.items() if n not in saved or n in read}
        joined = Stage(down.domain, kept | dict(zip(down.stores, values, strict=True)))
        if not along.reduces and not all(buffers[name].is_optional for name in down.stores):
            return joined
        is_overwritten = any(name in down.loaded - saved.keys() for name in along.stores)
        is_independent = down.loaded.isdisjoint(saved)
        apart = [down, along] if is_overwritten and is_independent else [along, down]
        return replace(joined, otherwise=apart)


class _TransposingDivider(_Divider):
    """This treats a reduction down columns as one along the rows of the transposed buffers."""

    def _domain(self, reduction: Node) -> Domain:
        domain = super()._domain(reduction)
        if not domain.down:
            return domain
        return Domain(domain.groups + domain.cols, domain.down, inner=domain.cols)


def _can_store(domain: Domain, axes: Axes) -> bool:
    is_whole = domain.is_whole(axes) and not domain.down
    return is_whole or set(axes) == domain.result_axes
