"""What the benchmarks have in common."""

import contextlib
import sys

from kbuild.base.errors import KbuildError
from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.device.program import bind
from kbuild.device.worker import DeviceWorker
from kbuild.measure.bench.ceilings import Ceilings
from kbuild.measure.bench.timing import TimingBuffers, TimingMethod, enter
from kbuild.measure.tune.goals import list_goals
from kbuild.measure.tune.space import explore
from kbuild.measure.verify.data import make_inputs
from kbuild.plan.selection import select
from kbuild.recipe.cases import parse_settings


def measure_case(bench, name, settings):
    """One case at its defaults. Exits 1 if it got no time, and 3 if a peer did not run."""
    (outcome,) = bench.run(select([name], parse_settings(settings), use_lock="--lock" in sys.argv))
    if outcome.measurement is None:
        sys.exit(str(outcome.trial.error))
    for peer in outcome.measurement.peers:
        if peer.error:
            print(f"{peer.name} did not run: {peer.error}", file=sys.stderr)
            sys.exit(3)
    return outcome


def make_builder():
    return Builder(lambda config: Cache.choose(None, config.recipe.project))


def only_goal(name, settings, card=None):
    (goal,), _ = list_goals(select([name], parse_settings(settings)), card)
    return goal


def _race(device, programs, method):
    with device.scope() as scope:
        plan = programs[0].plan
        rig = TimingBuffers(device, scope, plan, make_inputs(plan, 0, "normal"), method)
        return rig.race([enter(rig, program) for program in programs])


def time_all(name, settings, is_wanted=lambda choices: True):
    """The card's name, and each candidate's choices and median. All are timed in turns."""
    builder, programs = make_builder(), []
    with contextlib.closing(DeviceWorker("cuda")) as remote:
        goal = only_goal(name, settings, remote.info().target)
        points = [point for point in explore(goal, 0) if point.plan and is_wanted(point.choices)]
        for point, build in zip(
            points, builder.build([p.plan.config for p in points]), strict=True
        ):
            with contextlib.suppress(KbuildError):
                programs.append((point.choices, bind(point.plan, build.need())))
        sweep = Ceilings(remote, builder, goal.target, goal.recipe.project).sweep
        timings = remote.call(_race, [program for _, program in programs], TimingMethod(sweep))
    return remote.name, [(c, t.median_us) for (c, _), t in zip(programs, timings, strict=True)]
