"""Read `[reduction]`, and say what the tuner may choose for it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from kbuild.base.errors import Location, RecipeError, suggest
from kbuild.base.record import record
from kbuild.plan.schedule.reduction.lowering import lower_reduction
from kbuild.plan.schedule.reduction.problem import Problem
from kbuild.plan.schedule.reduction.split import FINISHES
from kbuild.recipe import values
from kbuild.recipe.cases import read_number
from kbuild.recipe.document import Node
from kbuild.recipe.expr import Expr, Value
from kbuild.recipe.keys import EXPRESSION, TEXT, described, one_of, one_or_many, table_of
from kbuild.recipe.model import Arg, Recipe, Word
from kbuild.recipe.schedule import KeyFields, Schedule
from kbuild.recipe.scope import Scope

_OPS = ("sum", "mean", "min", "max", "argmin", "argmax", "logsumexp")
_FINISH_CHOICES = ("auto", *FINISHES)
_TUNING_KEYS = described(
    split=(EXPRESSION, "auto, or how many blocks share one reduction"),
    threads=(EXPRESSION, "The block's size"),
    lanes=(EXPRESSION, "Threads to a short row, or across columns"),
    unroll=(EXPRESSION, "Loads in flight"),
)
_KEYS = _TUNING_KEYS | described(
    op=(one_of(_OPS), "The operation"),
    input=(one_or_many(TEXT), "The buffers that are reduced"),
    over=(one_or_many(EXPRESSION), "The axes, by dimension or by number"),
    outputs=(one_or_many(TEXT), "The buffers that get the value, and the index"),
    before=(TEXT, "An expression of each element"),
    after=(TEXT, "An expression of `value`, the result"),
    finish=(one_of(_FINISH_CHOICES), "How a split's parts are merged"),
)
# What the tuner tries in place of the automatic rules. "auto" is already the second-kernel finish.
_KNOBS: dict[str, tuple[Value, ...]] = {
    "split": ("auto", *(2**bits for bits in range(13))),
    "threads": ("auto", 128, 256, 512, 1024),
    "finish": ("auto", "last-block", "cluster"),
}


@record
class Reduction(Schedule):
    key = "reduction"
    schema = table_of(_KEYS, "op", "input", "over", "outputs") | {
        "description": "In place of source and launch"
    }
    writes_kernels = True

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
        op.choice(_OPS)
        all_outputs = ", ".join(f'"{arg.name}"' for arg in args if arg.is_output)
        return cls(
            op=values.word(op),
            inputs=tuple(map(values.word, non_empty("input", '"x"'))),
            over=tuple(map(values.expression, non_empty("over", '"cols"'))),
            outputs=tuple(map(values.word, non_empty("outputs", f"[{all_outputs}]"))),
            before=table.optional("before", values.element_expression),
            after=table.optional("after", values.element_expression),
            finish=table.optional("finish", lambda node: node.choice(_FINISH_CHOICES)) or "auto",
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

    def read_knob(self, name: str, raw: object, where: Location) -> Value:
        if name == "reduction.finish":
            if raw not in _FINISH_CHOICES:
                hint = suggest(str(raw), _FINISH_CHOICES)
                raise RecipeError(f"unknown finish `{raw}`", where, hint)
            return str(raw)
        if raw == "auto":
            return "auto"
        count = read_number(raw, where) if isinstance(raw, str) else raw
        if type(count) is not int:
            raise RecipeError(f'`{name}` is "auto" or an integer', where)
        return count

    def lower(self, constants: Scope, knobs: Mapping[str, Value]) -> Recipe:
        return lower_reduction(self, constants, knobs)

    def template_values(self, scope: Scope) -> Mapping[str, object]:
        return {"problem": Problem(self, scope), "unroll": scope.values["reduction.unroll"]}
