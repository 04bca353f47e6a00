"""Write a lock whose rule and entries a test dictates, with current digests and no timing."""

from dataclasses import replace
from pathlib import Path

import tomli
from conftest import ROOT

from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.build.lock_audit import TimedChoice, make_entry, make_rule
from kbuild.hardware.target import CARDS, Arch
from kbuild.plan.config import configure
from kbuild.plan.lock.file import lock_text
from kbuild.plan.lock.model import PlaceInRule
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.selection import select
from kbuild.recipe.expr import parse

LOCK = Path("kbuild.lock")
H100 = CARDS["H100"]
# A shipped recipe's rule has many configurations. A test that writes one of these in its place
# compiles two, and knows which they are.
SHORT_RULES = {
    "sgemm": [
        ({}, "", "5 + sm_steps + 0.1 * unaligned_steps + merged_parts"),
        ({"BM": 32, "BN": 32, "BK": 32, "TM": 4, "TN": 4}, "m * n < 2**20", "2 + 0.3 * wave_steps"),
    ],
    "gemm_bf16": [
        ({"EPILOGUE": "none"}, "", "5 + 0.5 * wave_steps + 1e-6 * copied_bytes + merged_parts"),
        (
            {"EPILOGUE": "none", "HEIGHT": 16, "WIDTH": 64, "CLUSTER_M": 1, "STAGES": 4},
            "m <= 128",
            "max(2 + 3e-7 * input_bytes, 0.1 * wave_steps + 1e-3 * misaligned_rows)",
        ),
    ],
}


def write_lock(box, choices, case, entries=(), name="k.toml", lock=LOCK, card=H100):
    """Each choice has its params, `when` and `cost`. Each entry has its params and its case."""
    (recipe,) = select([name], {}).recipes
    builder, lock = Builder(lambda _: Cache(box.cache)), lock.absolute()
    arch = (*recipe.arch, Arch(90))[0]
    wanted = [each[0] for each in (*choices, *entries)]
    builds = builder.build([configure(recipe, params, arch) for params in wanted])
    timed = []
    for number, (_, *texts) in enumerate(choices):
        when, cost = (parse(text, recipe.where) if text else None for text in texts)
        timed.append(TimedChoice([builds[number]], PlaceInRule(number + 1, when, cost), case))
    items = [make_rule(timed, card, lock)] if timed else []
    for build, (_, own) in zip(builds[len(choices) :], entries, strict=True):
        items.append(make_entry(make_plan(build.config, own, card), own, build.built, 1.0, lock))
    lock.write_text(lock_text(items))


def write_short_rule(box, name):
    """It replaces the shipped rule, so it must be for the same card."""
    shipped = tomli.loads((ROOT / "kbuild.lock").read_text())["rule"]
    (card_name,) = {rule["card"] for rule in shipped if rule["recipe"] == name}
    card = replace(CARDS[card_name.split()[1]], name=card_name)
    write_lock(box, SHORT_RULES[name], {"m": 64, "n": 64, "k": 64}, name=name, card=card)
