import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import KBUILD, ROOT

from kbuild.hardware.detect import gpu_present

SHIPPED = sorted(path.stem for path in (ROOT / "recipes").glob("*.toml"))
FOR_HOPPER = ["gemm", "gemm_bf16", "gemm_fp8", "gemm_int4", "gemm_swiglu"]
FOR_HOPPER += ["attention", "attention_softcap", "attention_window"]


def test_list_shows_the_project_and_then_what_is_shipped(box):
    box.examples()
    box.write("kbuild.toml", "")
    listed = box.json("list").results
    own = ["dot", "row_max", "saxpy", "scale_rows"]
    assert [r["recipe"] for r in listed] == own + [name for name in SHIPPED if name not in own]
    assert listed[1]["variants"] == {"T": ["f32", "f16", "bf16"]}


@pytest.mark.own_cache
def test_the_project_file_gives_folders_architectures_cache_and_flags(box, monkeypatch):
    monkeypatch.delenv("KBUILD_CACHE_DIR")
    box.write(
        "kbuild.toml",
        """
        recipes = ["kernels"]
        templates = ["cuda"]
        arch = ["sm_80", "sm_90a"]
        cache = "out"
        flags = ["-DWANTED=3"]
        """,
    )
    box.write("cuda/k.cu.j2", "__global__ void k(float* x) { *x = WANTED; }")
    box.write(
        "kernels/k.toml",
        'name = "three"\nsource = "k.cu.j2"\nargs = ["x: out f32[1]"]\nlaunch = {grid = 1, block = 1}',
    )
    monkeypatch.chdir("cuda")
    results = box.json("compile").results
    assert [(r["recipe"], r["arch"], r["status"]) for r in results] == [
        ("three", "sm_80", "built"),
        ("three", "sm_90a", "built"),
    ]
    assert Path(results[0]["cubin"]).is_relative_to(box.folder / "out")
    assert box.json("compile", "three", "--target", "H200").only["arch"] == "sm_90a"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["compile"], "there is no kbuild.toml here or above"),
        (["compile", "rowmax"], "did you mean `row_max`?"),
        (["compile", "missing.toml"], "there is no file `missing.toml`"),
        (["compile", "row_max", "--set", "T=f64"], "has no variant T=f64"),
        (["compile", "row_max", "--set", "col=3"], "did you mean `cols`?"),
        (["compile", "row_max", "--set", "T"], "--set takes NAME=VALUE"),
        (["compile", "saxpy", "--set", "BLOCK=1.5"], "takes values like 256"),
        (["compile", "row_max", "--arch", "hopper"], "is not an architecture"),
        (["plan", "row_max", "--target", "H101"], "did you mean `H100`?"),
        (["compile", "--no-such-option"], "--no-such-option"),
    ],
)
def test_bad_usage_exits_2_and_still_prints_one_object(box, arguments, said):
    outcome = box.json(*arguments)
    assert (outcome.code, outcome.json["schema"], outcome.json["ok"]) == (2, 1, False)
    assert said in outcome.err


@pytest.mark.own_cache
def test_one_bad_recipe_does_not_stop_the_others(box):
    box.examples()
    box.write("bad.toml", "args = 3")
    outcome = box.json("compile", "bad.toml", "dot.toml")
    assert (outcome.code, outcome.statuses) == (2, ["built"])


def test_compile_json_has_the_keys_of_the_contract(box):
    box.examples()
    outcome = box.json("compile", "dot.toml", "--set", "BLOCK=128", "--out", "dist")
    assert (outcome.code, outcome.json["ok"], outcome.err) == (0, True, "")
    result = outcome.only
    assert (result["variants"], result["params"]) == ({}, {"BLOCK": 128, "PER_SM": 4, "MERGE": 128})
    assert Path(result["cubin"]).parent == box.folder / "dist"
    assert Path(result["cubin"]).read_bytes().startswith(b"\x7fELF")
    assert [
        (k["name"], k["shared_bytes"], k["spill_bytes"], k["stack_bytes"])
        for k in result["kernels"]
    ] == [
        ("demo::partial<128>", 512, 0, 0),
        ("demo::merge", 512, 0, 0),
    ]
    assert all(4 < kernel["registers"] <= 64 for kernel in result["kernels"])


def test_plan_shows_values_buffers_and_launches(box):
    box.examples()
    assert box.run("plan", "dot.toml", "--set", "n=10**6", "--target", "A100").out == (
        "dot BLOCK=256 PER_SM=4 MERGE=128 sm_80 on A100: n=1000000\n"
        "  values\n"
        "    BLOCK       256\n"
        "    PER_SM      4\n"
        "    MERGE       128\n"
        "    n           1000000\n"
        "    target.sms  108\n"
        "    splits      432\n"
        "  buffers\n"
        "    x      in        f32[1000000]  3.815 MiB\n"
        "    y      in        f32[1000000]  3.815 MiB\n"
        "    total  out       f32[1]        4 B\n"
        "    parts  scratch   f32[432]      1.688 KiB\n"
        "  launches\n"
        "    demo::partial<256>(x, y, parts, 1000000)\n"
        "      grid (432, 1, 1), block (256, 1, 1), smem 0\n"
        "    demo::merge(parts, total, 432)\n"
        "      grid (1, 1, 1), block (128, 1, 1), smem 0\n"
    )


def test_render_prints_the_cuda(box):
    box.examples()
    assert "sum = block_sum<64>(sum);" in box.run("render", "dot.toml", "--set", "MERGE=64").out
    assert (
        box.run("render", "saxpy.toml").out == "#define BLOCK 256\n" + Path("saxpy.cu").read_text()
    )


@pytest.mark.own_cache
def test_a_terminal_gets_a_progress_bar(box):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm"}
    subprocess.run(
        [*KBUILD, "compile", "saxpy"],
        stderr=theirs,
        stdout=subprocess.DEVNULL,
        env=environment,
        check=True,
    )
    os.close(theirs)  # If nothing was written, the read then fails instead of waiting.
    assert b"compiling" in os.read(ours, 4096)


@pytest.mark.skipif(gpu_present(), reason="this machine has a GPU")
@pytest.mark.parametrize("command", ["verify", "bench"])
def test_a_missing_gpu_is_never_a_pass(box, command):
    outcome = box.json(command, "saxpy", "--device", "cuda")
    assert (outcome.code, outcome.json["ok"], set(outcome.statuses)) == (3, False, {"not_run"})
    assert "no NVIDIA GPU" in outcome.err


def test_doctor_says_what_is_missing_and_how_to_get_it(box, monkeypatch):
    monkeypatch.setenv("NVCC_CCBIN", "no-such-compiler")
    findings = {f["name"]: f for f in box.json("doctor").json["findings"]}
    assert (findings["nvrtc"]["status"], findings["nvcc"]["status"]) == ("found", "missing")
    assert "install g++" in findings["nvcc"]["fix"]
    assert findings["gpu"]["status"] == ("found" if gpu_present() else "missing")


def test_a_cached_compile_starts_no_process_and_loads_no_compiler(box):
    box.examples()
    assert box.run("compile", ".").code == 0
    script = (
        "import sys\n"
        "def refuse(event, args):\n"
        "    if event in ('subprocess.Popen', 'os.exec', 'os.fork', 'os.posix_spawn', 'os.system'):\n"
        "        sys.exit('started ' + str(args))\n"
        "sys.addaudithook(refuse)\n"
        "from kbuild.cli import main\n"
        "try:\n    main()\n"
        "finally:\n"
        "    assert 'nvrtc.so' not in open('/proc/self/maps').read()\n"
        "    assert not {'numpy', 'jinja2'} & set(sys.modules)\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "compile", ".", "--arch", "sm_90"],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr, done.stdout.splitlines()[-1]) == (0, "", "7 cached")


@pytest.mark.own_cache
@pytest.mark.parametrize(("arch", "dtype"), [("sm_80", "f16"), ("sm_120", "bf16")])
def test_shipped_recipes_compile_within_budget_and_without_warnings(box, arch, dtype):
    """Those with no budget are made of the same headers as softmax, so one dtype of each will do."""
    os.chdir(ROOT)
    texts = {name: (ROOT / f"recipes/{name}.toml").read_text() for name in SHIPPED}
    fused = [name for name, text in texts.items() if "[compute]" in text and "budget" not in text]
    others = sorted(set(SHIPPED) - {*fused, *FOR_HOPPER})
    for names, options in ((others, []), (fused, [f"--set=T={dtype}"])):
        outcome = box.json("compile", *names, *options, "--arch", arch)
        assert (outcome.code, set(outcome.statuses), outcome.err) == (0, {"built"}, "")
        assert {result["recipe"] for result in outcome.results} >= set(names)


def test_a_project_leaves_out_a_recipe_that_is_for_another_chip(box):
    box.write("kbuild.toml", 'recipes = ["."]')
    box.kernel(
        "__global__ void k(float* x) {}", 'args = ["x: f32[1]"]\nlaunch = { grid = 1, block = 1 }'
    )
    box.write("hopper.toml", 'extends = "k.toml"\narch = "sm_90a"')
    outcome = box.json("compile", "--arch", "sm_80")
    assert [result["recipe"] for result in outcome.results] == ["k"]
    assert outcome.err == "note: `hopper` is left out, because it is only for sm_90a\n"


def test_among_several_recipes_one_for_a_single_chip_keeps_to_it(box):
    planned = box.json("plan", "saxpy", "gemm_bf16", "--arch", "sm_80,sm_90").results
    assert [result["arch"] for result in planned] == ["sm_80", "sm_90", "sm_90a"]
