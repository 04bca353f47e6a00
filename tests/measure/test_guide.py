"""The model that guides the search of a large space."""

import numpy as np
import pytest

from kbuild.measure.tune.guide import Guide, predict

KNOWN = np.array([[0, 0], [1, 0], [0.25, 0.5], [1, 1]])
WANTED = np.array([[0.5, 0.5], [0, 1], [1, 0]])


def test_the_prediction_is_that_of_a_gaussian_process():
    # From scikit-learn's GaussianProcessRegressor(Matern(1.5, "fixed", nu=2.5), alpha=1e-2, normalize_y=True).
    mean, deviation = predict(KNOWN, np.array([3.0, 1.0, 2.0, 5.0]), WANTED)
    assert mean == pytest.approx([2.18312783596, 2.83221871875, 1.08967455474], rel=1e-9)
    assert deviation == pytest.approx([0.19465875877, 0.55737549854, 0.14567086805], rel=1e-9)


def test_with_equal_times_the_least_known_candidate_comes_first():
    table = np.linspace(0, 1, 12)[:, None]
    times = dict.fromkeys(range(8), 10.0)
    assert Guide(table, seed=0).rank(times, {8, 9, 10, 11}) == [11, 10, 9, 8]
