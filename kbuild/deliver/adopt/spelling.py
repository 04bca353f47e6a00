"""Spell the host's values as a recipe's expressions, adding what they need to the draft."""

from __future__ import annotations

from kbuild.base.errors import KbuildError
from kbuild.deliver.adopt import terms
from kbuild.deliver.adopt.draft import Draft, Input
from kbuild.deliver.adopt.host_expressions import Findings
from kbuild.deliver.adopt.host_statements import HostFrame
from kbuild.deliver.adopt.host_values import HostValue
from kbuild.deliver.adopt.source_index import SourceIndex
from kbuild.deliver.adopt.terms import TERMS, Operation, Symbol, Term, apply, expand

_MOST_PARTS = 10  # of a host variable's definition that is written out, and not made a let
_MOST_LENGTH = 300  # of an expression


class Speller:
    def __init__(
        self, draft: Draft, index: SourceIndex, frame: HostFrame, findings: Findings
    ) -> None:
        self.draft = draft
        self._index = index
        self._frame = frame
        self._findings = findings

    def make_param(self, name: str) -> None:
        """Make a param of an integer macro that the recipe can replace."""
        source = self._index.source
        if name not in source.own_macros | source.guarded_macros or not name.isascii():
            return
        symbol = self._frame.constant(name)
        if isinstance(symbol, Symbol) and not symbol.recipe_name and self.draft.is_free(name):
            symbol.recipe_name = self.draft.new_name(name)
            self.draft.params[name] = [source.macros[name]]
            if name in source.own_macros:
                self.draft.overrides.append(name)

    def spell(self, value: HostValue, adds_inputs: bool = True) -> str | None:
        """Return a recipe's expression for `value`, or None if there is none.

        With `adds_inputs`, each value of the host that it needs becomes an input of the draft.
        """
        if not isinstance(value, TERMS):
            return None
        for symbol in terms.symbols_on_the_way(value) if adds_inputs else ():
            if symbol.name in self._index.source.macros:
                self.make_param(symbol.name)
        new = [each for each in dict.fromkeys(terms.symbols_in(value)) if not each.recipe_name]
        floats = self._findings.floats
        is_lost = any(each.is_unknown for each in new) and isinstance(expand(value), Symbol)
        if is_lost or any(each in floats or not adds_inputs for each in new):
            return None
        for symbol in new:
            symbol.recipe_name = self.draft.new_name(symbol.name)
            self.draft.inputs[symbol.recipe_name] = Input(
                is_flag=symbol.is_flag, is_stride=symbol.is_stride
            )
            if symbol.is_unknown:
                self.draft.guesses.append(
                    f"the host computes `{symbol.recipe_name}` in a way that was not followed"
                )
        for symbol in terms.symbols_on_the_way(value) if adds_inputs else ():
            if symbol.assumption is not None:
                self.require(symbol.assumption)
            is_long = len(list(terms.parts(expand(symbol)))) > _MOST_PARTS
            if is_long and symbol is not terms.last_alias(value):
                definition = terms.spell(expand(symbol))
                symbol.recipe_name = self.draft.new_name(symbol.name)
                self.draft.lets[symbol.recipe_name] = definition
        text = terms.spell(expand(value))
        try:
            terms.parsed(text)
        except KbuildError:
            return None
        return text if len(text) <= _MOST_LENGTH else None

    def require_no_remainder(self, values: list[HostValue]) -> None:
        """A grid of `n / 64` blocks leaves out any remainder."""
        for value in (expand(each) for each in values if isinstance(each, TERMS)):
            for factor in terms.factors(value):
                if not isinstance(factor, Operation) or factor.operator != "//":
                    continue
                if not terms.operators_in(factor.operands[0]) & {"+", "-"}:
                    self.require(apply("==", apply("%", *factor.operands), 0))

    def require(self, condition: Term) -> None:
        known = expand(condition)
        names = {each.recipe_name for each in terms.symbols_in(known)}
        if names.isdisjoint((*self.draft.inputs, *self.draft.lets)):
            return
        if isinstance(known, Operation) and known == Operation("==", known.operands[:1] * 2):
            return  # It says that `n == n`.
        text = self.spell(known, adds_inputs=False)
        if text and text not in self.draft.require:
            self.draft.require.append(text)
