"""Read `[reduction]`, and say what the tuner may choose for it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from kbuild.base.errors import Location, RecipeError
from kbuild.base.record import record
from kbuild.plan.schedule.compute.engine import FINISH_CHOICES, SPLIT_CHOICES, EngineSchedule
from kbuild.plan.schedule.compute.formulas import REDUCTIONS
from kbuild.plan.schedule.compute.lowering import Computation
from kbuild.plan.schedule.compute.rules import Choices
from kbuild.plan.schedule.reduction.computation import AXES, write_computation
from kbuild.plan.schedule.reduction.problem import Problem
from kbuild.plan.schedule.shorthand import product
from kbuild.recipe import values
from kbuild.recipe.document import Node
from kbuild.recipe.expr import Expr, Value, parse
from kbuild.recipe.keys import EXPRESSION, TEXT, described, one_of, one_or_many, table_of
from kbuild.recipe.model import Arg, Recipe, Word
from kbuild.recipe.schedule import KeyFields
from kbuild.recipe.scope import Scope

_MAX_UNROLL = 16
_SHORT_ROW_VECTORS = 256
_LET_KEYS = {"splits": "split", "threads": "threads", "lanes": "lanes"}  # the key that sets each
_TUNING_KEYS = described(
    split=(EXPRESSION, "auto, or how many blocks share one reduction"),
    threads=(EXPRESSION, "The block's size"),
    lanes=(EXPRESSION, "Threads to a short row, or across columns"),
    unroll=(EXPRESSION, "Loads in flight"),
)
_KEYS = _TUNING_KEYS | described(
    op=(one_of(REDUCTIONS), "The operation"),
    input=(one_or_many(TEXT), "The buffers that are reduced"),
    over=(one_or_many(EXPRESSION), "The axes, by dimension or by number"),
    outputs=(one_or_many(TEXT), "The buffers that get the value, and the index"),
    before=(TEXT, "An expression of each element"),
    after=(TEXT, "An expression of `value`, the result"),
    finish=(one_of(FINISH_CHOICES), "How a split's parts are merged"),
)
# What the tuner tries in place of the automatic rules.
_KNOBS: dict[str, tuple[Value, ...]] = {
    "split": SPLIT_CHOICES,
    "threads": ("auto", 128, 256, 512, 1024),
    "finish": FINISH_CHOICES,
}


@record
class Reduction(EngineSchedule):
    key = "reduction"
    schema = table_of(_KEYS, "op", "input", "over", "outputs") | {
        "description": "In place of source and launch"
    }

    op: Word
    inputs: tuple[Word, ...]
    over: tuple[Expr, ...]
    outputs: tuple[Word, ...]
    before: Expr | None
    after: Expr | None
    finish: str
    tuning: Mapping[str, Expr]  # those of `split`, `threads`, `lanes` and `unroll` that are fixed
    where: Location

    @classmethod
    def read(cls, node: Node, args: Sequence[Arg], top_keys: Collection[str]) -> Reduction:
        table = node.table(_KEYS, top_keys)

        def non_empty(key: str, example: str) -> list[Node]:
            listed = table.need(key, example)
            if not listed.many():
                raise listed.error(f"`{key}` is empty", f"write {key} = {example}")
            return listed.many()

        op = table.need("op", '"sum"')
        op.choice(REDUCTIONS)
        all_outputs = ", ".join(f'"{arg.name}"' for arg in args if arg.is_output)
        return cls(
            op=values.word(op),
            inputs=tuple(map(values.word, non_empty("input", '"x"'))),
            over=tuple(map(values.expression, non_empty("over", '"cols"'))),
            outputs=tuple(map(values.word, non_empty("outputs", f"[{all_outputs}]"))),
            before=table.optional("before", values.element_expression),
            after=table.optional("after", values.element_expression),
            finish=table.optional("finish", lambda node: node.choice(FINISH_CHOICES)) or "auto",
            tuning={
                key: values.expression(child)
                for key in _TUNING_KEYS
                if (child := table.get(key)) and child.value != "auto"
            },
            where=node.key_where,
        )

    def key_fields(self) -> KeyFields:
        return KeyFields(
            op=self.op,
            inputs=self.inputs,
            over=self.over,
            outputs=self.outputs,
            before=self.before,
            after=self.after,
            finish=self.finish,
            tuning=self.tuning,
        )

    def expressions(self) -> Iterable[Expr]:
        return self.tuning.values()

    @property
    def knobs(self) -> dict[str, tuple[Value, ...]]:
        if "split" in self.tuning:
            return {}  # a fixed split promises the same bits, which any knob could change
        fixed = set(self.tuning)
        if self.finish != "auto":
            fixed.add("finish")
        return {f"reduction.{key}": tried for key, tried in _KNOBS.items() if key not in fixed}

    def computation(self, constants: Scope) -> Computation:
        return write_computation(self, constants)

    def choices(self, constants: Scope, knobs: Mapping[str, str]) -> Choices:
        given = {key: f"reduction.given_{key}" for key in self.tuning} | dict(knobs)
        lets = {let: given[key] for let, key in _LET_KEYS.items() if key in given}
        if not Problem(self, constants).groups.inner and lets.keys() - {"splits"}:
            # `lanes` is for short rows. Any other row has a block to itself.
            threads = lets.get("threads")
            short = lets.get("lanes", f"min($wanted_lanes, {threads})")
            is_short = f"$splits == 1 and $vectors <= {_SHORT_ROW_VECTORS}"
            lets["lanes"] = f"{short} if {is_short} else {threads or '$wanted_lanes'}"
        places = {
            let: self.tuning[key].where for let, key in _LET_KEYS.items() if key in self.tuning
        }
        finish = knobs.get("finish", self.finish)
        return Choices(lets, places, finish, self._unroll(constants), "split" in self.tuning)

    def _unroll(self, constants: Scope) -> int | None:
        expr = self.tuning.get("unroll")
        if expr is None:
            return None
        if not constants.knows(expr):
            raise RecipeError("`unroll` cannot depend on a run-time value", expr.where)
        unroll = constants.integer(expr, "`unroll`", least=1)
        if unroll > _MAX_UNROLL:
            raise RecipeError(f"`unroll` is at most {_MAX_UNROLL}, and is {unroll}", expr.where)
        return unroll

    def lower(self, constants: Scope, knobs: Mapping[str, Value]) -> Recipe:
        groups = Problem(self, constants).groups
        for key, expr in self.tuning.items():
            if constants.kind(expr) != "int":
                raise RecipeError(f'`{key}` must be "auto" or an integer', expr.where)
        lets = {f"reduction.given_{key}": expr for key, expr in self.tuning.items()}
        for axis, shape in zip(AXES, groups, strict=True):
            elements = product(f"({size})" for size in shape)
            lets[axis] = parse(elements, self.where, verbatim=False)
        recipe = super().lower(constants, knobs)
        return replace(recipe, lets={**recipe.lets, **lets})
