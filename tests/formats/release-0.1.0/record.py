"""Make the JSON files beside this one from a checkout of release 0.1.0 (commit bcfe127).

They say what users already depend on, so never make them from later code. `project/` is a copy of
that checkout's kbuild.toml, kbuild.lock, recipes/, and templates/ without templates/kbuild/.

This file borrows the release's own fixtures, so pytest runs it, in the release's checkout:

    PYTHONPATH=.:tests:HERE/tests/support python -m pytest -c pyproject.toml --noconftest \\
        -p conftest HERE/tests/formats/release-0.1.0/record.py
"""

import json

import pytest
import release

from kbuild.cache.store import Cache
from kbuild.recipe.model import Project
from kbuild.target import CARDS


def save(name, value):
    path = release.RECORD / f"{name}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=1) + "\n")


@pytest.mark.parametrize("name", release.RECIPES)
def test_record_a_recipe(box, shared_cache, recorder, name):
    interface = release.package_interface(box, name)
    release.copy_project()
    plans = release.plans(box, name)
    paths = {path for row in plans.values() for plan in row for path, _ in release.walk(plan)}
    recorder.become(CARDS["H100"])
    cache = Cache.choose(None, Project())
    record = {
        "package": interface,
        "launches": release.launches(box, recorder, name, lambda: cache.entries(name)),
        "plan_keys": " ".join(sorted(paths)).strip(),
        "first_plan": json.dumps(next(iter(plans.values()))[0]),
        "plans": {label: release.summarize_plans(row, paths) for label, row in plans.items()},
    }
    save(f"recipes/{name}", record)


def test_record_the_cache_keys(box):
    release.copy_project()
    save("cache_keys", {name: release.cache_key(box, name) for name in ("nvrtc", "nvcc")})


def test_record_the_tuning_records(box, simulated):
    save("tuning_records", release.tuning_records(box))


def test_record_the_vocabulary(box):
    save("vocabulary", release.vocabulary(box))


def test_record_the_json_without_a_gpu(box):
    save("json_without_gpu", release.json_keys(box, release.COMMANDS_WITHOUT_GPU))


def test_record_the_json_on_a_simulated_gpu(box, simulated):
    save("json_on_gpu", release.json_keys(box, release.COMMANDS_ON_SIMULATED_GPU))
