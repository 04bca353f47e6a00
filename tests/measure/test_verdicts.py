"""Which runs let `pack` call an artifact verified, and which failures stand."""

import errno
import importlib
import json
from pathlib import Path

import pytest
from recording import Array

import kbuild
from kbuild.hardware.target import CARDS

SOURCE = """
    __global__ void k(const float* x, float* y, int n) {
      const int i = blockIdx.x * 64 + threadIdx.x;
      if (i < n) y[i] = 2 * x[i] + (n * n == 603729);  // wrong at 777
    }
"""
RECIPE = """
    args = ["x: f32[n]", "y: out f32[n]", "n: i32"]
    launch = { grid = "cdiv(n, 64)", block = 64 }
    reference = { y = "k.py:reference" }
    cases = [{ n = 5, x = "k_data.py:make" }]
    bench = [{ n = 777 }]
"""
REFERENCE = """
    import sys
    from pathlib import Path

    sys.path.append(str(Path(__file__).parent))
    from helper import double

    def reference(x):
        return double(x) + float(Path(__file__).with_name("offset.txt").read_text())
"""


@pytest.fixture
def k(box):
    box.kernel(SOURCE, RECIPE)
    box.write("k.py", REFERENCE)
    box.write("helper.py", "def double(x):\n    return 2 * x\n")
    box.write("k_data.py", "def make(rng, shape):\n    return rng.normal(size=shape)\n")
    box.write("offset.txt", "0")


def verify(box, *options):
    return box.run("verify", "k.toml", "--device", "cpu", *options)


def refusal(box):
    """Return why `pack` refuses, or "" if it packs."""
    outcome = box.run("pack", "k.toml", "--out", f"dist{len(list(Path().glob('dist*')))}")
    assert outcome.code in (0, 1), outcome.err
    return outcome.err if outcome.code else ""


def test_a_pass_needs_the_added_cases_and_every_file_as_it_was(box, k):
    assert verify(box, "--no-edges").code == 0 and "has not been verified" in refusal(box)
    assert verify(box).code == 0 and not refusal(box)
    for name in ("helper.py", "k_data.py", "offset.txt", "k.py"):
        text = Path(name).read_text()
        Path(name).write_text(text + "\n")
        assert "has not been verified" in refusal(box), name
        Path(name).write_text(text)
    assert not refusal(box)
    Path("helper.py").write_text("def double(x):\n    return x + x\n")
    assert "helper.py has changed since its pass on the CPU device" in refusal(box)


def test_a_reference_that_is_edited_during_the_run_gives_no_pass(box, k):
    box.edit(
        "k.py",
        "    return",
        "    Path(__file__).write_text(Path(__file__).read_text())\n    return",
    )
    outcome = verify(box)
    assert outcome.code == 0 and "k.py changed while `k` was being verified" in outcome.err
    assert "has not been verified" in refusal(box)


def test_a_failure_in_bench_outlasts_edits_that_do_not_mend_it(box, k):
    assert verify(box).code == 0
    assert box.run("bench", "k.toml", "--device", "cpu").code == 1
    assert "has failed verification" in refusal(box)
    box.edit("k.py", "import sys", "import sys  # a comment")
    box.edit("k.cu.j2", "__global__", "// another\n__global__")
    box.edit("k.toml", "n = 5", "n = 6")
    assert verify(box).code == 0 and "--set n=777" in refusal(box)
    box.edit("k.toml", "launch =", 'require = ["n != 777"]\nlaunch =')
    assert verify(box).code == 0 and not refusal(box)


def test_a_failure_ends_when_the_launch_is_mended(box, k):
    box.edit("k.toml", "cdiv(n, 64)", "1")
    assert verify(box, "--set", "n=700").code == 1
    box.edit("k.toml", 'grid = "1"', 'grid = "cdiv(n, 64)"')
    assert verify(box).code == 0 and not refusal(box)


def test_a_failure_that_is_damaged_or_cannot_be_written_still_stands(box, k, monkeypatch):
    assert verify(box).code == 0 and verify(box, "--set", "n=777").code == 1
    (failure,) = box.cache.glob("v1/verdicts/k/*/fail-*.json")
    failure.write_text(json.dumps({"format": 1}))
    said = refusal(box)
    assert "warning: the verdict" in said and "has a failure whose record is damaged" in said
    failure.unlink()
    assert not refusal(box)

    def full_disk(path, data, write=Path.write_bytes):
        if "fail-" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full_disk)
        outcome = verify(box, "--set", "n=777")
    assert outcome.code == 1 and "could not be stored" in outcome.err
    assert verify(box).code == 0 and "record is damaged" in refusal(box)


def test_a_refused_pack_says_which_artifacts_are_good_and_shows_waivers(box, k):
    box.edit("k.toml", "launch =", 'waive = [{ finding = "race", at = "k.cu.j2:3", reason = "None" }]\nlaunch =')  # fmt: skip
    box.write("other.toml", Path("k.toml").read_text())
    assert verify(box).code == 0
    pack = ("pack", "k.toml", "other.toml", "--name", "p", "--version", "1")
    assert box.json(*pack).statuses == ["verified", "failed"]
    assert box.json(*pack, "--allow-unverified=k").statuses == ["verified", "failed"]
    assert "did you mean `other`?" in box.run(*pack, "--allow-unverified=k,othre").err
    library = box.json(*pack, "--allow-unverified=other").json["library"]
    artifact = json.loads(Path(library, "manifest.json").read_text())["artifacts"][0]
    assert artifact["waivers"] == [{"finding": "race", "at": "k.cu.j2:3", "reason": "None"}]


def test_a_target_that_cannot_run_the_architecture_is_refused(box, k):
    for command in ("verify", "bench", "plan"):
        device = () if command == "plan" else ("--device", "cpu")
        outcome = box.run(command, "k.toml", "--arch", "sm_90a", "--target", "A100", *device)
        assert outcome.code == 2 and "A100 is sm_80, and cannot run sm_90a" in outcome.err
    assert verify(box, "--arch", "sm_80", "--target", "H100", "--no-edges").code == 0


def test_callers_are_refused_the_pointers_on_which_verify_saw_a_fault(box, recorder, monkeypatch):
    source = (
        "__global__ void k(float* x) { reinterpret_cast<float4*>(x)[blockIdx.x] = {1, 1, 1, 1}; }"
    )
    recipe = 'args = ["x: out f32[n, 4]"]\nlaunch = { grid = "n", block = 1 }\nreference = { x = "np.ones((n, 4))" }\ncases = [{ n = 3 }]'  # fmt: skip
    box.kernel(source, recipe)
    assert verify(box).code == 0
    monkeypatch.syspath_prepend(box.json("pack", "k.toml", "--name", "aligned").json["wheel"])
    wheel = importlib.import_module("aligned")
    recorder.become(CARDS["H100"])
    recorder.learn(box.entries())
    recorder.serve("aligned._kbuild")
    for kernel in (kbuild.load("k.toml", device="cuda"), wheel.k):
        kernel(Array([3, 4], address=4096 + 16))
        with pytest.raises(ValueError, match="`x` is aligned to 8 bytes, and the kernel needs 16"):
            kernel(Array([3, 4], address=4096 + 8))
    assert [note[0] for note in recorder.notes()] == ["launch"] * 2
