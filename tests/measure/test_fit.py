"""Fitting a rule to synthetic times, which have waves, a memory roof and noise."""

import itertools
import math

import numpy as np
import pytest
import scipy.optimize

from kbuild.base.errors import Location
from kbuild.measure.tune.fit import TimingTable, fit_rule
from kbuild.measure.tune.fit.costs import non_negative_least_squares
from kbuild.recipe.expr import evaluate, parse

TILES = [(128, 128), *itertools.product((16, 32, 64, 128, 192), (64, 128, 256))]
CANDIDATES = [(height, width, splits) for height, width in TILES for splits in (1, 4)]
TERMS = ["wave_steps", "waves", "dram_bytes", "partials // 1"]


def lets(candidate, m, n, k):
    height, width, splits = candidate
    waves = math.ceil(math.ceil(m / height) * math.ceil(n / width) * splits / 132)
    return {
        "wave_steps": waves * math.ceil(k / 64 / splits),
        "waves": waves,
        "dram_bytes": 2 * (m * k + n * k + m * n),
        "partials": m * n * splits * (splits > 1),
    }


def true_us(candidate, shape):
    height, width, _ = candidate
    own = lets(candidate, **shape)
    step_us = max(height * width / 48_000, (height + width) / 900)
    arithmetic = own["wave_steps"] * step_us + own["waves"] * (0.3 + height * width / 30_000)
    return 2.5 + (arithmetic**6 + (own["dram_bytes"] / 2.9e6) ** 6) ** (1 / 6) + own["partials"] / 4e5  # fmt: skip


def make_table(seed, count, terms=TERMS):
    rng = np.random.default_rng(seed)
    sizes = 2 ** rng.uniform((0, 9, 9), (14, 14, 14), (count, 3))
    shapes = [{"m": int(m), "n": int(n) // 64 * 64, "k": int(k) // 64 * 64} for m, n, k in sizes]
    times = np.array([[true_us(each, shape) for each in CANDIDATES] for shape in shapes])
    values = [[list(lets(each, **shape).values()) for each in CANDIDATES] for shape in shapes]
    noisy = times * rng.lognormal(0, 0.015, times.shape)
    return TimingTable(shapes, noisy, terms, np.array(values, float) if terms else None)


def follow(rule, shape):
    """Pick as a call does, from the rule's text alone."""
    costs = {}
    for choice in rule.choices:
        values = {**shape, **lets(CANDIDATES[choice.candidate], **shape)}
        when, cost = (parse(text, Location(None, text)) for text in (choice.when or "true", choice.cost or "0"))  # fmt: skip
        if evaluate(when, values.__getitem__):
            costs[choice.candidate] = evaluate(cost, values.__getitem__)
    return min(costs, key=costs.get)


@pytest.mark.parametrize(("terms", "most_loss"), [(TERMS, 0.03), ([], 0.10)], ids=["costs", "tree"])
def test_a_rule_is_nearly_the_best_on_shapes_that_it_has_not_seen(terms, most_loss):
    table = make_table(0, 400, terms)
    is_fitted = np.arange(400) < 120
    rule = fit_rule(table, is_fitted, keep=10)
    assert [follow(rule, shape) for shape in table.shapes] == list(rule.picks)
    assert len(rule.choices) <= 10 and all(bool(c.cost) == bool(terms) for c in rule.choices)
    loss, default = table.loss(rule.picks, ~is_fitted), table.loss(0 * rule.picks, ~is_fitted)
    assert loss.shapes == 280 and loss.mean < most_loss < default.mean / 2


def test_the_times_of_held_out_shapes_have_no_effect():
    table, is_fitted = make_table(1, 50, []), np.arange(50) < 40
    times = np.where(is_fitted[:, None], table.times, table.times[:, ::-1])
    rules = [fit_rule(each, is_fitted) for each in (table, TimingTable(table.shapes, times))]
    assert rules[0].choices == rules[1].choices and len(rules[0].choices) > 1


def test_noise_alone_earns_no_second_choice():
    table = make_table(2, 80)
    times = 10 * np.random.default_rng(0).lognormal(0, 0.015, (80, 4)) * [1.05, 1, 1.05, 1.05]
    rule = fit_rule(TimingTable(table.shapes, times, TERMS, table.term_values[:, :4]))
    assert [(c.candidate, c.when, c.cost) for c in rule.choices] == [(1, "", "")]


def test_a_choice_is_not_picked_far_from_where_it_was_competitive():
    """The second candidate was timed only at small m, where its cost seems not to grow with m."""
    rng = np.random.default_rng(3)
    m, work = (2 ** rng.uniform(0, 14, 100)).astype(int), rng.uniform(1, 40, 100)
    times = np.stack([10 + work, np.where(m <= 32, 2 + 1.5 * work, np.nan)], axis=1)
    values = np.stack([work, work], axis=1)[:, :, None]
    rule = fit_rule(TimingTable([{"m": each} for each in m], times, ["work"], values))
    assert rule.choices[1].cost and set(rule.picks[m <= 32]) == {0, 1}
    assert not rule.picks[m > 64].any()


def test_a_candidate_that_refuses_some_shapes_needs_no_when():
    shapes = [{"n": n} for n in range(1000, 1040)]
    times = np.array([[30, 10 if n % 5 == 0 else np.inf, 12] for n in range(1000, 1040)])
    rule = fit_rule(TimingTable(shapes, times))
    assert [(c.candidate, c.when) for c in rule.choices] == [(1, ""), (2, "")]


def test_heavy_shapes_decide_and_an_exhaustive_fit_tells_close_shapes_apart():
    table = TimingTable([{"n": 100}, {"n": 101}], np.array([[10, 12], [12, 10.0]]))
    assert [fit_rule(table, w, keep=1).picks[0] for w in ([9, 1], [1, 9])] == [0, 1]
    assert list(fit_rule(table, is_exhaustive=True).picks) == [0, 1]
    assert list(fit_rule(table, eligible=[1], is_exhaustive=True).picks) == [1, 1]


def test_least_squares_agree_with_scipy():
    rng = np.random.default_rng(0)
    for rows in rng.integers(1, 30, 100):
        matrix = rng.normal(size=(rows, 6)) * 10.0 ** rng.integers(-6, 9, 6)
        matrix[:, 4], matrix[:, 5] = 3 * matrix[:, 0], 0
        wanted = rng.normal(size=rows)
        found = non_negative_least_squares(matrix, wanted)
        least = scipy.optimize.nnls(matrix / np.maximum(abs(matrix).max(axis=0), 1e-30), wanted)[1]
        assert found.min() >= 0
        assert np.linalg.norm(matrix @ found - wanted) == pytest.approx(least, abs=1e-3)
