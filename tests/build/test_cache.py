import errno
import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from conftest import KBUILD

from kbuild.build.toolchain.locate import find_program

pytestmark = pytest.mark.own_cache

RECIPE = 'args = ["x: out f32[1]"]\nlaunch = { grid = 1, block = 1 }\ninclude = ["../lib"]\n'
SOURCE = """
    #include <cuda_fp16.h>
    #include <outer.cuh>
    static __device__ int counter;
    namespace { __global__ void k(float* x) { x[0] = __half2float(__float2half(value(x[1]))) + counter++; } }
"""
compilers = pytest.mark.parametrize(
    "compiler", ["nvrtc", "nvcc", pytest.param("pycuda", marks=pytest.mark.gpu)]
)


@pytest.fixture
def project(box):
    """A recipe whose source reaches a header through another, by way of `..`."""
    box.write("p/lib/outer.cuh", '#pragma once\n#include "../deep/inner.cuh"\n')
    box.write(
        "p/deep/inner.cuh",
        "#pragma once\nstatic __device__ __noinline__ float value(float x) { return x * 1 + __FILE__[(int)x]; }\n",
    )
    box.write("p/src/k.cu.j2", SOURCE)
    box.write("p/src/k.toml", 'source = "k.cu.j2"\n' + RECIPE)
    return box


def compile_k(box, *options, folder="p"):
    outcome = box.json("compile", f"{folder}/src/k.toml", "--explain", *options)
    assert outcome.code == 0, outcome.err
    return outcome.only


def files_of(result):
    return {path.name: path.read_bytes() for path in Path(result["cubin"]).parent.iterdir()}


def test_an_entry_holds_the_source_ptx_cubin_and_manifest(project):
    result = compile_k(project)
    files = files_of(result)
    assert sorted(files) == ["kernel.cubin", "kernel.ptx", "manifest.json", "source.cu"]
    manifest = json.loads(files["manifest.json"])
    assert [manifest[key] for key in ("format", "recipe", "version", "key")] == [
        1,
        "k",
        "0.0.0",
        result["key"],
    ]
    assert [command[0] for command in manifest["commands"]] == ["nvrtc", "ptxas"]
    assert manifest["kernels"][0]["registers"] == result["kernels"][0]["registers"]
    Path("kernel.ptx").write_bytes(files["kernel.ptx"])
    subprocess.run(
        [find_program("ptxas"), *manifest["commands"][1][1:]], check=True, capture_output=True
    )
    assert Path("kernel.cubin").read_bytes() == files["kernel.cubin"]


@compilers
def test_a_nested_header_changes_but_keeps_its_size_and_mtime(project, compiler):
    before = compile_k(project, "--compiler", compiler)
    inner = Path("p/deep/inner.cuh")
    stamp = inner.stat()
    project.edit(inner, "x * 1", "x * 3")
    os.utime(inner, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    after = compile_k(project, "--compiler", compiler)
    assert (after["status"], after["miss"]) == ("built", ["p/deep/inner.cuh changed"])
    assert files_of(after)["kernel.cubin"] != files_of(before)["kernel.cubin"]


@pytest.mark.parametrize(
    "include",
    [
        '#define NAME "h.cuh"\n#include NAME',
        '/* note */ # /* why */ include \\\n "h.cuh"',
        '#if __has_include("h.cuh")\n#include "h.cuh"\n#endif',
        '#include "{folder}/h.cuh"',
    ],
)
def test_a_header_counts_however_it_is_named(box, include):
    box.write("h.cuh", "#define VALUE 1\n")
    box.kernel(
        include.format(folder=box.folder) + "\n__global__ void k(float* x) { *x = VALUE; }",
        RECIPE.rpartition("include")[0],
    )
    before = box.json("compile", "k.toml").only
    box.write("h.cuh", "#define VALUE 2\n")
    after = box.json("compile", "k.toml").only
    assert files_of(after)["kernel.cubin"] != files_of(before)["kernel.cubin"]


def stored_number(result):
    return re.findall(r"0f[0-9A-F]{8}|\b1[01]\d{8}\b", Path(result["cubin"]).with_suffix(".ptx").read_text())  # fmt: skip


def assert_follows(box, header, *options):
    """The kernel stores NUMBER, which `header` must be what defines."""
    for number, bits in ((3, 0x40400000), (5, 0x40A00000)):
        box.write(header, f"#pragma once\n#define NUMBER {number}\n")
        (stored,) = stored_number(compile_k(box, *options))
        assert stored in (str(bits), f"0f{bits:08X}")


KERNEL = "\n__global__ void k(float* x) { *x = NUMBER; }\n"


@pytest.mark.parametrize(
    ("flag", "source"),
    [
        ('-DCONFIG="{0}/far/config.h"', "#include CONFIG"),
        ("-DCONFIG=<{0}/far/config.h>", "#include CONFIG"),
        ("-DFOLDER={0}/far", "#define S(x) #x\n#define T(x) S(x)\n#include T(FOLDER/config.h)"),
        ("-DUNUSED", '#define CONFIG \\\n "{0}/far/config.h"\n#include CONFIG'),
        ('-DCONFIG="../../far/config.h"', "#include CONFIG"),
    ],
)
def test_a_header_that_a_macro_names_counts_wherever_it_is(project, flag, source):
    project.write("p/src/k.cu.j2", source.format(project.folder) + KERNEL)
    project.edit(
        "p/src/k.toml", "include =", f"flags = ['{flag.format(project.folder)}']\ninclude ="
    )
    assert_follows(project, "far/config.h")


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
@pytest.mark.parametrize(("link", "name"), [("p/lib", "api.h"), ("p/lib/vendor", "vendor/api.h")])
def test_two_dots_lead_out_of_a_linked_folder_as_they_do_for_gcc(project, compiler, link, name):
    project.write("library/include/api.h", '#pragma once\n#include "../common.h"\n')
    shutil.rmtree(link, ignore_errors=True)
    Path(link).symlink_to(project.folder / "library/include")
    project.write(Path(link).parent / "common.h", "#define NUMBER 7\n")
    project.write("p/src/k.cu.j2", f"#include <{name}>" + KERNEL)
    assert_follows(project, "library/common.h", "--compiler", compiler)


@pytest.mark.parametrize(
    "flag",
    ["-Xptxas=--options-file=F", "-Xptxas -O2,-optf,F", "--ptxas-options=-optf=F", "-optf F"],
)
def test_flags_in_a_file_are_refused(project, flag):
    project.edit("p/src/k.toml", "include =", f"flags = ['{flag}']\ninclude =")
    outcome = project.run("compile", "p/src/k.toml")
    assert outcome.code == 2 and "list its flags instead" in outcome.err


def test_a_new_header_that_hides_another_is_noticed(project):
    project.edit("p/src/k.cu.j2", "<outer.cuh>", '"outer.cuh"')
    compile_k(project)
    project.write("p/src/outer.cuh", "__device__ float value(float) { return 7; }\n")
    assert "p/src/outer.cuh is newly reached" in compile_k(project)["miss"]


@compilers
def test_one_header_by_two_routes_is_included_once(project, compiler):
    project.edit("p/src/k.cu.j2", "static", '#include "../deep/inner.cuh"\nstatic')
    assert compile_k(project, "--compiler", compiler)["status"] == "built"


def test_another_compiler_version_is_another_key(project, monkeypatch):
    real = find_program("nvcc")
    before = compile_k(project, "--compiler", "nvcc")
    wrapper = project.write(
        "bin/nvcc", f'#!/bin/sh\n[ "$1" = --version ] && echo V13.0.1 && exit\nexec "{real}" "$@"\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(project.folder))
    first = compile_k(project, "--compiler", "nvcc")
    project.edit(wrapper, "V13.0.1", "V13.0.2")
    second = compile_k(project, "--compiler", "nvcc")
    assert len({before["key"], first["key"], second["key"]}) == 3
    assert second["miss"] == ["the version of nvcc changed from `V13.0.1` to `V13.0.2`"]


@pytest.mark.parametrize(
    ("compiler", "variable", "text"),
    [
        ("nvrtc", "KBUILD_FLAGS", "-DEXTRA=2"),
        ("nvcc", "NVCC_APPEND_FLAGS", "-DEXTRA=2"),
        ("nvcc", "NVCC_PREPEND_FLAGS", "-include extra/extra.h"),
        ("nvcc", "CPATH", "extra"),
    ],
)
def test_flags_from_the_environment_take_effect_and_change_the_key(
    project, monkeypatch, compiler, variable, text
):
    project.write("extra/extra.h", "#define EXTRA 2\n")
    optional = "#if __has_include(<extra.h>)\n#include <extra.h>\n#endif\n#ifndef EXTRA\n#define EXTRA 1\n#endif\n"
    project.edit("p/deep/inner.cuh", "static", optional + "static")
    project.edit("p/deep/inner.cuh", "x * 1", "x * EXTRA")
    before = compile_k(project, "--compiler", compiler)
    monkeypatch.setenv(variable, text)
    after = compile_k(project, "--compiler", compiler)
    assert files_of(after)["kernel.cubin"] != files_of(before)["kernel.cubin"]


@compilers
def test_two_folders_give_equal_bytes_whatever_their_names(project, monkeypatch, compiler):
    odd = "a b, 'c' \"d\" $(e) \u00e9\u4e2d"
    shutil.copytree("p", odd)
    first = compile_k(project, "--compiler", compiler)
    Path(odd, "tmp dir").mkdir()
    monkeypatch.setenv("TMPDIR", str(project.folder / "p"))
    second = compile_k(project, "--compiler", compiler, "--cache-dir", f"{odd}/cache", folder=odd)
    assert (second["status"], files_of(second)) == ("built", files_of(first))
    assert not any(
        part in data
        for data in files_of(first).values()
        for part in (b"/tmp", b"site-packages", b"/usr/")
    )


@compilers
def test_odd_names_inside_the_project_work(project, compiler):
    odd = "a b, 'c' \"d\" \u00e9"
    Path("p/lib").rename(f"p/{odd}")
    Path("p/src/k.cu.j2").rename(f"p/src/{odd}.cu.j2")
    recipe = f"source = {json.dumps(odd + '.cu.j2')}\n" + RECIPE.replace(
        '"../lib"', json.dumps(f"../{odd}")
    )
    project.write(f"p/src/{odd}.toml", recipe)
    assert project.json("compile", f"p/src/{odd}.toml", "--compiler", compiler).statuses == [
        "built"
    ]


def test_a_copied_project_and_cache_hit(project):
    compile_k(project)
    shutil.copytree("p", "elsewhere/q")
    shutil.copytree(project.cache, "elsewhere/cache")
    assert (
        compile_k(project, "--cache-dir", "elsewhere/cache", folder="elsewhere/q")["status"]
        == "cached"
    )


def test_what_does_not_reach_the_compiler_hits(project):
    compile_k(project)
    project.edit(
        "p/src/k.toml", "launch = { grid = 1", '# why\ndescription = "new"\nlaunch = { grid = 2'
    )
    project.edit("p/src/k.cu.j2", "static", "{# a Jinja comment #}\nstatic")
    project.write("p/lib/unrelated.cuh", "")
    assert compile_k(project)["status"] == "cached"


def test_explain_names_each_cause(project):
    assert compile_k(project)["miss"] == ["the cache has no entry for `k`"]
    assert compile_k(project, "--arch", "sm_80")["miss"] == [
        "the architecture changed from `sm_90` to `sm_80`"
    ]
    project.edit("p/src/k.toml", "args", 'version = "1.1"\nflags = ["-DX"]\nargs')
    assert project.run("compile", "p/src/k.toml", "--explain").out.splitlines()[1:3] == [
        "         missed: the recipe's version changed from `0.0.0` to `1.1`",
        "         missed: the flags changed from `` to `-DX`",
    ]


def test_a_killed_compile_leaves_nothing_to_clear(project):
    compile_k(project)
    project.write(
        "bin/nvcc",
        f'#!/bin/sh\ncase "$*" in *kbuild_unit*) echo $$ > {project.folder}/pid; sleep 60;; esac\nexec "{find_program("nvcc")}" "$@"\n',
    ).chmod(0o755)
    command = [*KBUILD, "compile", "p/src/k.toml", "--compiler", "nvcc"]
    process = subprocess.Popen(command, env={**os.environ, "CUDA_HOME": str(project.folder)})
    wait_until(lambda: Path("pid").exists() and Path("pid").read_text())
    process.send_signal(signal.SIGKILL)
    process.wait()
    status = Path(f"/proc/{int(Path('pid').read_text())}/status")
    wait_until(lambda: not status.exists() or "zombie" in status.read_text())
    assert compile_k(project, "--compiler", "nvcc")["status"] == "built"
    assert project.run("cache", "verify").code == 0


def wait_until(condition):
    deadline = time.monotonic() + 50
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_eight_processes_leave_one_intact_entry(project):
    shutil.rmtree(project.cache)
    command = [*KBUILD, "compile", "p/src/k.toml", "--json"]
    processes = [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in range(8)
    ]
    assert [(process.communicate()[1], process.returncode) for process in processes] == [
        (b"", 0)
    ] * 8
    assert [entry.damage() for entry in project.entries()] == [""]
    assert not list((project.cache / "v1/tmp").iterdir())


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("kernel.cubin", lambda data: data[: len(data) // 2]),
        ("kernel.ptx", lambda data: data.replace(b"f32", b"f64")),
        ("manifest.json", lambda data: data.replace(b'"registers": ', b'"registers": 1')),
        ("manifest.json", lambda data: b"[]"),
        ("source.cu", None),
    ],
)
def test_a_damaged_entry_gives_a_warning_and_a_rebuild(project, name, spoil):
    first = compile_k(project)
    whole, file = files_of(first), Path(first["cubin"]).with_name(name)
    file.write_bytes(spoil(file.read_bytes())) if spoil else file.unlink()
    checked = project.json("cache", "verify")
    assert (checked.code, checked.statuses) == (1, ["damaged"])
    outcome = project.json("compile", "p/src/k.toml")
    assert (outcome.code, outcome.only["status"], files_of(outcome.only)) == (0, "built", whole)
    assert outcome.err.startswith("warning: the cache entry") and name in outcome.err


def test_a_read_only_home_serves_hits_and_a_miss_names_the_option(project, monkeypatch):
    home = project.folder / "home"
    monkeypatch.setenv("HOME", str(home))
    for variable in ("KBUILD_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(variable, raising=False)
    assert Path(compile_k(project, "--arch", "sm_90")["cubin"]).is_relative_to(
        home / ".cache/kbuild"
    )
    shutil.rmtree(home / ".cache/kbuild/v1/compilers")
    subprocess.run(["chmod", "-R", "a-w", home], check=True)
    # Root ignores permissions unless it gives that right up.
    limited = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = [*limited, *KBUILD, "compile", "p/src/k.toml", "--arch"]
    hit, miss = (
        subprocess.run([*command, arch], capture_output=True, text=True)
        for arch in ("sm_90", "sm_80")
    )
    subprocess.run(["chmod", "-R", "u+w", home], check=True)
    assert (hit.returncode, hit.stderr, hit.stdout[:6]) == (0, "", "cached")
    assert miss.returncode == 3
    assert "Permission denied" in miss.stderr and "--cache-dir" in miss.stderr


def test_a_full_disk_leaves_no_half_entry(project, monkeypatch):
    write = Path.write_bytes

    def fill_up(path, data):
        if path.name != "kernel.cubin":
            return write(path, data)
        write(path, data[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    outcome = project.json("compile", "p/src/k.toml")
    assert (outcome.code, outcome.statuses) == (3, ["not_run"])
    assert "No space left on device" in outcome.err and "kbuild cache prune" in outcome.err
    assert not list(project.cache.rglob("kernel.*"))


def test_list_and_prune(box):
    box.run("compile", "saxpy")
    old, damaged, kept = box.entries()
    assert sorted(r["variants"]["T"] for r in box.json("cache", "list").results) == [
        "bf16",
        "f16",
        "f32",
    ]
    (damaged.path / "kernel.ptx").write_text("")
    abandoned = box.cache / "v1/tmp/abandoned"
    abandoned.mkdir()
    for path in (old.path, abandoned):
        os.utime(path, (0, 0))
    assert box.json("cache", "prune", "--dry-run").statuses == ["would_remove"] * 2
    assert len(box.entries()) == 3
    box.run("cache", "prune")
    assert (box.entries(), abandoned.exists()) == ([kept], False)
    box.run("cache", "prune", "--all")
    assert box.entries() == []


def test_a_remembered_rendering_never_outlives_its_templates(box):
    def stored():
        outcome = box.spawn("compile", "k.toml", "--json")  # a new process has only the cache
        return (Path(outcome.only["cubin"]).parent / "source.cu").read_text().split("= ")[1][0]

    box.write("kbuild.toml", "")
    box.write("templates/inner.j2", "1")
    box.write("templates/outer.j2", '{% macro one() %}{% include "inner.j2" %}{% endmacro %}')
    box.kernel(
        '{% from "outer.j2" import one %}__global__ void k(float* x) { *x = {{ one() | int + MORE }}; }',
        RECIPE.replace('include = ["../lib"]', "let = { MORE = 0 }"),
    )
    seen = [stored(), stored()]
    box.edit("templates/inner.j2", "1", "2")
    seen.append(stored())
    box.write("inner.j2", "3")  # it hides the project's
    seen.append(stored())
    box.edit("k.toml", "MORE = 0", "MORE = 1")
    assert [*seen, stored()] == list("11234")
