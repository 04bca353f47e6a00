"""The CPU device against a real GPU's recorded answers; and, on a GPU, those answers again."""

import json
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest
from recorded import programs
from recorded.forms import FAMILIES
from recorded.matrices import run_matrices
from recorded.operands import FLOATS, bits_of, operand
from recorded.reductions import run_plain_reductions, run_tensor_reductions

from kbuild.device.emulator import kernel_code
from kbuild.device.worker import DeviceWorker
from kbuild.measure.verify.data import make_inputs


@pytest.fixture
def remote(box, device):
    with closing(DeviceWorker.first(device)) as remote:
        if (card := remote.info().target) and card.arch.number != 90:
            pytest.skip("the answers are a Hopper GPU's")
        yield remote


def floats(bits, kind):
    with np.errstate(all="ignore"):
        return bits.astype(f"u{bits_of(kind) // 8}").view(FLOATS[kind]).astype(np.float64)


def disagreements(form, got, wanted):
    """Where the bits differ, other than in ways that PTX leaves open."""
    differs, kind = got != wanted, form.results[0]
    if kind == "f64":  # which NaN's payload survives is not specified
        differs &= ~(np.isnan(floats(got, kind)) & np.isnan(floats(wanted, kind)))
    if form.relative or form.absolute:
        ours, theirs, info = floats(got, kind), floats(wanted, kind), ml_dtypes.finfo(FLOATS[kind])
        # The CPU device rounds the true value, so it may be half a unit from it as well.
        with np.errstate(all="ignore"):
            allowed = np.maximum(form.absolute, form.relative * np.abs(ours))
            allowed += np.maximum(
                float(info.eps) / 2 * np.abs(ours), float(info.smallest_subnormal)
            )
            differs &= ~(np.isfinite(ours) & (np.abs(ours - theirs) <= allowed))
    if form.domain:
        differs &= ~(np.abs(floats(operand(kind, 0), kind)) > form.domain)
    return np.argwhere(differs)


def optimise_every_kernel(device):
    kernel_code._EXECUTIONS_TO_REPAY = 0


@pytest.mark.parametrize("family", FAMILIES)
def test_instructions(box, remote, family):
    assert_recorded_results(family, programs.run_family(remote, family, box.folder))
    if remote.kind == "cpu":
        remote.call(optimise_every_kernel)
        assert_recorded_results(family, programs.run_family(remote, family, box.folder))


def assert_recorded_results(family, results):
    answers, wrong = np.load(programs.ANSWERS), []
    for form in FAMILIES[family]:
        got, wanted = results[form.name], answers[form.name]
        if len(places := disagreements(form, got, wanted)):
            row, thread = places[0]
            sources = ", ".join(
                hex(operand(kind, i)[thread]) for i, kind in enumerate(form.sources[:4])
            )
            wrong.append(
                f"{form.name}({sources}): {got[row, thread]:#x}, not {wanted[row, thread]:#x}; {len(places)} differ"
            )
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("form", programs.WGMMA_FORMS)
def test_wgmma(remote, form):
    answers, results = np.load(programs.ANSWERS), programs.run_wgmma(remote, form)
    assert list(results) == [key for key in answers if key.startswith(f"wgmma {form} ")]
    assert [k for k, sums in results.items() if (programs.digest(sums) != answers[k]).any()] == []


@pytest.mark.parametrize("run", [run_matrices, run_plain_reductions, run_tensor_reductions])
def test_instructions_that_work_on_tiles(box, remote, run):
    answers, results = np.load(programs.ANSWERS), run(remote, box.folder)
    assert all(result.any() for result in results.values())
    assert [k for k, found in results.items() if (programs.digest(found) != answers[k]).any()] == []


@pytest.mark.parametrize("recipe", programs.SHIPPED)
def test_shipped_recipes_give_the_same_results(remote, recipe):
    answers = np.load(programs.ANSWERS)
    for key, found in programs.run_shipped(remote, recipe).items():
        if found.dtype == np.uint8:
            assert (found == answers[key]).all(), key
        else:  # an approximate instruction may tip a 16-bit result over to its neighbour
            relative = 2**-20 if " f32 " in key else 2**-7
            np.testing.assert_allclose(found, answers[key], relative, 1e-37, err_msg=key)


def totals(device, program):
    with device.open(program) as session:
        for name, array in make_inputs(program.plan, 0, "normal").items():
            session.write(name, array)
        places = session.count(60, 0).values()
    return {key: sum(counts[key] for counts in places) for key in ("sectors", "bank_conflicts")}


def test_counts_agree_with_nsight_compute(box):
    with closing(DeviceWorker.first("cpu")) as remote:
        counted = {
            name: remote.call(totals, program) for name, program in programs.profiled().items()
        }
    profile = json.loads(programs.PROFILE.read_text())["counts"]
    assert {name: c["sectors"] for name, c in counted.items()} == {
        name: c["sectors"] for name, c in profile.items()
    }
    # With many warps, the hardware's counter also has conflicts between them, which vary by run.
    alone = [name for name in profile if name.startswith("mode=")]
    assert [counted[name]["bank_conflicts"] for name in alone] == [
        profile[name]["bank_conflicts"] for name in alone
    ]
