"""Measure how near the guided search gets to the best time, with a fifth of the measurements.

It replays the times in `recorded/`, so it needs no GPU. `--record RECIPE NAME=VALUE...` makes such
a file on a GPU. Exits 1 if under 95% of the seeds end within 2% of the best.
"""

import json
import random
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from measuring import only_goal, print_header, print_row, time_all

from kbuild.measure.tune.finals import MAX_FINALISTS
from kbuild.measure.tune.guide import Guide, features
from kbuild.measure.tune.runner import DROP_RATIO
from kbuild.measure.tune.space import explore
from kbuild.recipe.cases import describe

RECORDED = Path(__file__).parent / "recorded"
SEEDS = 200
GOOD_RATIO = 1.02  # a candidate is good if its time is within this factor of the best
MIN_GOOD_SHARE = 0.95  # of the seeds


class Times(NamedTuple):
    screen_us: float  # the brief timing, which is all that the search sees
    full_us: float  # the careful timing, by which its winner is judged


def record(recipe, *settings):
    """Time every candidate on a GPU, and write the file that `load` reads.

    A candidate that is far behind the best is not timed again: its brief time serves for both.
    """
    command = [sys.executable, "-m", "kbuild", "tune", recipe, "--budget", "all", "--json"]
    command += [f"--set={setting}" for setting in settings]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    (result,) = json.loads(done.stdout)["results"]
    brief = {describe(c["choices"]): c["screen_us"] for c in result["candidates"] if c["screen_us"]}
    near = {key for key, us in brief.items() if us <= DROP_RATIO * min(brief.values())}
    card, times = time_all(recipe, settings, lambda choices: describe(choices) in near)
    full = brief | {describe(choices): us for choices, us in times}
    # The JSON is written by hand, to keep each candidate on one line.
    lines = [f"  {json.dumps(key)}: [{us:.2f}, {full[key]:.2f}]" for key, us in brief.items()]
    head = json.dumps({"recipe": recipe, "settings": settings, "card": card}).removesuffix("}")
    text = head + ', "us": {\n' + ",\n".join(lines) + "\n}}\n"
    RECORDED.mkdir(exist_ok=True)
    (RECORDED / f"{'-'.join([recipe, *settings]).replace('=', '')}.json").write_text(text)


def load(path):
    """Return the points of a recorded space, and their Times by index.

    A point has no Times if it is a duplicate or exceeds the recipe's budget. Its compile shows
    that, so it costs the search no measurement.
    """
    saved = json.loads(path.read_text())
    copy = RECORDED / saved["recipe"]  # A recipe whose space has changed since is kept here.
    goal = only_goal(str(copy) if copy.is_file() else saved["recipe"], saved["settings"])
    points = [point for point in explore(goal, 0) if point.plan]
    recorded = {}
    for index, point in enumerate(points):
        if times := saved["us"].get(describe(point.choices)):
            recorded[index] = Times(*times)
    return points, recorded


def replay(rank, count, recorded):
    """Search `count` points in the order that `rank` gives, and return the winner's full time."""
    measured = {}
    untried = set(range(count))
    while len(measured) < len(recorded) // 5:
        index = rank(measured, untried)[0]
        untried.remove(index)
        if index in recorded:
            measured[index] = recorded[index].screen_us
    finalists = sorted(measured, key=measured.__getitem__)[:MAX_FINALISTS]
    return min(recorded[index].full_us for index in finalists)


def at_random(seed):
    """Return a `rank` that, like the guide, starts with the default, and then picks at random."""
    generator = random.Random(seed)
    return lambda measured, untried: [
        generator.choice(sorted(untried)) if measured else min(untried)
    ]


def good_share(ratios):
    return sum(ratio <= GOOD_RATIO for ratio in ratios) / len(ratios)


def main():
    titles = ["Space", "candidates", "good", "measured", "seeds within 2%", "median", "worst"]
    print_header([*titles, "at random"])
    shares = []
    for path in sorted(RECORDED.glob("*.json")):
        points, recorded = load(path)
        table = features(points)
        best = min(times.full_us for times in recorded.values())
        guided = []
        unguided = []
        for seed in range(SEEDS):
            guided.append(replay(Guide(table, seed).rank, len(points), recorded) / best)
            unguided.append(replay(at_random(seed), len(points), recorded) / best)
        good = sum(times.full_us <= GOOD_RATIO * best for times in recorded.values())
        shares.append(good_share(guided))
        cells = [path.stem, len(recorded), good, len(recorded) // 5, f"{shares[-1]:.1%}"]
        cells += [f"{statistics.median(guided):.3f}", f"{max(guided):.3f}"]
        print_row([*cells, f"{good_share(unguided):.1%}"])
    return min(shares) < MIN_GOOD_SHARE


if __name__ == "__main__":
    sys.exit(record(*sys.argv[2:]) if sys.argv[1:2] == ["--record"] else main())
