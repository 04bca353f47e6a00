"""Right kernels pass, and wrong ones fail for the right reason. Each recipe's first line says why."""

import pytest
import release
from conftest import ROOT

SAMPLES = ROOT / "tests/verdicts"
REASONS = {
    "absent_lane": "absent_lane.cu:6:5: error: in `four`, thread (0, 0, 0) of block (0, 0, 0) shuffles from lane 16",
    "cluster_fence": "no fence and atomic orders the two accesses",
    "launch_never_reached": "executes `trap`",
    "noncoherent_load": "with a non-coherent load",
    "offset_in_32_bits": "computes an offset that wraps in 32 bits",
    "overlap_without_wait": "which the launch ahead may still be writing",
    "reference_all_nan": "so nothing could be compared",
    "softmax_overflows": "every wrong value is NaN",
    "ticket_without_acquire": "that is released, but this side has",
    "ticket_without_barrier": "in a race with a write",
    "truncation": "as if it were rounded toward zero",
    "wgmma_register": "changes its registers of A",
}


def failures(outcome):
    """Return the first message of each recipe, or None if all its cases passed."""
    found = dict.fromkeys(result["recipe"] for result in outcome.results)
    for result in reversed(outcome.results):
        if result["status"] != "pass":
            found[result["recipe"]] = result["message"]
    return found


@pytest.mark.slow
def test_the_right_kernels_pass(box, device):
    outcome = box.json("verify", SAMPLES / "right", "--device", device)
    assert failures(outcome) == {path.stem: None for path in SAMPLES.glob("right/*.toml")}
    if device == "cpu":
        assert "early_return.cu:7:3: warning" in outcome.err


@pytest.mark.slow
def test_the_wrong_kernels_fail(box):
    found = failures(box.json("verify", SAMPLES / "wrong", "--device", "cpu"))
    assert found.keys() == REASONS.keys()
    assert {name: said for name, said in found.items() if REASONS[name] not in (said or "")} == {}
    for file in SAMPLES.glob("wrong/wgmma_register.*"):
        box.write(file.name, file.read_text().replace("BUG = [2]", "BUG = [0]"))
    assert box.run("verify", "wgmma_register.toml", "--no-edges", "--device", "cpu").code == 0


def test_a_softmax_whose_maximum_starts_at_zero_fails(box):
    box.write("softmax.cu.j2", (ROOT / "templates/softmax.cu.j2").read_text())
    box.edit("softmax.cu.j2", "float max = lowest;", "float max = 0;")
    box.write("softmax.toml", (release.PROJECT / "recipes/softmax.toml").read_text())
    case = ("--set=T=f32", "--set=rows=37", "--set=cols=7")
    outcome = box.json("verify", "softmax.toml", *case, "--device", "cpu")
    assert "a large negative mean" in failures(outcome)["softmax"]
