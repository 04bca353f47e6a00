import hashlib
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tomli
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st
from tunable import RECIPE, SOURCE

from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.build.lock_audit import _compiler_label, _source_digest, audit
from kbuild.plan.lock.entries import tuned_config
from kbuild.plan.lock.file import lock_text, read_lock
from kbuild.plan.lock.model import LockRule
from kbuild.plan.selection import select

LOCK = Path("kbuild.lock")
SAMPLE = ROOT / "tests/formats/lock-v1.toml"


@pytest.fixture
def tuned(box, simulated):
    """A project whose lock has BLOCK=128 at n=1000, and BLOCK=256 at n=16000."""
    box.write("kbuild.toml", "")
    box.kernel(SOURCE, RECIPE.replace("n = 1000", "n = [16_000, 1000]"))
    best = {1000: 128, 16_000: 256}
    simulated.cost = lambda plan: 100 - 50 * (best.get(plan.values["n"]) == plan.values["BLOCK"])
    assert box.run("tune").code == 0


def block(box, n, *options):
    return box.json("plan", "--set", f"n={n}", *options).only["params"]["BLOCK"]


def test_the_lock_is_sorted_versioned_toml_that_names_the_bytes(box, tuned):
    lock = tomli.loads(LOCK.read_text())
    assert lock["version"] == 1 and lock["cards"]["Simulated H100"]["sms"] == 132
    assert "case = { n = 1000 }\nparams = { BLOCK = 128 }\n" in LOCK.read_text()
    built = box.json("compile", "--locked")
    assert [r["params"]["BLOCK"] for r in built.results] == [64, 128, 256] and built.code == 0
    digests = [hashlib.sha256(Path(r["cubin"]).read_bytes()).hexdigest() for r in built.results]
    assert [entry["cubin"] for entry in lock["tuned"]] == digests[1:]


def test_a_shape_gets_the_nearest_entry_that_is_valid(box, tuned):
    assert [block(box, n) for n in (0, 1000, 3999, 4001, 10**9)] == [128, 128, 128, 256, 256]
    box.edit("k.toml", "reference", 'require = ["BLOCK < 256 or n % 4 == 0", "BLOCK == 64 or n > 9"]\nreference')  # fmt: skip
    assert [block(box, n) for n in (16_000, 16_001, 4)] == [256, 128, 64]
    assert box.run("compile", "--locked").code == 0


def test_an_entry_that_cannot_launch_a_shape_is_passed_over(box, simulated):
    source = SOURCE.replace("int n", "{{ 'short' if BLOCK == 128 else 'int' }} n")
    box.kernel(source, RECIPE.replace(', "n: i32"', "").replace("{ grid", '{ call = "k(x, n)", grid'))  # fmt: skip
    simulated.cost = lambda plan: 100 - 50 * (plan.values["BLOCK"] == 128)
    box.run("tune", "k.toml")
    shapes = [box.json("bench", "k.toml", "--set", f"n={n}").only for n in (30_000, 40_000)]
    assert [(r["status"], r["params"]["BLOCK"]) for r in shapes] == [("measured", 128), ("measured", 64)]  # fmt: skip


def test_bench_runs_each_shape_s_entry_and_verify_runs_them_all(box, tuned):
    for device in ("cuda", "cpu"):
        results = box.json("bench", "--device", device).results
        assert [(r["case"]["n"], r["params"]["BLOCK"]) for r in results] == [(16_000, 256), (1000, 128)]  # fmt: skip
    assert results[0]["tuned_as"] == "k n=16000 on Simulated H100"
    verified = box.json("verify", "--device", "cpu", "--no-edges").results
    assert [r["params"]["BLOCK"] for r in verified] == [64, 64, 128, 128, 256, 256]
    assert box.json("verify", "--set", "n=9000").only["params"] == {"BLOCK": 256}


def test_the_lock_gives_way_to_explicit_choices_and_to_other_architectures(box, tuned):
    assert block(box, 1000, "--no-lock") == block(box, 1000, "--set", "BLOCK=64") == 64
    assert (block(box, 1000, "--target", "A100"), block(box, 1000, "--target", "H200")) == (64, 128)
    assert len(box.json("compile", "--arch", "sm_80").results) == 1
    assert box.run("compile", "--locked", "--set", "BLOCK=64").code == 2


def test_each_card_has_its_own_entries(box, tuned, simulated):
    simulated.become("Simulated PCIe", like="H100-PCIe")
    simulated.cost = lambda plan: plan.values["BLOCK"]
    box.run("tune", "--set", "n=1000")
    assert len(read_lock(LOCK)) == 3
    assert (block(box, 1000, "--target", "H100-PCIe"), block(box, 1000)) == (64, 128)


@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        ("k.cu.j2", "+= 1", "-= -1.5f", "its source or flags have changed since it was timed"),
        ("k.toml", "args", 'flags = ["-G"]\nargs', "its source or flags have changed"),
        ("k.toml", '"cdiv(n, BLOCK)"', '"cdiv(n, BLOCK) + 1"', "its buffers or launches have changed"),
        ("k.toml", "128, 256", "256", "the recipe no longer lists BLOCK=128"),
        ("k.toml", "args", "variants = { V = [1] }\nargs", "the recipe has a new variant, `V`"),
        ("k.toml", "args", 'require = ["BLOCK != 128"]\nargs', "`BLOCK != 128` does not hold"),
        ("k.toml", "args", 'compiler = "nvcc"\nflags = ["-G"]\nargs', "it was timed as built by nvrtc 13"),
        ("k.toml", "args", 'name = "other"\nargs', "the project has no such recipe"),
    ],
)  # fmt: skip
def test_an_edit_that_outdates_an_entry_is_noticed_with_no_gpu(box, tuned, file, old, new, reason):
    box.edit(file, old, new)
    before, message = LOCK.read_bytes(), f"k n=1000 on Simulated H100 is outdated: {reason}"
    plain = box.run("compile")
    assert plain.code == 0 and f"warning: the lock's entry for {message}" in plain.err
    for command in (["compile"], ["verify", "--device", "cpu"], ["bench", "--device", "cpu"]):
        strict = box.json(*command, "--locked")
        assert strict.code == 1 and message in strict.json["errors"][0]["message"]
    assert strict.json["errors"][0]["file"].endswith("kbuild.lock") and LOCK.read_bytes() == before


def test_an_edited_header_outdates_an_entry(box, simulated):
    box.write("one.h", "#define ONE 1\n")
    box.kernel('#include "one.h"\n' + SOURCE.replace("+= 1", "+= ONE"), RECIPE)
    box.run("tune", "k.toml")
    box.edit("one.h", "1", "2")
    assert box.run("compile", "k.toml", "--locked").code == 1


def test_edits_that_leave_the_bytes_alone_outdate_nothing(box, tuned, monkeypatch):
    box.edit("k.toml", "args", '# A comment\nversion = "2.0"\nargs')
    box.edit("k.toml", "256]", "256, 512]")
    box.edit("k.cu.j2", "+= 1;", "+= 1;  // A comment")
    shutil.copytree(box.folder, "../moved")
    monkeypatch.chdir("../moved")
    Path("recipes").mkdir()
    for name in ("k.toml", "k.cu.j2"):
        Path(name).rename(f"recipes/{name}")
    LOCK.write_bytes(b"\xef\xbb\xbf" + LOCK.read_bytes().replace(b"\n", b"\r\n"))
    outcome = box.run("compile", "--locked", "--cache-dir", "cold")
    assert (outcome.code, outcome.err, block(box, 1000)) == (0, "", 128)


def test_locked_checks_the_entries_of_every_card(box, tuned):
    box.write("kbuild.toml", 'arch = "sm_80"')
    box.edit("k.cu.j2", "+= 1", "+= 2")
    assert (box.run("compile").err, box.run("compile", "--locked").code) == ("", 1)


def test_tune_brings_the_whole_lock_up_to_date(box, tuned):
    shutil.copy("k.toml", "gone.toml")
    box.run("tune", "gone", "--set", "n=1000")
    box.run("tune", "k", "--set", "n=50", "--set", "n=70", "--set", "BLOCK=96")
    assert block(box, 50, "k") == 96 and box.run("compile", "--locked").code == 0
    Path("gone.toml").unlink()
    box.edit("k.cu.j2", "i < n", "i + 1 <= n && n > 0")
    box.edit("k.toml", "args", 'require = ["n != 70"]\nargs')
    outcome = box.run("tune")
    assert outcome.code == 0 and outcome.err.count("removed the lock's entry") == 2
    assert [(w.recipe, w.case["n"]) for w in read_lock(LOCK)] == [("k", 50), ("k", 1000), ("k", 16_000)]  # fmt: skip
    assert box.run("compile", "--locked").code == 0


def test_a_recipe_of_the_same_name_elsewhere_gets_nothing(box, tuned):
    for name in ("k.toml", "k.cu.j2"):
        box.write(f"other/{name}", Path(name).read_text())
    assert block(box, 1000, "other/k.toml") == 64


def test_locked_needs_a_lock(box):
    box.kernel(SOURCE, RECIPE)
    outcome = box.run("compile", "k.toml", "--locked")
    assert outcome.code == 1 and "there is no kbuild.lock" in outcome.err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 3\nnovel = 1", "kbuild.lock:2:11: error: this lock has format 3, and this kbuild reads up to 2"),
        ("[[tuned]]", "<<<<<<< HEAD\n[[tuned]]", "the lock has a merge conflict"),
        ("sms = 132", "sms = 0", "no card has this `sms`"),
        ("cubin =", "kubin =", "unknown key `kubin`"),
        ('card = "Sim', 'card = "A Sim', "unknown card"),
        ("n = 1000", 'n = "many"', "`n` needs a number here"),
    ],
)  # fmt: skip
def test_a_lock_that_cannot_be_read_is_refused_and_left(box, tuned, old, new, message):
    box.edit(LOCK, old, new)
    before = LOCK.read_bytes()
    for command in ("compile", "plan", "verify", "bench", "tune"):
        outcome = box.run(command)
        assert outcome.code == 2 and message in outcome.err
    assert LOCK.read_bytes() == before and box.run("compile", "--no-lock").code == 0


def test_a_shipped_recipe_is_tuned_into_the_user_s_own_lock(box, simulated):
    options = ["saxpy", "--set", "T=f32", "--set", "n=5000"]
    shipped = (ROOT / "kbuild.lock").read_bytes()
    simulated.cost = lambda plan: 100 - 50 * (plan.values["BLOCK"] == 512)
    assert box.run("tune", *options).code == 0
    assert [w.file for w in read_lock(LOCK)] == [""] and (ROOT / "kbuild.lock").read_bytes() == shipped  # fmt: skip
    assert box.json("bench", *options, "--no-peers").only["params"] == {"BLOCK": 512}


def test_the_shipped_lock_is_current_and_covers_every_bench_case(box, monkeypatch):
    """A compiler gives the same bytes for the same source, so most choices need only be rendered."""
    monkeypatch.chdir(ROOT)
    selection, builder = select([], {}), Builder(lambda _: Cache(box.cache))
    entries = [(r, entry) for r in selection.recipes for entry in selection.lock_entries(r)]
    listed = [w for item in read_lock(LOCK) for w in (item.entries() if isinstance(item, LockRule) else [item])]  # fmt: skip
    assert len(entries) == len(listed)
    assert audit(entries, builder, is_thorough=False) == []
    for recipe, entry in entries:
        job, _ = builder.job_for(tuned_config(recipe, entry, entry.arch, with_schedule=False))
        assert _source_digest(job).startswith(entry.source), entry.owner_label
        assert _compiler_label(job) == entry.compiler
    last_of_each_recipe = {recipe.name: (recipe, entry) for recipe, entry in entries}
    assert audit(list(last_of_each_recipe.values()), builder) == []

    tuned = {(entry.recipe, str(entry.variants)) for entry in listed}
    written = [recipe.name for recipe in selection.recipes if recipe.source]  # The rest need none.
    goals = box.json("tune", *written, "--dry-run").results
    untuned = {g["recipe"] for g in goals if (g["recipe"], str(g["variants"])) not in tuned}
    # Their defaults were chosen over many shapes, and an entry for one shape would replace those.
    attention = {"attention", "attention_decode", "attention_softcap", "attention_window"}
    assert untuned == {*attention, "cache_append"}


def test_the_stored_sample_opens_whole():
    entries = read_lock(SAMPLE)
    assert lock_text(reversed(entries)) == SAMPLE.read_text()
    assert any(e.schedule for e in entries) and any(e.params for e in entries)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")))
def test_any_name_comes_back_from_the_lock(tmp_path_factory, text):
    first = read_lock(SAMPLE)[0]
    entry = replace(first, recipe=f"r{text}", file=text, card=replace(first.card, name=f"c{text}"))
    path = tmp_path_factory.getbasetemp() / "kbuild.lock"
    path.write_text(lock_text([entry]), "utf-8")
    assert read_lock(path) == [entry]
