"""One benchmarked case, and which of its findings are errors or warnings."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kbuild.base.errors import CannotRun, KbuildError
from kbuild.measure.bench.ceilings import Floor
from kbuild.measure.bench.gate import INCONCLUSIVE, Comparison, Figures
from kbuild.measure.bench.measure import Measurement
from kbuild.measure.bench.result import BenchResult
from kbuild.measure.bench.stats import NOISE_GOAL
from kbuild.measure.verify.trials import Trial
from kbuild.recipe.cases import describe


@dataclass(frozen=True)
class BenchOutcome:
    trial: Trial  # has the error if nothing was measured
    result: BenchResult
    measurement: Measurement | None = None  # None on the CPU device
    floor: Floor | None = None
    peers_required: bool = False

    @property
    def label(self) -> str:
        trial = self.trial
        name = trial.config.label if trial.config else trial.recipe.name
        return f"{name}  {describe(trial.case or {})}"

    @property
    def figures(self) -> Figures:
        """Unlike the result's figures, these have every sample, which pairing needs."""
        if self.measurement:
            return replace(self.result.figures, timing=self.measurement.timing)
        return self.result.figures

    def compared(self, comparison: Comparison) -> BenchOutcome:
        return replace(self, result=replace(self.result, comparison=comparison))

    def peer_errors(self) -> list[KbuildError]:
        """A peer that is wrong fails the run. One that cannot run does so only if required."""
        errors: list[KbuildError] = []
        if self.measurement:
            for peer in self.measurement.peers:
                error = peer.error
                if error and (self.peers_required or not isinstance(error, CannotRun)):
                    message = f"the peer `{peer.name}`: {error.message}"
                    errors.append(type(error)(message, error.where, error.hint))
        elif self.result.counts and self.peers_required and self.trial.recipe.peers:
            errors.append(CannotRun("peers are timed, so they need a GPU"))
        return errors

    def gate_error(self) -> KbuildError | None:
        comparison = self.result.comparison
        if comparison is None:
            return None
        if self.result.sweep is not None and comparison.verdict == INCONCLUSIVE:
            return None  # the sweep's own verdict decides
        return comparison.error(self.label)

    def timing_warnings(self) -> list[str]:
        """Return the reasons to doubt the time."""
        gpu = self.result.gpu
        if gpu is None:
            return []
        doubts = []
        is_in_sweep = self.result.sweep is not None  # which stops early, and gives a mean
        if gpu.timing.noise > NOISE_GOAL and not is_in_sweep:
            doubts.append(
                f"the noise is {gpu.timing.noise:.2%}, over the goal of {NOISE_GOAL:.1%};"
                " sampling stopped at --max-time"
            )
        if gpu.clocks and gpu.throttled and not is_in_sweep:
            reasons = ", ".join(gpu.throttled)
            doubts.append(f"the card was throttled ({reasons}), to {gpu.clocks.sm_mhz} MHz")
        if gpu.suspect:
            doubts.append(
                "this time is shorter than the card's peak rates allow;"
                " it is suspect unless the kernel skips part of its buffers"
            )
        return [f"{self.label}: {doubt}" for doubt in doubts]
