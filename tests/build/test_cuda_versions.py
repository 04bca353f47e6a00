"""`cuda = 12`: which tools it chooses, and which driver the package then needs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from tunable import RECIPE, SOURCE

from kbuild.base.errors import CannotRun
from kbuild.build.cache.store import Cache
from kbuild.build.toolchain import find_compiler
from kbuild.build.toolchain.locate import find_program
from kbuild.build.toolchain.sass import find_disassembler
from kbuild.runtime.driver_version import too_old


@pytest.fixture
def cuda_12(box):
    try:
        return find_compiler("nvrtc", Cache(box.cache).memo, 12)
    except CannotRun:
        pytest.skip("no CUDA 12: install the cuda12 extra")


def manifest_of(outcome):
    return json.loads(Path(outcome.json["library"], "manifest.json").read_text())


def script(box, name, text):
    box.write(name, f"#!/bin/sh\n{text}\n").chmod(0o755)


def test_a_package_is_verified_and_packed_with_the_cuda_that_is_asked_for(
    box, cuda_12, monkeypatch
):
    box.kernel(SOURCE, RECIPE)
    box.write("kbuild.toml", "cuda = 12")
    assert box.run("verify", "--device", "cpu").code == 0
    manifest = manifest_of(box.json("pack"))
    (artifact,) = manifest["artifacts"]
    assert manifest["driver"] == artifact["driver"]["cubin"] == {"release": 525, "cuda": "12.0"}
    for tool in ("nvrtc", "ptxas"):
        assert artifact["compiler"][tool].startswith("V12.")
    assert artifact["compiler"]["nvrtc"].startswith(f"V{artifact['driver']['ptx']['cuda']}.")

    monkeypatch.setenv("KBUILD_CUDA", "13")
    refused = box.json("pack", "--version", "2")
    assert refused.code == 1 and "has not been verified" in refused.err
    manifest = manifest_of(box.json("pack", "--version", "2", "--allow-unverified"))
    assert manifest["driver"] == {"release": 580, "cuda": "13.0"}


def test_the_engines_of_the_shipped_recipes_build_with_cuda_12(box, cuda_12, monkeypatch):
    monkeypatch.setenv("KBUILD_CUDA", "12")
    recipes = ("row_max", "softmax", "gemm_bf16", "--set", "T=bf16", "--set", "EPILOGUE=none")
    outcome = box.json("compile", *recipes, "--no-lock")
    assert outcome.code == 0, outcome.err
    for result in outcome.results:
        assert "release 12." in Path(result["cubin"]).with_name("kernel.ptx").read_text()


def test_a_package_of_two_major_versions_is_warned_of(box, cuda_12):
    for name, project in (("old", "cuda = 12"), ("new", "")):
        box.write(f"{name}/kbuild.toml", project)
        box.write(f"{name}/k.cu.j2", SOURCE)
        box.write(f"{name}/{name}.toml", f'source = "k.cu.j2"\n{RECIPE}')
    outcome = box.json("pack", "./old", "./new", "--version", "1", "--allow-unverified")
    assert "`old` was built with CUDA 12 and `new` with CUDA 13" in outcome.err
    assert manifest_of(outcome)["driver"]["release"] == 580


def test_nvrtc_is_the_one_in_the_key_whichever_the_process_has_loaded(box, cuda_12):
    box.kernel(SOURCE, RECIPE)
    program = (
        f"import ctypes; ctypes.CDLL({str(cuda_12.path)!r}, ctypes.RTLD_GLOBAL)\n"
        "from kbuild.cli import main; main()"
    )
    command = [sys.executable, "-c", program, "compile", "k.toml", "--cache-dir", "new", "--json"]
    (result,) = json.loads(subprocess.run(command, capture_output=True).stdout)["results"]
    entry = Path(result["cubin"]).parent
    version = json.loads((entry / "manifest.json").read_text())["inputs"]["versions"]["nvrtc"]
    assert version.startswith("V13.")
    assert version.partition(";")[0] in (entry / "kernel.ptx").read_text()


def test_an_nvcc_of_another_major_version_is_passed_over(box, monkeypatch):
    memo = Cache(box.cache).memo
    expected = find_compiler("nvcc", memo, 13).path
    script(box, "old/bin/nvcc", "echo V11.8.89")
    monkeypatch.setenv("CUDA_HOME", str(box.folder / "old"))
    assert find_program("nvcc") == box.folder / "old/bin/nvcc"
    assert find_compiler("nvcc", memo, 13).path == expected


@pytest.mark.parametrize("old", ["echo V11.8.89", "exit 1"])
def test_an_old_or_broken_nvdisasm_is_passed_over(box, monkeypatch, old):
    expected = find_disassembler()
    script(box, "old/bin/nvdisasm", old)
    monkeypatch.setenv("CUDA_HOME", str(box.folder / "old"))
    assert find_program("nvdisasm") == box.folder / "old/bin/nvdisasm"
    assert find_disassembler() == expected


@pytest.mark.parametrize(("compiler", "fix"), [("nvrtc", "`cuda12` extra"), ("nvcc", "CUDA_HOME")])
def test_cuda_13_never_stands_in_for_a_missing_12(box, monkeypatch, compiler, fix):
    home = find_compiler("nvcc", Cache(box.cache).memo, 13).ptxas.parent.parent
    monkeypatch.setattr("kbuild.build.toolchain.locate.cuda_roots", lambda major: [home])
    monkeypatch.setattr("os.get_exec_path", lambda env=None: [str(home / "bin")])
    monkeypatch.setenv("CUDA_HOME", str(home))
    box.kernel(SOURCE, RECIPE)
    box.write("kbuild.toml", "cuda = 12")
    outcome = box.run("compile", "--compiler", compiler)
    assert outcome.code == 3 and "of CUDA 12 was not found" in outcome.err and fix in outcome.err


def test_a_ptxas_older_than_nvrtc_is_refused_with_both_versions(box, monkeypatch):
    library = find_compiler("nvrtc", Cache(box.cache).memo).path
    script(box, "toolkit/bin/ptxas", "echo V12.9.86")
    (box.folder / "toolkit/lib").symlink_to(library.parent)
    monkeypatch.setenv("CUDA_HOME", str(box.folder / "toolkit"))
    box.kernel(SOURCE, RECIPE)
    outcome = box.run("compile", "k.toml")
    assert outcome.code == 3 and "(V12.9.86) is too old for the PTX of" in outcome.err


def test_nvcc_tells_cccl_to_accept_runtime_headers_of_another_minor_version(box):
    source = """
        #ifndef CCCL_DISABLE_CTK_COMPATIBILITY_CHECK
        #error CCCL would refuse the headers of torch beside a later nvcc
        #endif
    """
    box.kernel(source + SOURCE, RECIPE)
    outcome = box.run("compile", "k.toml", "--compiler", "nvcc")
    assert outcome.code == 0, outcome.err


@pytest.mark.parametrize("value", ["11", "12.8", "true", "[12]"])
def test_a_version_that_kbuild_does_not_use_is_refused(box, monkeypatch, value):
    box.kernel(SOURCE, RECIPE)
    monkeypatch.setenv("KBUILD_CUDA", value)
    from_environment = box.run("compile", "k.toml")
    box.write("kbuild.toml", f"cuda = {value}")
    from_file = box.run("compile")
    for outcome, place in ((from_environment, "KBUILD_CUDA="), (from_file, "kbuild.toml:1:8")):
        assert outcome.code == 2 and place in outcome.err and "write 12 or 13" in outcome.err


@pytest.mark.parametrize(("cuda", "status"), [(12, "found"), (13, "missing")])
def test_doctor_judges_the_driver_by_the_project_s_cuda(box, monkeypatch, cuda, status):
    monkeypatch.setattr("kbuild.deliver.doctor.driver.ask", lambda *_: 12020)
    monkeypatch.setattr("kbuild.deliver.doctor._gpu", lambda: "")
    box.write("kbuild.toml", f"cuda = {cuda}")
    (finding,) = [f for f in box.json("doctor").json["findings"] if f["name"] == "driver"]
    assert finding["status"] == status
    assert ("580 or later, or set cuda = 12" in finding["fix"]) == (cuda == 13)


@pytest.mark.parametrize(
    ("needed", "found", "said"),
    [
        (12000, 11080, "driver 525 or later (CUDA 12.0), and this driver supports CUDA 11.8"),
        (13000, 12040, "driver 580 or later (CUDA 13.0), and this driver supports CUDA 12.4"),
        (13000, 12040, "build it with `cuda = 12`"),
        (12080, 12020, "build it for this GPU's architecture"),
        (13990, 13000, "a later NVIDIA driver (CUDA 13.99)"),
    ],
)
def test_an_old_driver_is_told_which_release_it_needs(needed, found, said):
    assert said in too_old("kernels", needed, found)
