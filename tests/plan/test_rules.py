"""A rule in the lock: what it means, when it is outdated, and that every caller follows it alike."""

import ctypes
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT
from locks import write_lock
from recording import Array
from recording_package import Package, answer, c_strides
from simulated import SimulatedGpu
from tunable import RECIPE, SOURCE

import kbuild
from kbuild.base import shipped
from kbuild.build.cache.store import Cache
from kbuild.hardware.target import CARDS, Arch
from kbuild.plan.config import configure
from kbuild.plan.lock.file import lock_text, read_lock
from kbuild.plan.selection import select
from kbuild.recipe.model import Data, Word
from kbuild.recipe.sampling import read_shape_file

LOCK = Path("kbuild.lock")
SAMPLE = ROOT / "tests/formats/lock-v2.toml"
H100 = CARDS["H100"]
WITH_LETS = RECIPE + """
    let = { blocks = "cdiv(n, BLOCK)", spare = "1000 // (n - 7)" }
    require = "BLOCK != 256 or n % 2 == 0"
"""  # fmt: skip
CHOICES = [({"BLOCK": 128}, "n > 2", "2 + blocks"), ({"BLOCK": 256}, "n > 100", "4 + blocks")]


@pytest.fixture
def ruled(box):
    box.write("kbuild.toml", "")
    box.kernel(SOURCE, WITH_LETS)
    write_lock(box, CHOICES, {"n": 1000})


def block(box, n, *options):
    return box.json("plan", "--set", f"n={n}", *options).only["params"]["BLOCK"]


def test_a_case_gets_the_cheapest_choice_that_holds_and_accepts_it(box, ruled):
    assert [block(box, n) for n in (2, 3, 512, 514, 1000, 1001)] == [64, 128, 128, 128, 256, 128]
    assert [block(box, 1000, "--target", card) for card in ("H200", "A100")] == [256, 64]
    assert block(box, 1000, "--no-lock") == 64
    choices = box.json("plan", "--set", "n=1001").only["rule"]
    assert [(c["cost_us"], c["status"]) for c in choices] == [(10, "chosen"), (8, "refuses")]
    shown = box.run("plan", "--set", "n=50").out
    assert "choice 1 of the rule" in shown and "`n > 100` does not hold" in shown
    verified = box.json("verify", "--device", "cpu", "--no-edges", "--locked").results
    assert {result["params"]["BLOCK"] for result in verified} == {64, 128, 256}


def test_a_cached_compile_checks_a_rule_without_the_heavy_imports(box, ruled):
    assert box.run("compile", "--locked", "--arch", "sm_90").code == 0
    command = [sys.executable, "-X", "importtime", "-m", "kbuild", "compile", "--arch", "sm_90"]
    done = subprocess.run([*command, "--locked"], capture_output=True, text=True)
    assert "3 cached" in done.stdout
    assert not [name for name in ("numpy", "jinja2", "planner") if name in done.stderr]


@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        ("k.cu.j2", "+= 1", "+= 2", "for choice 1, its source or flags have changed"),
        ("k.toml", 'block = "BLOCK"', 'block = "BLOCK", smem = 4', "for choice 1, its buffers or launches"),
        ("k.toml", 'blocks = "cdiv', 'blocks = "2 * cdiv', "the values that its `when` and `cost` read"),
        ("k.toml", "blocks =", "tiles =", "for choice 1, the recipe no longer has `blocks`"),
        ("k.toml", "128, 256", "128", "for choice 2, the recipe no longer lists BLOCK=256"),
        ("k.toml", "args", 'name = "other"\nargs', "the project has no such recipe"),
        ("kbuild.lock", "4 + blocks", "'text'", "for choice 2, a cost must be a number"),
    ],
)  # fmt: skip
def test_an_edit_that_outdates_a_rule_is_reported_once(box, ruled, file, old, new, reason):
    box.edit(file, old, new)
    outcome = box.json("compile", "--locked")
    (error,) = outcome.json["errors"]
    assert outcome.code == 1 and "the lock's rule for k on H100 is outdated" in error["message"]
    assert reason in error["message"] and "rule.choice" in LOCK.read_text().split("\n")[error["line"] - 1]  # fmt: skip
    assert box.run("plan").code == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"2 + blocks"', '"2 + * blocks"', "kbuild.lock:27:13: error: bad expression"),
        ("when =", "if =", "unknown key `if`"),
        ('digests = ["', 'digests = ["?', "three hexadecimal digests"),
        ("arch = \"sm_90\"\ncompiler", "variants = [{}, {}]\narch = \"sm_90\"\ncompiler", "each needs its digests"),
        ("[[rule.choice]]", "<<<<<<< HEAD\n[[rule.choice]]", "the lock has a merge conflict"),
    ],
)  # fmt: skip
def test_a_rule_that_cannot_be_read_is_refused_at_its_line(box, old, new, message):
    box.kernel(SOURCE, WITH_LETS)
    write_lock(box, CHOICES, {"n": 1000})
    box.edit(LOCK, old, new)
    outcome = box.run("plan", "k.toml")
    assert outcome.code == 2 and message in outcome.err


def test_the_stored_sample_opens_whole():
    items = read_lock(SAMPLE)
    assert lock_text(reversed(items)) == SAMPLE.read_text()
    entry, reduction, shared = items
    assert "version = 1" in lock_text([entry]) and reduction.choices[0].schedule
    assert [each.variants["EPILOGUE"] for each in shared.entries()] == ["none"] * 2 + ["bias"] * 2


def test_a_user_s_entries_and_rule_come_before_the_shipped_rule(box, monkeypatch):
    box.kernel(SOURCE, WITH_LETS)
    Path("shipped").mkdir()
    for name in ("k.toml", "k.cu.j2"):
        Path(name).rename(f"shipped/{name}")
    monkeypatch.setattr(shipped, "RECIPES", box.folder / "shipped")
    monkeypatch.setattr(shipped, "LOCK", box.folder / "shipped/kbuild.lock")
    name = "shipped/k.toml"

    def blocks():
        return [block(box, n, name) for n in (4, 30, 1000, 5000)]

    write_lock(box, CHOICES, {"n": 1000}, name=name, lock=shipped.LOCK)
    assert blocks() == [128, 128, 256, 256]
    write_lock(box, [], {}, [({"BLOCK": 64}, {"n": 20})], name)
    assert blocks() == [64, 64, 256, 256]  # The rule keeps what is nearer to the `bench` case.
    write_lock(box, [({"BLOCK": 128}, "n > 10", "")], {"n": 1000}, name=name)
    assert blocks() == [64, 128, 128, 128]


@pytest.mark.own_cache
def test_only_the_configuration_that_a_call_gets_is_compiled(box, recorder):
    box.kernel(SOURCE, WITH_LETS)
    write_lock(box, CHOICES, {"n": 1000})

    def compiled(name):
        return len(Cache(Path(name)).entries("k"))

    recorder.become(H100)
    recorder.learn(box.entries())
    kernel = kbuild.load("k.toml", device="cuda", cache_dir="loaded")
    box.run("plan", "k.toml", "--cache-dir", "loaded")
    assert compiled("loaded") == 0
    for n in (1001, 1003, 50):  # The cheapest choice refuses the first two.
        kernel(Array([n], device=recorder.ordinal))
    assert compiled("loaded") == 1
    simulated = box.machine = SimulatedGpu()
    assert box.json("bench", "k.toml", "--cache-dir", "loaded").only["params"] == {"BLOCK": 256}
    assert compiled("loaded") == 2 and simulated.timed


VIEWS_SOURCE = "__global__ void k(const float* x, const float* b, long long pitch) {}"
VIEWS = """
    args = ["x: f32[m, n]", "b: optional f32[n]", "mode: i32", "scale: f32"]
    params = { BLOCK = [32, 64, 96, 128, 160, 192, 224] }
    launch = { call = "k(x, b, x.stride(0))", grid = "tiles + 1", block = "BLOCK" }
    require = ["BLOCK != 96 or n % 3 == 0", "m != 13"]
    [let]
    tiles = "m * cdiv(n, BLOCK)"
    waves = "cdiv(tiles, target.sms)"
    is_dense = "x.stride(0) == n and x.alignment >= 16"
    kind = "'thin' if m < 9 else 'wide'"
"""
VIEWS_CHOICES = [
    ({"BLOCK": 64}, "kind == 'thin' and m", "3 + 0.9 * waves + 40 / (mode - 2)"),
    ({"BLOCK": 96}, "", "max(2.5 + waves, 1.5e-5 * (m * n))"),
    ({"BLOCK": 128}, "is_dense and 8 < n", "waves * 2 if b.given else waves / 2 + 4"),
    ({"BLOCK": 160}, "m % 4", "scale * waves + 1e-18 * (n << 50)"),
    ({"BLOCK": 192}, "n % 7 == 0 and mode > 0", ""),
]


def test_the_commands_load_the_wheel_and_c_agree_on_random_calls(box, recorder, monkeypatch):
    box.kernel(VIEWS_SOURCE, VIEWS, source="k.cu")
    case = {"m": 6, "n": 21, "mode": 1}
    write_lock(box, VIEWS_CHOICES, case, [({"BLOCK": 224}, case | {"m": 7})])
    package = Package(box, recorder, monkeypatch, "p_rule", ["k.toml", "--arch", "sm_90"])
    selection = select(["k.toml"], {})
    (recipe,) = selection.recipes
    default, draw, picked = configure(recipe, {}, Arch(90)), random.Random(0), Counter()
    for card in (H100, CARDS["H100-PCIe"]):
        recorder.become(card)
        loaded = kbuild.load("k.toml", device=f"cuda:{recorder.ordinal}")
        for turn in range(250):
            m, n = (int(2 ** draw.uniform(0, most)) - draw.randrange(2) for most in (9, 14))
            mode, scale = draw.randrange(4), draw.choice([0.5, 3.0, -1.0, np.inf, np.nan])
            if turn == 0:
                m, n, mode = 7, 21, 1
            pitch, offset, has_b = n + draw.choice([0, 0, 4]), draw.choice([0, 0, 1]), draw.random() < 0.5  # fmt: skip
            x = Array([m, n], address=(1 << 44) + 4 * offset, device=recorder.ordinal, strides=[pitch, 1])  # fmt: skip
            b = Array([n], address=1 << 45, device=recorder.ordinal) if has_b else None
            in_c = [ctypes.c_void_p(x.data.ptr), c_strides([pitch, 1]), ctypes.c_void_p(b and b.data.ptr), None]  # fmt: skip
            in_c += [mode, ctypes.c_float(scale), ctypes.c_int64(m), ctypes.c_int64(n)]
            answers = [
                answer(recorder, lambda: loaded(x, b, mode, scale)),  # noqa: B023
                answer(recorder, lambda: package.wheel.k(x, b, mode, scale)),  # noqa: B023
                answer(recorder, lambda: package.call_c("k_strided", *in_c)),  # noqa: B023
            ]
            if m == 13:
                assert all("`m != 13` does not hold" in each for each in answers)
                continue
            own = {"m": m, "n": n, "mode": mode, "scale": scale, "b.given": has_b}
            own |= {"x": Data(Word("auto", recipe.where), offset)}
            if m * n:
                own["x.stride(0)"] = pitch
            size = selection.best_plan(recipe, default, own, card, 0).values["BLOCK"]
            assert answers[0] == answers[1] == answers[2], own
            assert answers[0][0][5] == f"{size},1,1", (own, answers[0])
            picked[size] += 1
    assert sorted(picked) == [64, 96, 128, 160, 192, 224] and min(picked.values()) > 20


def test_load_records_each_new_shape_once_in_a_file_that_tune_reads(box, recorder, monkeypatch):
    box.kernel(VIEWS_SOURCE, VIEWS.replace("params =", "variants = { V = [1, 2] }\n    params ="), source="k.cu")  # fmt: skip
    recorder.become(H100)
    monkeypatch.setenv("KBUILD_RECORD_SHAPES", "calls.txt")
    kernels = [kbuild.load("k.toml", device="cuda", **each) for each in ({"V": 2}, {}, {"record_shapes": None})]  # fmt: skip
    recorder.learn(box.entries())
    for kernel in kernels:
        for m, pitch in [(4, 8), (4, 8), (5, 12), (13, 8), (4, 8)]:
            x = Array([m, 8], device=recorder.ordinal, strides=[pitch, 1])
            answer(recorder, lambda: kernel(x, None, 3, 0.5))  # noqa: B023
    lines = Path("calls.txt").read_text().splitlines()
    assert lines[:2] == ["k: V=2 m=4 n=8 mode=3 b.given=false", "k: V=2 m=5 n=8 mode=3 x.stride(0)=12 b.given=false"]  # fmt: skip
    shapes = read_shape_file(select(["k.toml"], {}).recipes[0], Path("calls.txt"))
    assert [(shape["V"], shape["m"]) for shape in shapes] == [(2, 4), (2, 5), (1, 4), (1, 5)]
    with pytest.raises(kbuild.KbuildError, match="cannot record shapes in none/calls"):
        kbuild.load("k.toml", record_shapes="none/calls.txt")


def test_a_param_named_record_shapes_is_still_a_param(box):
    box.kernel(SOURCE.replace("+= 1", "+= {{ record_shapes }}"), RECIPE.replace("256] }", "256], record_shapes = [1, 2] }"))  # fmt: skip
    assert kbuild.load("k.toml", device="cpu", record_shapes=2)(np.zeros(1, "f4")) == 2
