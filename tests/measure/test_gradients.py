"""A backward is checked against the derivative of its forward's reference."""

import pickle
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from host_kernel import check_on_host

from kbuild.base.errors import CheckFailed
from kbuild.hardware.target import CARDS, Arch
from kbuild.measure.tune.records import verification_digest
from kbuild.measure.verify.check import first_inputs
from kbuild.measure.verify.forward import for_other_machine
from kbuild.measure.verify.verdict_key import verdict_key
from kbuild.plan.config import configure
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project

# One thread does a row. `bug` is a run-time switch, so that all the mutants share one artifact.
SOURCE = """
    #include <cuda_bf16.h>
    #define EACH for (int c = 0, i = blockIdx.x * cols; c < cols; ++c, ++i)
    template <class T>
    __global__ void softmax(const T* y, const T* g, T* dx, int cols, int bug) {
      float dot = 0;
      EACH dot += float(y[i]) * float(g[i]);
      if (bug == 1) dot = 0;
      if (bug == 2) dot = -dot;
      EACH dx[i] = float(y[i]) * (float(g[i]) - dot) * (bug == 3 ? 1.1f : 1);
    }
    template <class T>
    __global__ void norm(const T* x, const T* w, float eps, const T* g, T* dx, int cols, int bug) {
      float squares = 0, dot = 0;
      EACH squares += float(x[i]) * float(x[i]), dot += float(x[i]) * float(w[c]) * float(g[i]);
      const float r = rsqrtf(squares / cols + (bug == 1 ? 0 : eps));
      if (bug != 2) dot /= cols;
      EACH dx[i] = r * (float(g[i]) * float(w[c]) - float(x[i]) * r * r * dot);
    }
    template <class T>
    __global__ void sigmoid(const T* y, const T* g, T* dx, int cols, int bug) {
      EACH dx[i] = float(g[i]) * float(y[i]) * (1 - (bug ? 0 : float(y[i])));
    }
    template <class T>
    __global__ void clip(const T* x, const T* g, T* dx, int cols, int bug) {
      EACH dx[i] = float(x[i]) > 0 && (bug || float(x[i]) <= 2) ? g[i] : T(0);
    }
"""
MATRIX = "T[rows, cols]"
INPUTS = {"softmax": "y", "norm": "x, w, eps", "sigmoid": "y", "clip": "x"}
DECLARED = {"x": f"x: {MATRIX}", "y": f"y: {MATRIX}", "w": "w: T[cols]", "eps": "eps: f32 = 1e-6"}
REFERENCES = {
    "softmax": "(e := np.exp(x - x.max(1, keepdims=True))) / e.sum(1, keepdims=True)",
    "norm": "x / np.sqrt((x * x).mean(1, keepdims=True) + eps) * w",
    "sigmoid": "1 / (1 + np.exp(-x))",
    "clip": "np.clip(x, 0, 2)",
}
CASES = """[
  { rows = 5, cols = [1, 2, 90] },
  { rows = 3, cols = 7, x = ["nan", "ties", "9 * rng.normal(size=shape)"] },
]"""


def write_pair(box, kernel, bug=0, reference=None, cases=CASES, forward="", backward=""):
    others = [DECLARED[name] for name in ("w", "eps") if name in INPUTS[kernel]]
    common = 'source = "k.cu"\ncompiler = "nvrtc"\nvariants = { T = ["f32", "bf16"] }\n'
    box.write("k.cu", SOURCE)
    box.write(
        "f.toml",
        f"{common}args = {[DECLARED['x'], *others, f'y: out {MATRIX}']}\n"
        'launch = { call = "clip<T>(x, x, y, cols, 0)", grid = "rows", block = 1 }\n'
        f'reference = "{reference or REFERENCES[kernel]}"\n'
        f'backward = "b"\ncases = {cases}\n{forward}',
    )
    args = [DECLARED[name] for name in INPUTS[kernel].split(", ")]
    call = f"{kernel}<T>({INPUTS[kernel]}, grad_y, grad_x, cols, {bug})"
    box.write(
        "b.toml",
        f"{common}args = {[*args, f'grad_y: {MATRIX}', f'grad_x: out {MATRIX}']}\n"
        f'launch = {{ call = "{call}", grid = "rows", block = 1 }}\n{backward}',
    )


def verify(box, device="cpu", *options):
    return box.json("verify", "b.toml", "--device", device, "--no-edges", *options)


def assert_passes(outcome):
    assert (outcome.code, set(outcome.statuses)) == (0, {"pass"}), outcome.out + outcome.err


@pytest.mark.parametrize("kernel", INPUTS)
def test_a_right_backward_passes(box, device, kernel):
    write_pair(box, kernel)
    assert_passes(verify(box, device))


@pytest.mark.parametrize(
    ("kernel", "bug"),
    [("softmax", 1), ("softmax", 2), ("softmax", 3), ("norm", 2), ("sigmoid", 1), ("clip", 1)],
)
def test_a_wrong_backward_fails_in_every_dtype(box, device, kernel, bug):
    write_pair(box, kernel, bug, cases="[{ rows = 5, cols = 90 }]")
    outcome = verify(box, device)
    assert set(outcome.statuses) == {"fail"}
    assert all("`grad_x` differs" in result["message"] for result in outcome.results)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "reference"),
    [("softmax", "torch.softmax(x, 1)"), ("norm", "F.rms_norm(x, (cols,), w, eps)")],
)
def test_a_forward_whose_reference_is_in_torch(box, kernel, reference):
    pytest.importorskip("torch")
    write_pair(box, kernel, reference=reference)
    assert_passes(verify(box, "cpu", "--set", "T=f32"))
    write_pair(box, kernel, 2, reference, "[{ rows = 5, cols = 90 }]")
    assert "`grad_x` differs" in verify(box, "cpu", "--set", "T=f32").results[0]["message"]


def judge_on_host(kernel, rows, cols, dtype="f32"):
    """Check a Python function in place of the backward's kernel, which has one output."""
    config = configure(backward_config().recipe, {"T": dtype}, Arch(90))
    plan = make_plan(config, {"rows": rows, "cols": cols}, CARDS["H100"])
    check_on_host(plan, kernel)


def test_a_result_that_changes_from_run_to_run_is_not_put_down_to_rounding(box):
    write_pair(box, "sigmoid")
    rng = np.random.default_rng(0)
    judge_on_host(lambda y, grad_y: grad_y * y * (1 - y), 9, 9, "bf16")
    with pytest.raises(CheckFailed, match="`grad_x` differs"):
        judge_on_host(
            lambda y, grad_y: grad_y * y * (1 - y) * rng.normal(1, 0.1, y.shape), 9, 9, "bf16"
        )


def test_any_element_of_a_tie_may_get_a_maximums_gradient(box):
    def to_the_last(x, grad_y):
        last = x.shape[1] - 1 - x[:, ::-1].argmax(1)
        return (np.arange(x.shape[1]) == last[:, None]) * grad_y.sum(1, keepdims=True)

    write_pair(box, "clip", reference="x.max(1, keepdims=True) + 0 * x")
    judge_on_host(to_the_last, 9, 50)
    with pytest.raises(CheckFailed, match="`grad_x` differs"):
        judge_on_host(lambda x, grad_y: to_the_last(-x, grad_y), 9, 50)


def test_a_forgotten_epsilon_fails_once_it_is_made_large(box):
    write_pair(box, "norm", 1, cases="[{ rows = 2, cols = 90 }]")
    results = box.json("verify", "b.toml", "--device=cpu", "--set=T=bf16", "--set=cols=90").results
    assert results[0]["status"] == "pass"
    assert results[-1]["case"]["eps"] == 0.1875 and "`grad_x` differs" in results[-1]["message"]


def test_tune_and_bench_check_a_backward(box, any_gpu):
    box.write("kbuild.toml", 'recipes = ["."]')
    timed = 'params = { UNUSED = [1, 2] }\nbench = [{ T = "bf16", rows = 4, cols = 30 }]'
    for bug, code in ((0, 0), (1, 1)):
        write_pair(box, "softmax", bug, cases="[{ rows = 2, cols = 3 }]", backward=timed)
        for command in ("bench", "tune"):
            outcome = box.run(command, "b")
            assert (outcome.code, "`grad_x` differs" in outcome.out + outcome.err) == (code, bug)


def test_an_input_that_the_backward_lacks_gets_the_forwards_data(box):
    """The mutant's derivative is right where the softmax is flat, since y is then all but 0."""
    cases = '[{ rows = 2, cols = 9 }, { rows = 2, cols = 9, x = "normal" }]'
    flat = "data = { x = 'np.full(shape, -200)' }"
    write_pair(box, "sigmoid", 1, cases="[{ rows = 2, cols = 9 }]", forward=flat)
    assert_passes(verify(box))
    write_pair(box, "sigmoid", 1, cases=cases, forward=flat)
    failure = verify(box).results[0]
    assert "after `f` with T=f32 rows=2 cols=9, with the data" in failure["message"]
    assert "x: normal" in failure["message"]
    assert box.run(*shlex.split(failure["replay"])[1:]).code == 1


def test_a_backward_that_lacks_a_scalar_must_not_depend_on_it(box):
    write_pair(box, "sigmoid", reference="1 / (1 + np.exp(-gain * x))")
    box.edit("f.toml", "'y: out", "'gain: f32 = 1.0', 'y: out")
    assert re.search("(?s)differs.*gain=0.75", verify(box).results[0]["message"])


def test_a_reference_of_the_backwards_own_is_used(box):
    write_pair(box, "sigmoid", 1, backward='reference = { grad_x = "grad_y * y" }')
    assert_passes(verify(box))


def test_what_cannot_be_differentiated_is_not_a_pass(box):
    box.write("r.py", "import numpy as np\n\ndef f(x):\n    return x - np.median(x)\n")
    write_pair(box, "clip", reference="r.py:f", cases="[{ rows = 2, cols = 3 }]")
    outcome = verify(box)
    assert (outcome.code, set(outcome.statuses)) == (3, {"not_run"})
    said = "r.py:4:5: .* cannot be differentiated: kbuild has no derivative for `median`"
    assert re.search(said, outcome.results[0]["message"])


def test_the_forwards_result_cannot_be_given_data(box):
    write_pair(box, "softmax")
    assert "`y` holds the forward's result" in verify(box, "cpu", "--set", "y=uniform").err


def test_verify_and_compile_take_a_recipes_backward_along(box):
    write_pair(box, "clip", cases="[{ rows = 2, cols = 3 }]")
    for command in (["compile"], ["verify", "--device", "cpu", "--no-edges"]):
        assert {result["recipe"] for result in box.json(*command, "f.toml").results} == {"f", "b"}
    box.edit("f.toml", "np.clip", "1 + np.clip")
    replay = box.json("verify", "f.toml", "--device", "cpu", "--no-edges").results[0]["replay"]
    assert box.json(*shlex.split(replay)[1:]).only["recipe"] == "f"


def backward_config():
    return configure(load_recipe(Path("b.toml").absolute(), Project(), SCHEDULES), {}, Arch(90))


def test_stored_verdicts_and_times_follow_the_forward(box):
    write_pair(box, "softmax", reference="r.py:f", forward='data = { x = "d.py:x" }')
    box.write("r.py", "def f(x): return x")
    box.write("d.py", "def x(): return 1")
    seen = set()
    for edit in [
        ("r.py", "", ""),
        ("r.py", "x)", "x )"),
        ("d.py", "1", "2"),
        ("f.toml", "9 *", "8 *"),
    ]:
        box.edit(*edit)
        config = backward_config()
        seen |= {verdict_key(config, "cubin"), verification_digest(config.recipe)}
    assert len(seen) == 8


def test_another_machine_needs_none_of_the_forwards_files(box, monkeypatch):
    write_pair(box, "softmax", reference="r.py:f", forward='data = { x = "d.py:x" }')
    box.write("r.py", "def f(x): return x + 1")
    box.write("d.py", "def x(): return 2")
    recipe = pickle.loads(pickle.dumps(for_other_machine(backward_config().recipe)))
    for name in ("f.toml", "r.py", "d.py"):
        Path(name).unlink()
    monkeypatch.setitem(sys.modules, "torch", None)
    plan = make_plan(configure(recipe, {}, Arch(90)), {"rows": 1, "cols": 2}, CARDS["H100"])
    assert first_inputs(plan)["y"].tolist() == [[3, 3]]


def test_pack_wants_the_backward_verified_against_todays_forward(box):
    write_pair(box, "clip", cases="[{ rows = 2, cols = 3 }]")
    pack = ("pack", "f.toml", "--name", "p", "--version", "1", "--arch", "sm_90")
    box.edit("f.toml", "np.clip(x, 0, 2)", "x * ((x > 0) & (x <= 2))")
    assert box.run("verify", "f.toml", "--device", "cpu").code == 0
    assert box.run(*pack).code == 0
    box.edit("f.toml", "x * (", "x  * (")
    assert box.run("verify", "f.toml", "--device", "cpu", "--no-backward").code == 0
    statuses = {(each["recipe"], each["status"]) for each in box.json(*pack).results}
    assert ("b", "failed") in statuses and ("f", "failed") not in statuses
