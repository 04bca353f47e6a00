"""Input past a limit is refused, names stay in their folder, and an interrupt leaves all whole."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from conftest import KBUILD, wait_for
from tunable import RECIPE, SOURCE, by_block

PLAIN = 'args = ["x: out f32[n]"]\nlaunch = { grid = 1, block = 1 }\n'
CASE = "cases = [{ n = 1 }]\n"
KERNEL = "__global__ void k(float* x) { *x = 1; }\n"
MANY = list(range(1, 400))


def let(expression):
    return f'{CASE}let = {{ v = "{expression}" }}'


@pytest.mark.parametrize(
    ("text", "said"),
    [
        pytest.param("#" * (5 << 20), "over the limit of 4 MiB", id="size"),
        pytest.param(let("9**9**9"), "64", id="power"),
        pytest.param(let("1 << 10**9"), "64", id="shift"),
        pytest.param(let("9" * 5000), "64", id="digits"),
        pytest.param(let("(" * 3000 + "1" + ")" * 3000), "nested", id="brackets"),
        pytest.param(let("-" * 3000 + "1"), "deep", id="signs"),
        pytest.param(let("1+" * 6000 + "1"), "characters", id="length"),
        pytest.param(let("(" * 30 + "n" + " in (1, 2, 3))" * 30), "too large", id="written out"),
        pytest.param("let = " + "[" * 5000 + "]" * 5000, "nested", id="nested arrays"),
        pytest.param(CASE + "[let]\nv0 = 1\n" + "".join(f'v{i + 1} = "v{i}"\n' for i in range(1100)), "chain", id="lets"),
        pytest.param(f"params = {{ P = {MANY} }}\ncases = [{{ n = {MANY}, P = {MANY} }}]", "159201 cases", id="cases"),
        pytest.param(f"{CASE}variants = {{ A = {MANY}, B = {MANY}, C = {MANY} }}", "100000", id="configurations"),
    ],
)  # fmt: skip
def test_a_recipe_past_a_limit_is_refused(box, text, said):
    box.kernel(KERNEL, PLAIN + text)
    outcome = box.run("verify", "k.toml", "--device", "cpu")
    message = next(line for line in outcome.err.splitlines() if "error:" in line)
    assert outcome.code == 2 and said in message and "k.toml" in message
    assert len(outcome.err) < 1000


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "1,000,000 steps"),
        ("{% for i in range(10**9) %}{% endfor %}", "ange"),
        ("{% for i in range(99999) %}{{ 'x' * 9999 }}{% endfor %}", "over 16 MiB"),
        ("{{ 'x' * 10**12 }}", "over 16 MiB"),
        ("{{ 9**(9**9) }}", "over 4096 bits"),
        ("{% set s = namespace(v='xx') %}{% for i in range(99) %}{% set s.v = s.v ~ s.v %}{% endfor %}", "over 16 MiB"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recurs"),
        ("{% include 'k.cu.j2' %}", "recurs"),
        ("{{ 'x' | center(10**11) }}", "over 16 MiB"),
        ("{{ 'x'.ljust(10**11) }}", "over 16 MiB"),
        ("{{ '%99999999999d' % 1 }}", "over 16 MiB"),
    ],
)  # fmt: skip
def test_a_template_past_a_limit_is_refused(box, template, said):
    box.kernel(KERNEL + template, PLAIN)
    outcome = box.run("compile", "k.toml")
    assert outcome.code == 2 and said in outcome.err and "k.cu.j2:2" in outcome.err


def test_a_case_larger_than_memory_is_not_run(box, device):
    box.kernel(KERNEL, PLAIN + 'cases = [{ n = "2**45" }]\nreference = { x = "1" }')
    outcome = box.json("verify", "k.toml", "--device", device, "--no-edges")
    assert (outcome.code, outcome.statuses) == (3, ["not_run"]) and "free" in outcome.err


@pytest.mark.own_cache
@pytest.mark.parametrize("name", ["../x", "/tmp/x", "..", "a/../../x", "a\\u0000"])
def test_a_name_never_leaves_its_folder(box, name):
    for key in ("name", "version"):
        box.kernel(KERNEL, f'{PLAIN}{key} = "{name}"')
        assert box.run("compile", "k.toml").code == 2
        assert box.run("pack", "saxpy", "--name=k", "--version=1", f"--{key}={name}").code == 2
    box.kernel(KERNEL, f'{PLAIN}defines = []\nvariants = {{ V = ["{name}"] }}')
    before = set(box.folder.parent.rglob("*"))
    assert box.run("render", "k.toml", "--out", "out").code in (0, 2)
    assert box.run("cache", "prune", "--all", name).code == 0
    assert box.run("inspect", f"{name}@1").code == 2
    after = set(box.folder.parent.rglob("*"))
    assert before <= after
    assert all(
        p.parent.name == "out" or p.is_dir() or box.cache in p.parents for p in after - before
    )


def children(mark):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("MARK") == mark:
                found.append(process.name())
    return found


@pytest.mark.own_cache
@pytest.mark.parametrize(
    ("command", "busy", "sent"),
    [
        (["compile", "--all-params", "--compiler", "nvcc"], "nvcc", signal.SIGINT),
        (["compile", "--all-params", "--compiler", "nvcc"], "nvcc", signal.SIGTERM),
        (["verify", "--device", "cpu"], "sleep", signal.SIGINT),
    ],
)
def test_an_interrupt_stops_every_child_and_leaves_nothing_half_done(box, command, busy, sent):
    box.write("ref.py", "import os\ndef wait(x):\n    os.system('sleep 100')")
    box.kernel(SOURCE, RECIPE.replace('"x + 1"', '"ref.py:wait"'))
    (temporary := box.folder / "temporary").mkdir()
    process = subprocess.Popen(
        [*KBUILD, *command, "k.toml"],
        env={**os.environ, "TMPDIR": str(temporary), "MARK": str(temporary)},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for(lambda: busy in children(str(temporary)))
    process.send_signal(sent)
    assert b"Traceback" not in process.communicate(timeout=60)[1] and process.returncode == 130
    wait_for(lambda: not children(str(temporary)), 10)
    assert not list(temporary.iterdir()) and not list((box.cache / "v1/tmp").iterdir())
    assert box.run("cache", "verify").code == 0


def test_an_interrupt_while_the_lock_is_written_leaves_the_old_one(box, simulated, monkeypatch):
    box.kernel(SOURCE, RECIPE)
    assert box.run("tune", "k.toml").code == 0
    before, write = {path: path.read_bytes() for path in Path().iterdir()}, Path.write_bytes

    def interrupted(path, data):
        if "kbuild.lock" in path.name:
            write(path, data[:100])
            raise KeyboardInterrupt
        write(path, data)

    monkeypatch.setattr(Path, "write_bytes", interrupted)
    simulated.cost = by_block({64: 2000, 128: 1000, 256: 2000})
    assert box.run("tune", "k.toml", "--fresh").code == 130
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
