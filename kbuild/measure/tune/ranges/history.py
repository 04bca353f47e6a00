"""The times and verdicts that a rule's tuning keeps in the cache, so that a run resumes."""

from __future__ import annotations

from collections.abc import Sequence

from kbuild.base.errors import CheckFailed, KbuildError
from kbuild.build.cache.store import Cache
from kbuild.build.results import CompiledConfig
from kbuild.device.program import Program
from kbuild.measure.tune.ranges.candidates import Candidate
from kbuild.measure.tune.ranges.goals import RuleGoal
from kbuild.measure.tune.records import Record, Records, verification_digest
from kbuild.measure.tune.result import MISBEHAVED, misbehaviour
from kbuild.measure.tune.search import TuneOptions
from kbuild.measure.verify.reference_program import references_of
from kbuild.measure.verify.verdict_key import short_digest
from kbuild.plan.digest import plan_digest
from kbuild.plan.plan import Plan
from kbuild.recipe.cases import describe


class History:
    def __init__(self, cache: Cache, goal: RuleGoal, options: TuneOptions) -> None:
        name = short_digest(goal.target.name, describe(goal.variants[0]), "shapes")
        self._records = Records(cache, goal.recipe.name, name)
        self._time_limit = options.time_limit
        self._data = describe(goal.recipe.data)
        self._verification = verification_digest(goal.recipe)
        self._earlier = self._records.read(options.fresh)

    def timing_key(self, plan: Plan, built: CompiledConfig) -> str:
        """Return a time's key. It leaves out `[tuning]`, so editing that loses no measurement."""
        cubin = built.artifact.cubin_digest
        return short_digest(cubin, plan_digest(plan), describe(plan.case), self._data)

    def check_key(self, program: Program) -> str:
        plan = program.plan
        variants = describe(plan.config.variants)
        references = [each.stamp.content for each in references_of(program)]
        return short_digest(
            self.timing_key(plan, program.built), variants, self._verification, *references
        )

    def recall(self, key: str, candidate: Candidate) -> Record | None:
        """Return an earlier run's record. If that is of a failure, reject the candidate."""
        record = self._earlier.get(key)
        if record is None or record.timed_out_before(self._time_limit):
            return None
        if record.status in MISBEHAVED:
            candidate.reject(record.status, CheckFailed(record.reason))
        return record

    def add(self, records: Sequence[Record]) -> None:
        if records:
            self._records.add(*records)

    def exclude(self, key: str, candidate: Candidate, plan: Plan, error: KbuildError) -> None:
        """Record that a candidate ran, and hung, faulted or gave a wrong result."""
        status = misbehaviour(error)
        time_limit = self._time_limit if status == "timeout" else None
        reason = f"for {describe({**plan.config.variants, **plan.case})}, {error.message}"
        candidate.reject(status, CheckFailed(reason))
        self.add([Record(key, candidate.choices, "", status, None, reason, time_limit)])
