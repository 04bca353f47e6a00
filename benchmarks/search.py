"""How near the guided search gets to the best, from a fifth of the measurements.

It replays the times in `recorded/`, so it needs no GPU. `--record RECIPE NAME=VALUE...` makes such
a file on a GPU. Exits 1 if under 95% of the seeds end within 2% of the best.
"""

import json
import random
import statistics
import subprocess
import sys
from pathlib import Path

from measuring import only_goal, time_all

from kbuild.measure.tune.finals import MAX_FINALISTS
from kbuild.measure.tune.guide import Guide, features
from kbuild.measure.tune.runner import DROP_RATIO
from kbuild.measure.tune.space import explore
from kbuild.recipe.cases import describe

RECORDED = Path(__file__).parent / "recorded"
SEEDS, WITHIN, LEAST_SHARE = 200, 1.02, 0.95


def record(recipe, *settings):
    """Each candidate's brief time, which the search sees, and its full one, which judges it.

    One that is far behind keeps its brief time for both.
    """
    command = [sys.executable, "-m", "kbuild", "tune", recipe, "--budget", "all", "--json"]
    command += [f"--set={setting}" for setting in settings]
    (result,) = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)[
        "results"
    ]
    brief = {describe(c["choices"]): c["screen_us"] for c in result["candidates"] if c["screen_us"]}
    near = {key for key, us in brief.items() if us <= DROP_RATIO * min(brief.values())}
    card, times = time_all(recipe, settings, lambda choices: describe(choices) in near)
    full = brief | {describe(choices): us for choices, us in times}
    lines = [f"  {json.dumps(key)}: [{us:.2f}, {full[key]:.2f}]" for key, us in brief.items()]
    head = json.dumps({"recipe": recipe, "settings": settings, "card": card})[:-1]
    text = head + ', "us": {\n' + ",\n".join(lines) + "\n}}\n"
    RECORDED.mkdir(exist_ok=True)
    (RECORDED / f"{'-'.join([recipe, *settings]).replace('=', '')}.json").write_text(text)


def load(path):
    saved = json.loads(path.read_text())
    points = [p for p in explore(only_goal(saved["recipe"], saved["settings"]), 0) if p.plan]
    # One that was not timed is over its budget or a duplicate, which its compile shows at no cost.
    rows = {
        i: saved["us"][key]
        for i, p in enumerate(points)
        if (key := describe(p.choices)) in saved["us"]
    }
    return points, rows


def replay(rank, count, rows):
    """The winner's full time, over the best's."""
    times, open_ = {}, set(range(count))
    while len(times) < len(rows) // 5:
        open_.remove(row := rank(times, open_)[0])
        times |= {row: rows[row][0]} if row in rows else {}
    finalists = sorted(times, key=times.get)[:MAX_FINALISTS]
    return min(rows[row][1] for row in finalists) / min(full for _, full in rows.values())


def at_random(seed):
    draw = random.Random(seed)
    return lambda times, open_: [min(open_) if not times else draw.choice(sorted(open_))]


def main():
    print("| Space | candidates | good | measured | seeds within 2% | median | worst | at random |")
    print("|---|" + "--:|" * 7)
    shares = []
    for path in sorted(RECORDED.glob("*.json")):
        points, rows = load(path)
        table, best = features(points), min(full for _, full in rows.values())
        guided = [replay(Guide(table, seed).rank, len(points), rows) for seed in range(SEEDS)]
        blind = [replay(at_random(seed), len(points), rows) for seed in range(SEEDS)]
        share, blind_share = (sum(r <= WITHIN for r in each) / SEEDS for each in (guided, blind))
        good = sum(full <= WITHIN * best for _, full in rows.values())
        cells = [path.stem, len(rows), good, len(rows) // 5, f"{share:.1%}"]
        cells += [f"{statistics.median(guided):.3f}", f"{max(guided):.3f}", f"{blind_share:.1%}"]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
        shares.append(share)
    return min(shares) < LEAST_SHARE


if __name__ == "__main__":
    sys.exit(record(*sys.argv[2:]) if sys.argv[1:2] == ["--record"] else main())
