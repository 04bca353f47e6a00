"""Files as editors save them, and names as people spell them."""

import codecs
from pathlib import Path

import pytest

from kbuild.hardware.target import Arch

FILES = {
    "kbuild.toml": '# NOTE\narch = "sm_90"\n',
    "h.cuh": "// NOTE\n#pragma once\n#define TWICE(v) \\\n    (2 * (v))\n",
    "k.cu.j2": '{# NOTE #}\n#include "h.cuh" /* NOTE */\n{% if true %}\n__global__ void k(float* x) {\n    x[0] = TWICE(x[0]);\n}\n{% endif %}\n',
    "p.cu": '#include "h.cuh"  // NOTE\n__global__ void k(float* x) {\n    x[0] = TWICE(x[0]);\n}\n',
    "ref.py": "# NOTE\ndef twice(x):\n    return 2 * x\n",
}
REST = '  # NOTE\nargs = [\n    "x: inout f32[1]",\n]\nlaunch = { grid = """\n    1""", block = 1 }\nreference = { x = "ref.py:twice" }\ncases = [{}]\n'
FILES |= {"k.toml": 'source = "k.cu.j2"' + REST, "p.toml": 'source = "p.cu"\ncompiler = "nvrtc"' + REST}  # fmt: skip
WAYS = {
    "everything at once": lambda text: (
        codecs.BOM_UTF8
        + text.replace("NOTE", "größe 尺寸 🙂").replace("    ", "\t").replace("\n", "\r\n").encode()
    ),
    "latin-1 comments": lambda text: text.replace("NOTE", "größe").encode("latin-1"),
    "utf-16": lambda text: text.replace("NOTE", "größe").replace("\n", "\r\n").encode("utf-16"),
}


def save(way, files=FILES):
    for name, text in files.items():
        Path(name).write_bytes(way(text))


@pytest.mark.own_cache
@pytest.mark.parametrize("way", WAYS)
def test_a_project_passes_however_it_was_saved(box, way):
    save(WAYS[way])
    outcome = box.json("verify", "--device", "cpu", "--no-edges")
    assert (outcome.statuses, outcome.err) == (["pass", "pass"], "")
    assert box.json("compile", "p.toml", "--compiler", "nvcc").statuses == ["built"]


@pytest.mark.own_cache
def test_a_checkout_with_other_line_ends_hits_the_same_entries(box):
    save(str.encode)
    box.run("compile")
    save(lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert box.json("compile").statuses == ["cached", "cached"]


def test_errors_keep_their_lines_and_columns(box):
    save(WAYS["everything at once"], FILES | {"k.toml": FILES["k.toml"].replace("f32", "f33")})
    assert box.run("compile", "k.toml").err.startswith(
        'k.toml:3:12: error: unknown dtype `f33`\n    \t"x: inout f33[1]",\n    \t          ^^^\n'
    )
    box.write("k.toml", FILES["k.toml"])
    save(WAYS["everything at once"], {"k.cu.j2": FILES["k.cu.j2"].replace("TWICE", "THRICE")})
    assert "k.cu.j2:5:" in box.run("compile", "k.toml").err


def test_text_that_counts_must_be_utf_8(box):
    Path("k.toml").write_bytes('# größe\ndescription = "größe"\n'.encode("latin-1"))
    outcome = box.run("compile", "k.toml")
    assert outcome.code == 2 and "k.toml:2:18: error: this file is not UTF-8" in outcome.err


@pytest.mark.parametrize(
    ("spelled", "dtype"),
    [
        *[(word, "f32") for word in ("float32", "float", "fp32", "F32", "torch.float32")],
        *[("half", "f16"), ("__half", "f16"), ("bfloat16", "bf16"), ("double", "f64")],
        *[("int", "i32"), ("unsigned int", "u32"), ("long long", "i64"), ("uint8_t", "u8")],
    ],
)
def test_usual_spellings_of_a_dtype(box, spelled, dtype):
    box.kernel(
        "",
        f"""
        args = ["x: out {spelled}[1]", "y: T[1]"]
        variants = {{ T = ["bool", "{spelled}"] }}
        require = ["T == '{spelled}' and sizeof(T) == sizeof('{spelled}')"]
        launch = {{ grid = 1, block = 1 }}
        cases = [{{}}]
        """,
    )
    result = box.json("plan", "k.toml", "--set", f"T={spelled}").only
    assert result["variants"] == {"T": dtype}
    assert [buffer["dtype"] for buffer in result["buffers"]] == [dtype, dtype]


@pytest.mark.parametrize(
    "spelled", ["sm90", "SM_90", "90", "9.0", "compute_90", "H100", "NVIDIA H100 80GB HBM3"]
)
def test_usual_spellings_of_an_architecture(box, spelled):
    assert Arch.parse(spelled) == Arch(90)
    assert box.json("plan", "saxpy", "--target", spelled).only["target"] == "H100"


def test_an_architecture_may_be_a_number_in_a_recipe(box):
    box.kernel("", 'args = []\narch = [8.0, 86, "9.0a"]\nlaunch = { grid = 1, block = 1 }')
    found = box.json("render", "k.toml", "--out", "out").results
    assert [result["arch"] for result in found] == ["sm_80", "sm_86", "sm_90a"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('args = ["x: long[1]"]', "i32 or i64"),
        ('args = ["x: char[1]"]', "i8 or u8"),
        ('args = []\narch = "hopper"', "that names a generation: write sm_90 or sm_90a"),
    ],
)
def test_what_is_ambiguous_is_named(box, line, said):
    box.kernel("", line + "\nlaunch = { grid = 1, block = 1 }")
    outcome = box.run("compile", "k.toml")
    assert outcome.code == 2 and said in outcome.err and "k.toml:" in outcome.err
