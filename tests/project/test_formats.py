"""What earlier versions stored still opens, and what later ones store is left alone.

The lock's, the results', the records' and the package's samples are opened beside their other tests.
"""

from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import EXAMPLES, ROOT
from tunable import RECIPE, SOURCE

from kbuild.build.cache.remote import unbundle
from kbuild.build.cache.store import Cache
from kbuild.hardware.target import Arch
from kbuild.measure.verify.verdicts import VerdictStore
from kbuild.plan.config import configure
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.project import find_project, select_recipes

SAMPLES = ROOT / "tests/formats"
(ENTRY,) = (CACHE := Cache(SAMPLES / "cache")).entries()


def test_an_entry_of_format_1_opens_here_and_from_a_remote():
    (kernel,) = ENTRY.read().kernels
    assert (kernel.name, [str(p) for p in kernel.parameters]) == (
        "saxpy",
        ["`int n`", "`float a`", "`const float* x`", "`float* y`"],
    )
    assert unbundle((SAMPLES / "remote-v1.zip").read_bytes(), ENTRY.key)[1] == ENTRY.read()


def sample_ledger():
    (recipe,) = select_recipes([str(EXAMPLES / "saxpy.toml")], find_project(EXAMPLES), SCHEDULES)
    config = configure(recipe, {"BLOCK": 256}, Arch(90))
    return VerdictStore(recipe, config, SimpleNamespace(cache=CACHE, artifact=ENTRY.read()))


def test_a_verdict_of_format_1_is_still_found():
    standing = sample_ledger().standing()
    assert standing.outdated == ["its pass on the CPU device is from a kbuild that checked less"]
    assert (standing.devices, standing.damaged_passes) == ([], [])


@pytest.mark.own_cache
@pytest.mark.parametrize(
    ("pattern", "command"),
    [
        ("cache/v1/artifacts/k/*/manifest.json", ["compile"]),
        ("cache/v1/verdicts/k/*/*.json", ["verify"]),
        ("cache/v1/tuning/k/*.jsonl", ["tune"]),
        ("work/saved.json", ["bench", "--against", "saved.json"]),
        ("work/saved.json", ["bench", "--save", "saved.json"]),
    ],
    ids=["entry", "verdict", "tuning", "against", "save"],
)
def test_a_later_format_is_refused_by_name_and_left(box, simulated, monkeypatch, pattern, command):
    box.kernel(SOURCE, RECIPE.replace("64, 128, 256", "64"))
    first = ["bench", "--save", "saved.json"] if "bench" in command else command
    assert box.run(*first, "k.toml").code == 0
    (path,) = box.folder.parent.glob(pattern)
    key = "schema" if "bench" in command else "format"
    box.edit(path, f'"{key}": 1', f'"{key}": 2')
    later = path.read_bytes()
    outcome = box.run(*command, "k.toml")
    assert outcome.code == 2 and "has format 2, and this kbuild reads up to 1" in outcome.err
    box.run("cache", "prune", "--all")
    monkeypatch.setenv("KBUILD_CACHE_LIMIT", "1KB")
    assert box.run("compile", "saxpy").code == 0
    assert Path(path).read_bytes() == later
