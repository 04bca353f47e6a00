"""Choose and compile what is timed in turns with a case."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from kbuild.base.errors import KbuildError, UsageError, suggest
from kbuild.build.builder import Builder
from kbuild.device.protocol import Array
from kbuild.measure.bench.counterparts import counterpart
from kbuild.measure.bench.measure import PeerTiming
from kbuild.measure.bench.peers import Peer, RecipePeer, TorchPeer
from kbuild.measure.verify.trials import Trial
from kbuild.plan.plan import Plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.plan.selection import Selection
from kbuild.recipe.model import PeerSpec, Recipe
from kbuild.recipe.project import one_recipe

_EAGER, _COMPILED = "eager", "compiled"


@dataclass(frozen=True)
class Contest:
    """A case, and all that is timed in turns with it."""

    trial: Trial
    peers: Sequence[Peer] = ()
    unprepared: Sequence[PeerTiming] = ()  # the peers that have failed already
    earlier: RecipePeer | KbuildError | None = None  # the recipe at the baseline's git revision
    # What gives the data to time, once the case has been verified.
    verified_inputs: Callable[[Plan], Mapping[str, Array]] | None = None


def _selectors(spec: PeerSpec) -> dict[str, set[str]]:
    """Return each way in which a peer is timed, with the words of --peer that choose it."""
    if spec.kind != "torch":
        return {"": {spec.name}}
    modes = (_EAGER, _COMPILED) if spec.is_compiled else (_EAGER,)
    return {mode: {spec.name, mode, f"{spec.name} {mode}"} for mode in modes}


def check_peer_names(recipes: Sequence[Recipe], chosen: Collection[str]) -> None:
    specs = [spec for recipe in recipes for spec in recipe.peers]
    known = {word for spec in specs for words in _selectors(spec).values() for word in words}
    for word in chosen:
        if word not in known:
            hint = suggest(word, known) or "add `peers` to the recipe"
            raise UsageError(f"there is no peer `{word}`", hint=hint)


def recipe_peers(
    plan: Plan, selection: Selection, builder: Builder, chosen: Collection[str]
) -> tuple[list[Peer], list[PeerTiming]]:
    """Return the recipe's peers, or the `chosen` ones: those that are ready, and the others."""
    peers: list[Peer] = []
    unprepared = []
    for spec in plan.config.recipe.peers:
        for mode, words in _selectors(spec).items():
            if chosen and words.isdisjoint(chosen):
                continue
            if spec.kind == "torch":
                name = f"{spec.name} {mode}"
                peers.append(TorchPeer(name, spec.code, mode == _COMPILED, spec.setup))
                continue
            try:
                peers.append(_other_recipe(spec, plan, selection, builder))
            except KbuildError as error:
                unprepared.append(PeerTiming(spec.name, error=error))
    return peers, unprepared


def _other_recipe(spec: PeerSpec, plan: Plan, selection: Selection, builder: Builder) -> RecipePeer:
    own = plan.config.recipe
    recipe = one_recipe(
        spec.code.text, own.project, SCHEDULES, own.folder_for(spec.code), spec.code.where
    )
    # The peer follows its own lock, and none of this command's --set or --arch.
    defaults = Selection((), (), locks=selection.locks)
    program = counterpart(recipe, plan, {}, defaults, builder, spec.code.where).program
    assert program
    return RecipePeer(spec.name, program, spec.code)
