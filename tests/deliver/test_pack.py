"""`kbuild pack`: what it refuses, and that the wheel and the C library plan as kbuild does."""

import ctypes
import hashlib
import importlib
import json
import os
import random
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from conftest import ROOT
from locks import SHORT_RULES, write_lock, write_short_rule
from recording import INCLUDE, SCRATCH, Array
from tunable import RECIPE, SOURCE, STRUCTS, STRUCTS_RECIPE

import kbuild
from kbuild.build.cache.store import Cache
from kbuild.deliver.pack.publish import read_manifest
from kbuild.hardware.target import CARDS
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.project import find_project, find_recipe

WARNINGS = ["-Wall", "-Wextra", "-Werror"]
# Every operator and function, in launches that use every key.
ODD_SOURCE = """
    #include <cuda_bf16.h>
    #include <cuda_fp16.h>
    struct P { char tag; const float4* x; short n[2]; };
    __constant__ float w[8];
    __constant__ P last;
    __global__ void k(P p, float* y, int* s, __half h, __nv_bfloat16 b, long long i, double f, bool on) {
      if (on) y[i] = w[p.n[0]] + last.x->x + f + s[0] + (float)h + (float)b;
    }
"""
ODD_RECIPE = """
    args = ["x: f32[4 * n]", "v: f32[m + 1]", "y: out zero f32[n, 2]", "h: f16", "b: bf16", "q: i32", "r: f64"]
    scratch = ["s: clean i32[n % 5]"]
    require = ["n % 11 != 3", "q != 4"]
    budget = { occupancy = 2 }
    structs = { p = { tag = "m - 100", x = "x", n = ["n >> 3", -2] } }
    symbols = { w = "v", last = "p" }
    [let]
    kind = "'f64' if n % 2 else 'f16' if n % 3 else 'none'"
    whole = "(q - n) // 7 + q % -5 + cdiv(-n, 3) + round_up(q, 6) + (q << m) + (q >> 1 | n & 12) + q ** (m % 4)"
    more = "gcd(q, n) + next_pow2(n) - prev_pow2(q) + abs(q) + clamp(q, -3, m) + (sizeof(kind) if kind != 'none' else 1000 // (q - 9))"
    real = "r / 3 + r // 0.75 + r % -0.5 + abs(r) ** 1.5 + min(r, n, 2) - max(-r, 0.5) + (n / 8 if 0 < q <= n else 0.5)"
    [launch]
    call = "k(p, y, s, h, b, whole + more, real, not q or n in (1, 2, 16))"
    grid = ["cdiv(n, 16) * 2", "1 + m % 3"]
    block = "32 * (1 + n % 36)"
    cluster = "1 + n % 2 * (arch >= 90)"
    smem = "n % 97 * 1024"
    carveout = "132KB"
    cooperative = "m % 2 == 1"
    when = "n != 6"
"""
TUNED = {"row_max": {"T": "bf16"}, "col_sum": {"T": "f16"}, "sgemm": {}, "softmax": {"T": "f32"}}
PACKED = {**TUNED, "gemm_bf16": {"EPILOGUE": "none"}, "k.toml": {}}


def pack(box, *options):
    return box.json("pack", "k.toml", *options)


@pytest.fixture
def verified(box):
    box.kernel(SOURCE, RECIPE)
    assert box.run("verify", "k.toml", "--device", "cpu").code == 0


def test_only_what_has_passed_as_it_is_now_is_packed(box):
    box.kernel(SOURCE, RECIPE)
    verify = ("verify", "k.toml", "--device", "cpu")
    box.run(*verify, "--no-edges")
    box.run(*verify, "--set", "n=1")
    refused = pack(box)
    assert (refused.code, refused.statuses, Path("dist").exists()) == (1, ["failed"], False)
    assert "k BLOCK=64 sm_90 has not been verified" in refused.err
    assert pack(box, "--allow-unverified", "--out", "forced").only["verified_on"] == []
    box.run(*verify)
    box.edit("k.toml", "args =", "# a comment\ndescription = 'adds */ \"one\"'\nargs =")
    assert pack(box).only["verified_on"] == ["the CPU device"]
    assert pack(box, "--arch", "sm_80").code == pack(box, "--set", "BLOCK=128").code == 1
    for old, new in (("cdiv(n, BLOCK)", "n // BLOCK"), ('"x + 1"', '"x + 2"')):
        box.edit("k.toml", old, new)
        assert pack(box, "--version", "2").statuses == ["failed"]
        box.edit("k.toml", new, old)


def test_a_failure_at_any_shape_stands_against_a_later_pass(box):
    box.kernel(SOURCE.replace("i < n", "i < n && n != 777"), RECIPE)
    assert box.run("verify", "k.toml", "--device", "cpu", "--set", "n=777").code == 1
    assert box.run("verify", "k.toml", "--device", "cpu").code == 0
    outcome = pack(box)
    assert outcome.code == 1 and "has failed verification" in outcome.err and "n=777" in outcome.err


def test_a_lock_entry_is_packed_and_an_outdated_lock_is_not(box, verified, simulated):
    simulated.cost = lambda plan: 100 - 50 * (plan.values["BLOCK"] == 256)
    box.run("tune", "k.toml")
    found = {r["params"]["BLOCK"]: r["verified_on"] for r in pack(box).results}
    assert found == {64: ["the CPU device"], 256: ["Simulated H100"]}
    box.edit("k.cu.j2", "x[i] += 1", "atomicAdd(x + i, 1.f)")
    outcome = pack(box, "--allow-unverified", "--version", "2")
    assert outcome.code == 1 and "the lock is outdated" in outcome.err


def test_equal_inputs_give_equal_bytes_and_a_version_keeps_its_content(box, verified, monkeypatch):
    def files(folder):
        return {
            p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()
        }

    assert pack(box).code == pack(box).code == 0
    before = files("dist")
    shutil.copytree(
        box.folder, other := box.folder.parent / "another place", ignore=lambda *_: ["dist"]
    )
    shutil.copytree(box.cache / "v1/verdicts", other / "cache/v1/verdicts")
    assert box.spawn("pack", "k.toml", "--cache-dir", "cache", cwd=other).code == 0
    assert files(other / "dist") == before
    box.edit("k.cu.j2", "x[i] += 1", "atomicAdd(x + i, 1.f)")
    for gone in ("", "dist/k-0.0.0"):
        shutil.rmtree(gone, ignore_errors=True)
        outcome = pack(box, "--allow-unverified")
        assert outcome.code == 1 and "already holds k 0.0.0, with other content" in outcome.err
    assert files("dist").items() <= before.items()
    assert pack(box, "--allow-unverified", "--version", "0.0.1").code == 0


def test_the_manifest_has_every_file_s_checksum(box, verified):
    outcome = pack(box, "--name", "My-Kernels", "--version", "1.2rc1").json
    with zipfile.ZipFile(outcome["wheel"]) as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist() if "dist-info" not in name}
    files |= {path.name: path.read_bytes() for path in Path(outcome["library"]).iterdir()}
    text = files.pop("manifest.json")
    assert text == files.pop("my_kernels/manifest.json")
    manifest = json.loads(text)
    assert manifest["files"] == {
        name: hashlib.sha256(data).hexdigest() for name, data in files.items()
    }
    (artifact,) = manifest["artifacts"]
    cubin = Path(box.json("compile", "k.toml").only["cubin"]).read_bytes()
    assert artifact["sha256"]["cubin"] == hashlib.sha256(cubin).hexdigest()
    assert (artifact["compiler"]["name"], artifact["verified_on"]) == ("nvrtc", ["the CPU device"])
    stored = read_manifest((ROOT / "tests/formats/package-v1.json").read_text(), "")
    assert stored.keys() <= manifest.keys() and stored["artifacts"][0].keys() <= artifact.keys()


def test_a_later_format_is_refused_by_name_and_left(box, verified):
    box.write("dist/k-0.0.0/manifest.json", '{"format": 2}')
    outcome = pack(box)
    assert outcome.code == 2 and "has format 2, and this kbuild reads up to 1" in outcome.err
    assert [path.name for path in Path("dist").rglob("*")] == ["k-0.0.0", "manifest.json"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--name", "../x"], "`../x` cannot be a package's name"),
        (["--name", "json"], "`json` cannot be a package's name"),
        (["--version", "1/../2"], "cannot be a package's version"),
        (["--set", "n=4"], "a package serves every shape"),
        (["saxpy"], "needs a version"),
    ],
)
def test_bad_options_are_refused(box, options, said):
    box.kernel(SOURCE, RECIPE)
    outcome = pack(box, *options)
    assert outcome.code == 2 and said in outcome.err


def install(box, wheel):
    """The interpreter of a new environment that has only this wheel."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "clean"], check=True)
    python = box.folder / "clean/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-index", wheel]
    subprocess.run(pip, check=True, env={**os.environ, "PYTHONPATH": ""})
    return python


def test_the_wheel_installs_alone_and_is_typed(box, verified):
    python = install(box, pack(box).json["wheel"])
    code = "import k, inspect, importlib.util as u; print(inspect.signature(k.k), u.find_spec('kbuild'))"
    said = subprocess.run([python, "-I", "-c", code], capture_output=True, text=True).stdout
    assert said == "(x: '_Array', *, stream: 'object' = None) -> '_Array' None\n"
    pytest.importorskip("mypy")
    box.write("app/use.py", "import k\nright: bytes = k.k(b'')\nwrong: int = k.k(b'')\n")
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "use.py"]
    said = subprocess.run(mypy, cwd="app", capture_output=True, text=True).stdout
    assert re.findall(r"^\S+ error", said, re.MULTILINE) == ["use.py:3: error"]


def test_the_cmake_target_builds_a_cpp_program(box, verified, recorder):
    if not shutil.which("cmake"):
        pytest.skip("no CMake")
    pack(box)
    box.write("main.cpp", """
        #include <cstdio>
        #include <k.h>
        int main() { std::printf("%d %s", k_k(nullptr, 1, nullptr, 0, nullptr), K_VERSION); }
    """)  # fmt: skip
    box.write("CMakeLists.txt", f"""
        cmake_minimum_required(VERSION 3.18)
        project(app CXX)
        add_library(CUDA::cuda_driver INTERFACE IMPORTED)
        target_include_directories(CUDA::cuda_driver INTERFACE "{INCLUDE}")
        target_link_libraries(CUDA::cuda_driver INTERFACE "{recorder.path}")
        add_subdirectory(dist/k-0.0.0)
        add_executable(app main.cpp)
        target_link_libraries(app k::k)
    """)  # fmt: skip
    for words in (["-B", "build"], ["--build", "build"]):
        subprocess.run(["cmake", *words], check=True)
    assert subprocess.run(["build/app"], capture_output=True).stdout == b"209 0.0.0"  # no such card


class Packed:
    """One recipe three ways: loaded, from its wheel, and from its C library."""

    def __init__(self, box, recorder, monkeypatch, name, arches):
        self.recipe, self.choices = (
            find_recipe(name, find_project(Path()), SCHEDULES)[0],
            PACKED[name],
        )
        self.options = [name, *(f"--set={key}={value}" for key, value in self.choices.items())]
        package, self._recorder = f"p_{self.recipe.name}", recorder
        made = box.json(
            "pack", *self.options, "--name", package, "--allow-unverified", "--arch", arches
        )
        assert made.code == 0, made.err
        recorder.learn(Cache.choose(None, self.recipe.project).entries(self.recipe.name))
        monkeypatch.syspath_prepend(made.json["wheel"])
        self.function = getattr(importlib.import_module(package), self.recipe.name)
        recorder.serve(f"{package}._kbuild")
        source = Path(made.json["library"], f"{package}.c")
        gcc = ["gcc", "-std=c11", "-shared", "-fPIC", *WARNINGS, f"-isystem{INCLUDE}", source]
        subprocess.run([*gcc, recorder.path, "-lm", "-o", f"{package}.so"], check=True)
        self._c, self._name = (
            ctypes.CDLL(os.path.abspath(f"{package}.so")),
            f"{package}_{self.recipe.name}",
        )
        self.scratch_bytes = ctypes.c_size_t()

    def from_c(self, values):
        recipe = self.recipe
        args = [recipe.variants[name].index(value) for name, value in self.choices.items()]
        for name in dict.fromkeys([*(arg.name for arg in recipe.args), *recipe.dimensions]):
            if isinstance(value := values[name], float):
                is_double = recipe.scalars[name].dtype.text == "f64"
                args.append((ctypes.c_double if is_double else ctypes.c_float)(value))
            else:
                args.append(ctypes.c_int64(value if isinstance(value, int) else value.data.ptr))
        if getattr(self._c, f"{self._name}_scratch")(*args, ctypes.byref(self.scratch_bytes)):
            raise ValueError
        assert (
            getattr(self._c, self._name)(*args, ctypes.c_void_p(SCRATCH), self.scratch_bytes, None)
            == 0
        )

    def record(self, call):
        """What it puts on the stream, without where scratch lies; or None if it refuses."""
        try:
            call()
        except ValueError:
            return None
        notes = [n for n in self._recorder.notes() if n[0] not in ("allocate", "free")]
        notes = [note for note in notes if note[0] != "fill" or int(note[2]) < SCRATCH]
        return [[re.sub(r"[0-9a-f]{16}", hide_scratch, word) for word in note] for note in notes]


def hide_scratch(eight_bytes):
    """An address of scratch, which may be a struct's member, is null if that scratch is empty."""
    return "0" * 16 if eight_bytes[0].endswith("0010") else eight_bytes[0]


def draw_case(recipe, draw):
    if recipe.name == "k":
        sizes = {
            "n": draw.choice([draw.randrange(20), draw.randrange(3000), 2**19]),
            "m": draw.randrange(9),
        }
        floats = {
            name: draw.choice(
                [draw.randrange(-999, 999) / 64, 3e-6, 7e4][: 3 if name == "b" else 2]
            )
            for name in "hbr"
        }
        return (
            sizes
            | floats
            | {"q": draw.choice([draw.randrange(-12, 12), 2**31 - 1, draw.randrange(999)])}
        )
    near = draw.choice([*recipe.bench, {}])
    return dict.fromkeys(recipe.scalars, 0.5) | {
        name: draw.choice([draw.randrange(40), 2 ** draw.randrange(17), draw.randrange(2**16)])
        if name not in near
        else int(near[name] * draw.choice([1, 1, 0.5, 2, draw.uniform(0.3, 3)]))
        for name in recipe.dimensions
    }


@pytest.mark.parametrize("name", PACKED)
def test_both_plan_as_kbuild_does_on_many_shapes(box, shared_cache, recorder, monkeypatch, name):
    box.kernel(ODD_SOURCE, ODD_RECIPE)
    if name in SHORT_RULES:
        write_short_rule(box, name)
    elif name in ("row_max", "col_sum"):
        (case,) = find_recipe(name, find_project(Path()), SCHEDULES)[0].bench
        write_lock(box, [], {}, [(TUNED[name] | {"reduction.split": 16}, case)], name)
    arches = {"H100": "sm_90a" if name == "gemm_bf16" else "sm_90"}
    arches["H100-PCIe"] = arches["H100"]
    arches |= {"A100": "sm_80", "B200": "sm_90"} if name in ("k.toml", "row_max") else {}
    packed = Packed(box, recorder, monkeypatch, name, ",".join(arches.values()))
    recipe, draw, seen, refused = packed.recipe, random.Random(0), set(), 0
    for card, arch in arches.items():
        recorder.become(CARDS[card])
        loaded = kbuild.load(name, device="cuda", arch=arch, **packed.choices)
        for _ in range(40):
            case = draw_case(recipe, draw)
            moved = {arg.name: draw.choice([0, 0, 0, 0, 1, 4]) for arg in recipe.args if arg.shape}
            settings = [*case.items(), *((key, f"@{offset}") for key, offset in moved.items())]
            options = [*packed.options, *(f"--set={key}={value}" for key, value in settings)]
            plan = box.json("plan", *options, "--arch", arch, "--target", card).results[0]
            arrays = {
                b["name"]: Array(b["shape"], b["dtype"], 1 + index << 44, recorder.ordinal)
                for index, b in enumerate(plan.get("buffers", ()))
                if b["role"] != "scratch"
            }
            for key, array in arrays.items():
                array.data.ptr += moved[key] * array.dtype.itemsize
            if plan["status"] != "ok":
                with pytest.raises(ValueError):
                    packed.from_c(case | {key: Array([], address=1 << 44) for key in moved})
                continue
            named = arrays | {key: case[key] for key in recipe.scalars}
            own = packed.record(lambda: loaded(**named))  # noqa: B023
            assert own == packed.record(lambda: packed.function(**named)), options  # noqa: B023
            assert own == packed.record(lambda: packed.from_c(case | arrays)), options  # noqa: B023
            refused += own is None  # for what only the artifact shows, such as an int's range
            if own is not None:
                launches = [note for note in own if note[0] == "launch"]
                assert [note[4:7] for note in launches] == [
                    [
                        *(",".join(map(str, each[key])) for key in ("grid", "block")),
                        str(each["smem"]),
                    ]
                    for each in plan["launches"]
                ]
                assert all(note[3].startswith("ptx") == (card == "B200") for note in launches)
                scratch = (b["bytes"] for b in plan["buffers"] if b["role"] == "scratch")
                assert packed.scratch_bytes.value == sum(-(-size // 256) * 256 for size in scratch)
                seen.add(str((plan["params"], plan.get("schedule"))))
    assert len(seen) == (2 if name in ("row_max", "col_sum", *SHORT_RULES) else 1)
    assert (0 < refused < 120) if name == "k.toml" else refused == 0


@pytest.mark.gpu
def test_on_a_gpu_the_wheel_runs_on_torch_and_the_library_from_c(box, shared_cache):
    torch = pytest.importorskip("torch")
    box.kernel(STRUCTS, STRUCTS_RECIPE)
    write_short_rule(box, "gemm_bf16")
    recipes = ["row_max", "gemm_bf16", "k.toml", "--set", "T=f32", "--set", "EPILOGUE=none"]
    assert box.run("verify", *recipes, "--device", "cuda").code == 0
    made = box.json("pack", *recipes, "--name", "demo", "--version", "1.0").json
    python = install(box, made["wheel"])
    script = ROOT / "tests/deliver/packed/use.py"
    subprocess.run(
        [python, "-I", script, Path(torch.__file__).parent.parent],
        check=True,
        env={**os.environ, "PATH": ""},
    )
    box.write("CMakeLists.txt", f"""
        cmake_minimum_required(VERSION 3.18)
        project(app C)
        add_subdirectory(dist/demo-1.0)
        add_executable(app "{ROOT}/tests/deliver/packed/use.c")
        target_link_libraries(app demo::demo)
    """)  # fmt: skip
    for command in (["cmake", "-B", "build"], ["cmake", "--build", "build"], ["build/app"]):
        subprocess.run(command, check=True)
