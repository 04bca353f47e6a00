"""What `verify` says besides its verdicts: coverage, warnings, waivers, printed text and mutants."""

import re
from pathlib import Path

import numpy as np
import pytest

TEMPLATE = """
    #include <cuda_fp16.h>
    {% for name in ["one", "two", "three"] %}
    __device__ int {{ name }};
    {% endfor %}
    __global__ void k(const float* x, float* y, int n, int mode) {
      __shared__ float row[64];
      const int i = threadIdx.x;
      if (mode == 1 && i >= 32) return;
      row[i] = __half2float(__float2half(1)) * x[i % n];
      __syncthreads();
      if (i < n) y[i] = row[i ^ 1];
      __syncthreads();
      if (x[0] == 12345.5f)
        atomicAdd(&one, 1);
      if (mode == 2 && i == 0) printf("n is %d\\n", n);
      while (i == 0 && *(volatile int*)&two == 5) {}
    }
    __global__ void never(float* y) { *y = 0; }
"""
RECIPE = """
    args = ["x: f32[n]", "y: out f32[n]"]
    require = ["n % 2 == 0", "n <= 32"]
    reference = { y = "x[np.arange(n) ^ 1]" }
    cases = [{ n = 8 }]
    launch = [
      { call = "k(x, y, n, MODE)", grid = 1, block = 64 },
      { call = "never(y)", grid = 1, block = 1, when = "n == 33" },
    ]
"""


def write(box, mode=0, extra=""):
    box.kernel(TEMPLATE, f"    {extra}" + RECIPE.replace("MODE", str(mode)))


def line_of(text):
    lines = Path("k.cu.j2").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def test_what_stayed_unreached_is_printed_by_the_templates_lines(box):
    write(box)
    out = box.run("verify", "k.toml", "--device", "cpu").out
    assert re.search(rf"k.cu.j2: never ran: lines {line_of('atomicAdd')}\b", out), out
    assert re.search(rf"went one way only: lines .*\b{line_of('12345.5f')}\b", out)
    assert re.search(r"k.toml:\d+: `never` was never launched", out)
    assert "never" not in box.run("verify", "k.toml", "--device", "cpu", "--set", "n=2").out


def test_a_launch_that_was_never_made_is_in_the_json(box, device):
    write(box)
    (coverage,) = box.json("verify", "k.toml", "--device", device).json["coverage"]
    assert [launch["kernel"] for launch in coverage["unreached_launches"]] == ["never"]
    assert [file["file"] for file in coverage["files"]] == (["k.cu.j2"] if device == "cpu" else [])


def test_the_lcov_file_agrees_with_the_json(box):
    write(box)
    (coverage,) = box.json("verify", "k.toml", "--coverage", "out/k.info").json["coverage"]
    (file,) = coverage["files"]
    text = Path("out/k.info").read_text()
    assert text.startswith(f"TN:k\nSF:{Path('k.cu.j2').absolute()}\n")
    assert text.endswith("end_of_record\n")
    lines = {int(line): hits for line, hits in re.findall(r"^DA:(\d+),(\d)$", text, re.M)}
    assert [line for line in lines if lines[line] == "0"] == file["unreached_lines"]
    assert (lines[line_of("row[i] =")], lines[line_of("atomicAdd")]) == ("1", "0")
    ways = re.findall(r"^BRDA:(\d+),\d+,[01],([-01])$", text, re.M)
    assert sorted(hits for line, hits in ways if int(line) == line_of("12345.5f")) == ["0", "1"]
    totals = {key: int(count) for key, count in re.findall(r"^(LF|LH|BRF|BRH):(\d+)$", text, re.M)}
    assert totals == {
        "LF": len(lines),
        "LH": file["lines_reached"],
        "BRF": len(ways),
        "BRH": sum(hits == "1" for _, hits in ways),
    }


@pytest.mark.parametrize("option", ["--mutate", "--coverage=k.info"])
def test_what_needs_the_cpu_device_is_refused_on_a_gpu(box, option):
    write(box)
    outcome = box.run("verify", "k.toml", "--device", "cuda", option)
    assert outcome.code == 2 and "need the CPU device" in outcome.err


def test_a_warning_is_shown_once_and_a_waiver_with_its_reason(box):
    write(box, mode=1)
    outcome = box.json("verify", "k.toml", "--device", "cpu")
    at = f"k.cu.j2:{line_of('__syncthreads')}"
    assert outcome.code == 0 and len(outcome.results) > 1
    assert len(re.findall(rf"^{at}:\d+: warning: ", outcome.err, re.M)) == 1
    first = outcome.json["warnings"][0]
    assert (first["finding"], first["line"]) == ("barrier", line_of("__syncthreads"))

    used = f'{{ finding = "barrier", at = "{at}", reason = "the others have left" }}'
    unused = '{ finding = "race", at = "k.cu.j2:7", reason = "gone" }'
    write(box, mode=1, extra=f"waive = [{used}, {unused}]")
    outcome = box.run("verify", "k.toml", "--device", "cpu")
    assert f"waived   k  barrier at {at}: the others have left" in outcome.out
    assert f"{at}:" not in outcome.err
    assert "warning: no case needed the waiver for race at k.cu.j2:7" in outcome.err
    for options, uses in (((), [True, False]), (("--set", "n=2"), [True, None])):
        waivers = box.json("verify", "k.toml", "--device", "cpu", *options).json["waivers"]
        assert [waiver["used"] for waiver in waivers] == uses


def test_printf_is_shown_for_the_first_case(box):
    write(box, mode=2)
    out = box.run("verify", "k.toml", "--device", "cpu").out
    assert re.findall(r"n is \d+", out) == ["n is 8"]
    for result in box.json("verify", "k.toml", "--device", "cpu").results:
        assert result["printed"] == f"n is {result['case']['n']}\n"


def test_a_dump_has_the_failing_case(box, device):
    write(box)
    box.edit("k.toml", '^ 1]"', '^ 1] + (n == 2)"')
    outcome = box.run("verify", "k.toml", "--device", device, "--dump", "out/k.npz")
    assert outcome.code == 1 and re.search(r"written +out/k.npz, with k .* n=2\n", outcome.out)
    arrays = np.load("out/k.npz")
    assert np.array_equal(arrays["got.y"], arrays["input.x"][::-1])
    assert np.allclose(arrays["wanted.y"], arrays["got.y"] + 1)


def test_mutants_show_a_needless_barrier_and_code_that_no_case_reaches(box):
    write(box)
    box.edit("k.toml", "n <= 32", "n <= 64")
    box.run("verify", "k.toml", "--device", "cpu")
    verdicts = {path: path.read_bytes() for path in box.cache.glob("v1/verdicts/**/*.json")}
    outcome = box.json("verify", "k.toml", "--mutate")
    (result,) = outcome.json["mutation"]
    assert outcome.code == 0 and result["mutants"] == result["possible"]
    assert result["caught"] == result["mutants"] - len(result["survivors"]) > 5
    survivors = {(each["line"], each["kind"]): each["reached"] for each in result["survivors"]}
    needed = line_of("__syncthreads")
    assert (needed, "dropped barrier") not in survivors
    assert survivors[needed + 2, "dropped barrier"] is True
    assert survivors[line_of("void never"), "shifted offset"] is False
    assert (line_of("y[i] ="), "shifted offset") not in survivors
    assert {p: p.read_bytes() for p in box.cache.glob("v1/verdicts/**/*.json")} == verdicts


def test_a_sample_of_mutants_is_bounded_and_a_failing_kernel_has_none(box):
    write(box)
    out = box.run("verify", "k.toml", "--mutate", "--mutants", 2, "--no-edges").out
    assert re.search(r"mutants +k sm_90  \d of 2 caught \(\d+%\), in a sample from \d+", out)
    box.edit("k.toml", " ^ 1]", "]")
    outcome = box.json("verify", "k.toml", "--mutate", "--no-edges")
    assert (outcome.code, outcome.json["mutation"]) == (1, [])
