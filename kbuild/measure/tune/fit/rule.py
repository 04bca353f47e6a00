"""From a table of times to a rule: keep a few candidates, and pick the model that predicts best."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from kbuild.device.protocol import Array
from kbuild.measure.tune.fit.costs import cost_text
from kbuild.measure.tune.fit.kept import choose_kept
from kbuild.measure.tune.fit.models import Models
from kbuild.measure.tune.fit.regions import SizeTests, when_text
from kbuild.measure.tune.fit.table import TimingTable

DEFAULT_KEEP = 8
_FOLDS = 5
_SIMPLER_WITHIN = 0.0015  # A simpler model wins unless another's mean penalty is this much lower.


@dataclass(frozen=True)
class FittedChoice:
    candidate: int  # a column of the table
    when: str  # Each of these two is in the recipe's language, or is empty.
    cost: str


@dataclass(frozen=True, eq=False)
class FittedRule:
    choices: Sequence[FittedChoice]
    model: str  # the kind of model that won
    picks: Array  # the column that each row of the table gets


def fit_rule(
    table: TimingTable,
    weights: Array | None = None,
    keep: int = DEFAULT_KEEP,
    eligible: Sequence[int] | None = None,
    preferred: Collection[int] = (),
    is_exhaustive: bool = False,
) -> FittedRule:
    """Fit a rule of at most `keep` choices. The same arguments always give the same rule.

    A row with a weight of 0 is held out: its times have no effect, and it still gets a pick.
    Only `eligible` columns can be kept, and `preferred` ones win a near tie. If `is_exhaustive`,
    the rows are all the shapes that matter, so a model is judged on them, and not by how well it
    predicts others.
    """
    weights = np.ones(len(table.shapes)) if weights is None else np.asarray(weights, float)
    columns = list(range(table.times.shape[1]) if eligible is None else eligible)
    tests = SizeTests(table.shapes, is_exhaustive)

    def models_for(own: Array) -> Models:
        own = own / own.sum()
        return Models(table, tests, own, choose_kept(table, own, columns, keep, preferred))

    fitter = models_for(weights)
    models = fitter.all()
    rows = np.flatnonzero(weights)
    picks = {name: fitter.picks(model) for name, model in models.items()}
    judged = picks
    if not is_exhaustive and len(rows) > 1:  # Each row is judged by a fit that did not see it.
        judged = {name: own.copy() for name, own in picks.items()}
        for fold in range(min(_FOLDS, len(rows))):
            unseen = rows[fold::_FOLDS]
            others = weights.copy()
            others[unseen] = 0
            without = models_for(others)
            for name, model in without.all().items():
                judged[name][unseen] = without.picks(model)[unseen]
    scores = {
        name: np.average(table.penalties_of(own), weights=weights) for name, own in judged.items()
    }
    best = min(scores.values())
    name = next(name for name, score in scores.items() if score <= best + _SIMPLER_WITHIN)
    choices = [
        FittedChoice(
            option.column,
            when_text(option.regions),
            "" if option.cost is None else cost_text(option.cost, table.terms),
        )
        for option in models[name]
    ]
    return FittedRule(choices, name, picks[name])
