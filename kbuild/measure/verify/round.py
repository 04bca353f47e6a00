"""A round of a check: one set of inputs, and the launch that is made on them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from kbuild.base.errors import CheckFailed
from kbuild.device.protocol import Array, KernelFault, Session
from kbuild.measure.verify.data import make_inputs, source_of
from kbuild.measure.verify.dump import save_arrays
from kbuild.measure.verify.expected import Expected
from kbuild.measure.verify.gradient import backward_inputs
from kbuild.measure.verify.poison import fill_with_poison
from kbuild.measure.verify.reference_kernel import KernelReference, ReferenceLost
from kbuild.measure.verify.unreferenced import index_hint
from kbuild.measure.verify.wide import WideData, domain_hint, wide_inputs
from kbuild.plan.plan import Plan
from kbuild.recipe.cases import describe
from kbuild.recipe.model import Data


class RoundKind(NamedTuple):
    data: str  # the distribution for inputs whose case names none
    poison: int  # the byte that fills what a kernel must not read


class Round:
    """It serves any plan with the same arguments."""

    def __init__(
        self,
        plan: Plan,
        forward: Plan | None,
        kind: RoundKind,
        index: int,
        count: int,
        is_reused: bool = False,
        wide: WideData | None = None,
        given: Mapping[str, Array] | None = None,
    ) -> None:
        """`forward` is the call that `plan` follows, if that is a backward's.

        The `given` inputs are not drawn.
        """
        self.kind = kind
        self.index = index
        self.wide = wide
        self._wide_sources: dict[str, str] = {}  # the name of the wide data, by input
        self._count = count
        self._forward = forward
        call = None
        if forward:
            self.inputs, call = backward_inputs(plan, forward, index, kind.data)
        else:
            if wide:
                given = wide_inputs(plan, wide, index)
                self._wide_sources = dict.fromkeys(given, wide.name)
            self.inputs = make_inputs(plan, index, kind.data, given)
        self.expected = Expected(plan, self.inputs, call, is_reused)

    def poison(self, session: Session, plan: Plan, byte: int | None = None) -> None:
        byte = self.kind.poison if byte is None else byte
        # Later rounds get the scratch that the one before has left.
        fill_with_poison(session, plan, byte, with_scratch=self.index == 0)

    def run(
        self,
        session: Session,
        plan: Plan,
        time_limit: float,
        changed: Mapping[str, Array] | None = None,
        poison: int | None = None,
    ) -> None:
        """Launch the kernel. The `changed` inputs and `poison` replace the round's own."""
        self.poison(session, plan, poison)
        for name, array in {**self.inputs, **(changed or {})}.items():
            session.write(name, array)
        session.run(time_limit)

    def save(self, path: Path, got: Mapping[str, Array]) -> None:
        save_arrays(path, {"input": self.inputs, "got": got, "wanted": self.expected.values})

    @contextlib.contextmanager
    def explained(self, plan: Plan) -> Iterator[None]:
        """Add the round and its data to the message of a failure."""
        try:
            yield
        except ReferenceLost:
            raise
        except CheckFailed as failure:
            message = f"{failure.message}\n{self._context(plan)}"
            hint = failure.hint
            if self.wide and not hint:
                hint = domain_hint(self._wide_sources)
            references = self.expected.references
            written = [each for each in references if not isinstance(each, KernelReference)]
            if not written and isinstance(failure, KernelFault) and not hint:
                hint = index_hint(plan)
            raise type(failure)(message, failure.where, hint) from None

    def _context(self, plan: Plan) -> str:
        sources = {b.name: source_of(b, self.kind.data) for b in plan.inputs}
        context = f"on launch {self.index + 1} of {self._count}"
        if self.wide:
            context = "on a further launch"
        if forward := self._forward:
            for output in forward.outputs:
                if sources.get(output.name) == self.kind.data:
                    del sources[output.name]
            sources = {**sources, **{b.name: source_of(b, self.kind.data) for b in forward.inputs}}
            bindings = {**forward.config.variants, **forward.case}
            numbers = {n: value for n, value in bindings.items() if not isinstance(value, Data)}
            context += f", after `{forward.config.recipe.name}` with {describe(numbers)}"
        sources.update(self._wide_sources)
        if sources:
            context += f", with the data {', '.join(f'{n}: {s}' for n, s in sources.items())}"
        return context
