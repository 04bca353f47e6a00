"""Search, by planning alone, for cases that take each launch and each way of each condition."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from kbuild.measure.verify.conditions import LAUNCHED, Conditions, Decision, Way, is_essential
from kbuild.measure.verify.edges import LimitedPlanner, PlanFor, largest_buffer, largest_launch
from kbuild.measure.verify.neighbours import (
    QUICK,
    cost,
    powers_of_two,
    rank_for_search,
    with_alignments,
)
from kbuild.measure.verify.variations import Variation, resized_like, with_padded_strides
from kbuild.plan.plan import Plan
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Case
from kbuild.runtime.work import ALIGNMENT

LAUNCH = "a launch not yet made"
CONDITION = "another way of a condition"

# These are costs, as `neighbours.cost` gives them.
_MOST_FOR_STRESS = 1 << 20  # for a way that is not essential
_MOST_FOR_ARITHMETIC = 1 << 22
_MOST_FOR_A_CASE = 5 << 22  # A grid that is capped at 65,535 blocks of 256 takes a second turn.
_MOST_IN_ALL = 1 << 25
_HOPELESS = 1 << 30  # Smaller sizes elsewhere would not make up for this.
_MOST_CASES = 24
_PRECISION = 16  # A size is bisected until it is known to one part in this many.
_MOST_PLANS = 800
_MOST_ATTEMPTS = 2  # at one way, each from another case. Many ways cannot be taken at all.
_LARGEST_SIZE = (1 << 25) + 1
_LARGEST_SCALAR = 1 << 12  # It may count iterations, which `cost` does not know.


def condition_cases(
    plans: Sequence[Plan], fixed: Collection[str], plan_for: PlanFor
) -> list[Variation]:
    """Return cheap cases that take the ways which none of `plans` takes, the cheapest first."""
    if not plans:
        return []
    search = _Search(plans, fixed, plan_for)
    search.explore()
    return search.choose()


class _Search:
    """Changes one thing at a time. A case that takes a new way is then changed in its turn."""

    def __init__(self, plans: Sequence[Plan], fixed: Collection[str], plan_for: PlanFor) -> None:
        self._conditions = Conditions(plans[0].config)
        self._recipe = plans[0].config.recipe
        self._fixed = fixed
        self._plan_for = LimitedPlanner(plan_for, _MOST_PLANS)
        self._taken: set[Way] = set()
        self._found: dict[Way, Plan] = {}
        self._too_costly: Counter[Way] = Counter()  # how often each was taken by too large a case
        self._bases: list[Plan] = []
        for plan in sorted(plans, key=rank_for_search):
            ways = self._conditions.ways(plan)
            if plan.launches and not ways <= self._taken:
                self._bases.append(plan)
            self._taken |= ways

    def _new_ways(self, plan: Plan) -> set[Way]:
        ways = self._conditions.ways(plan) - self._taken - self._found.keys()
        return {way for way in ways if self._too_costly[way] < _MOST_ATTEMPTS}

    def explore(self) -> None:
        attempts: Counter[Way] = Counter()
        while self._bases and self._plan_for.plans_left > 0:
            base = self._bases.pop(0)
            undecided = []
            for decision in self._conditions.decisions(base):
                missing = decision.possible - self._taken - self._found.keys()
                attempts.update(missing)
                if any(attempts[way] <= _MOST_ATTEMPTS for way in missing):
                    undecided.append(decision)
            for plan in self._neighbours(base, undecided):
                self._keep(plan)

    def _keep(self, plan: Plan) -> None:
        ways = self._new_ways(plan)
        if not ways:
            return
        plan = self._made_cheaper(plan, ways)
        for way in self._in_order(plan, ways):
            if cost(plan) <= _allowance(way, plan):
                self._found[way] = plan
            else:
                self._too_costly[way] += 1
        if not ways.isdisjoint(self._found):
            self._bases.insert(0, plan)

    def _in_order(self, plan: Plan, ways: set[Way]) -> list[Way]:
        """Put essential ways first. A set has no order, and each run must search alike."""
        listed = []
        for decision in self._conditions.decisions(plan) if ways else ():
            listed += sorted(decision.taken & ways, key=lambda way: str(way.outcome))
        return sorted(listed, key=is_essential, reverse=True)

    def _neighbours(self, base: Plan, undecided: Sequence[Decision]) -> Iterator[Plan]:
        """Yield plans that differ from `base` in something that these decisions depend on."""
        inputs = {name for decision in undecided for name in decision.inputs}
        cases: list[Case] = []
        for buffer in base.arguments:
            if f"{buffer.name}.alignment" in inputs and buffer.name not in self._fixed:
                for alignment in powers_of_two(buffer.dtype.size, 2 * ALIGNMENT):
                    cases.append(with_alignments(base, {buffer.name: alignment}))
        for name in base.values:
            if name in inputs and name not in self._fixed and name not in self._recipe.dimensions:
                cases += [{**base.case, name: v} for v in self._values_for(base, name, undecided)]
        yield from filter(None, map(self._plan_for, cases))
        if any("stride" in name for name in inputs):
            for excess in (0, 1):
                yield with_padded_strides(base, excess, self._fixed, self._plan_for)
        for name in self._recipe.dimensions:
            if name in inputs and name not in self._fixed:
                yield from self._other_sizes(base, name, undecided)

    def _values_for(self, base: Plan, name: str, undecided: Sequence[Decision]) -> list[Value]:
        """Return values for a scalar or a `.given`, from what the recipe compares it with."""
        own = base.values[name]
        if isinstance(own, bool):
            return [not own]
        if name not in self._recipe.scalars:
            return []
        values: list[Value] = []
        for other in _compared_with(name, undecided):
            if isinstance(own, float):
                values += [float(other), (own + other) / 2, 1.5 * other]
            elif abs(other) <= max(_LARGEST_SCALAR, abs(int(own))):
                values += [int(other), int(other) + 1, *([int(other) - 1] if other > 1 else [])]
        return values

    def _other_sizes(
        self, base: Plan, dimension: str, undecided: Sequence[Decision]
    ) -> Iterator[Plan]:
        """Try round and odd sizes of every magnitude, and close in on where a new way starts."""
        named = [
            int(size) + step for size in _compared_with(dimension, undecided) for step in (0, 1)
        ]
        rounds = powers_of_two(4, _LARGEST_SIZE + 1)[::2]
        passed = 1
        for least in sorted({*named, *rounds, *(2 * size + 1 for size in (1, *rounds))}):
            if not passed < least <= _LARGEST_SIZE:
                continue
            if plan := resized_like(base, dimension, least, self._plan_for):
                if cost(plan) > QUICK:  # the least size for one way may be too small for another
                    for way in self._in_order(plan, self._new_ways(plan)):
                        if way not in self._found:
                            yield self._least_with({way}, plan, dimension, passed)
                yield plan
                if cost(plan) > _HOPELESS:
                    return
            passed = least

    def _least_with(self, ways: set[Way], plan: Plan, dimension: str, low: int) -> Plan:
        """Bisect for about the least size above `low` that takes `ways`, as `plan` does."""
        high = int(plan.values[dimension])
        while high - low > max(2, high // _PRECISION):
            middle = (low + high) // 2 | 1  # An odd size leaves a partial tile.
            smaller = resized_like(plan, dimension, middle, self._plan_for)
            is_smaller = smaller and int(smaller.values[dimension]) < int(plan.values[dimension])
            if smaller and is_smaller and ways <= self._conditions.ways(smaller):
                plan, high = smaller, middle
            else:
                low = middle
        return plan

    def _made_cheaper(self, plan: Plan, ways: set[Way]) -> Plan:
        """Make small each dimension that `ways` do not need to be large."""
        given = plan
        for name in self._recipe.dimensions:
            if cost(plan) > QUICK and name not in self._fixed:
                for least in (3, 32):
                    smaller = resized_like(plan, name, least, self._plan_for)
                    is_cheaper = smaller and cost(smaller) < cost(plan)
                    if smaller and is_cheaper and ways <= self._conditions.ways(smaller):
                        plan = smaller
        for name in self._recipe.dimensions:
            if plan is not given and cost(plan) > QUICK and name not in self._fixed:
                plan = self._least_with(ways, plan, name, 2)
        return plan

    def _priority(self, way: Way) -> tuple[bool, int]:
        """A large case comes first, because it often takes the ways of the smaller ones too."""
        return way.outcome != LAUNCHED, -cost(self._found[way])

    def choose(self) -> list[Variation]:
        chosen: list[tuple[str, Plan]] = []
        taken: set[Way] = set()
        cost_left = _MOST_IN_ALL
        for way in sorted(self._found, key=self._priority):
            plan = self._found[way]
            if way not in taken and cost(plan) <= cost_left and len(chosen) < _MOST_CASES:
                chosen.append((LAUNCH if way.outcome == LAUNCHED else CONDITION, plan))
                taken |= self._conditions.ways(plan)
                cost_left -= cost(plan)
        chosen.sort(key=lambda each: cost(each[1]))
        return [Variation(purpose, plan.case) for purpose, plan in chosen]


def _allowance(way: Way, plan: Plan) -> int:
    """Return the most that a case may cost. A cap on a grid needs size, but not arithmetic."""
    if not is_essential(way):
        return _MOST_FOR_STRESS
    is_arithmetic = cost(plan) > 8 * max(largest_buffer(plan), largest_launch(plan))
    return _MOST_FOR_ARITHMETIC if is_arithmetic and way.outcome != LAUNCHED else _MOST_FOR_A_CASE


def _compared_with(name: str, decisions: Sequence[Decision]) -> list[float]:
    values = (decision.compared.get(name) for decision in decisions)
    return sorted({v for v in values if isinstance(v, int | float) and abs(v) < 2**62})
