"""Fit a rule to a table of times. Nothing here needs a GPU, a recipe or a file."""

from kbuild.measure.tune.fit.rule import DEFAULT_KEEP, FittedChoice, FittedRule, fit_rule
from kbuild.measure.tune.fit.table import Loss, TimingTable

__all__ = ["DEFAULT_KEEP", "FittedChoice", "FittedRule", "Loss", "TimingTable", "fit_rule"]
