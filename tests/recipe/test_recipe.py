import textwrap
from pathlib import Path

import pytest
from conftest import EXAMPLES
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kbuild.recipe.document import Node

pytestmark = pytest.mark.quick

# Each is an edit of an example, and the whole message that it must give.
FAULTS = [
    (
        "saxpy.toml", "params =", "parms =",
        """
        saxpy.toml:3:1: error: unknown key `parms`
            parms = { BLOCK = [256, 128, 512] }
            ^^^^^
        hint: did you mean `params`?
        """,
    ),
    (
        "dot.toml", 'grid = 1', 'gird = 1',
        """
        dot.toml:21:1: error: unknown key `gird` in `launch`
            gird = 1
            ^^^^
        hint: did you mean `grid`?
        """,
    ),
    (
        "dot.toml", "PER_SM * target.sms", "PER_SM * target.sm",
        """
        dot.toml:12:40: error: unknown name `target.sm`
            splits = "min(cdiv(n, BLOCK), PER_SM * target.sm)"
                                                   ^^^^^^^^^
        hint: did you mean `target.sms`?
        """,
    ),
    (
        "dot.toml", "min(cdiv(", "min(cdvi(",
        """
        dot.toml:12:15: error: unknown function `cdvi`
            splits = "min(cdvi(n, BLOCK), PER_SM * target.sms)"
                          ^^^^
        hint: did you mean `cdiv`?
        """,
    ),
    (
        "dot.toml", '"n > 0"', '"n > 0 && n < 9"',
        """
        dot.toml:6:20: error: bad expression: invalid syntax
            require = ["n > 0 && n < 9"]
                               ^
        hint: write `and` for `&&`
        """,
    ),
    (
        "dot.toml", '"y: f32[n]"', '"y: f322[n]"',
        """
        dot.toml:3:26: error: unknown dtype `f322`
            args = ["x: f32[n]", "y: f322[n]", "total: out f32[1]"]
                                     ^^^^
        hint: did you mean `f32`?
        """,
    ),
    (
        "dot.toml", "[let]\n", '[let]\ncompiler = "nvcc"\n',
        """
        dot.toml:12:1: error: `compiler` ended up inside [let]
            compiler = "nvcc"
            ^^^^^^^^
        hint: TOML puts every key below [let] inside that table; move `compiler` above the first [table] header
        """,
    ),
    (
        "row_max.toml", 'op = "max"', 'op = "maxx"',
        """
        row_max.toml:12:7: error: unknown op `maxx`
            op = "maxx"
                  ^^^^
        hint: did you mean `max`?
        """,
    ),
    (
        "row_max.toml", 'over = "cols"', 'over = "col"',
        """
        row_max.toml:14:9: error: `col` is not an axis of `x`, which is [rows, cols]
            over = "col"
                    ^^^
        hint: did you mean `cols`?
        """,
    ),
    (
        "saxpy.toml", '"cdiv(n, BLOCK)"', '"n / BLOCK"',
        """
        saxpy.toml:4:20: error: grid.x must be an integer, and is 262144.0
            launch = { grid = "n / BLOCK", block = "BLOCK" }
                               ^^^^^^^^^
        hint: `/` gives a float; use `//` or `cdiv`
        """,
    ),
    (
        "dot.toml", "partial<BLOCK>", "partial<splits>",
        """
        dot.toml:15:23: error: `splits` is a run-time value, so it cannot be used as a template argument
            call = "demo::partial<splits>(x, y, parts, n)"
                                  ^^^^^^
        hint: one artifact serves every shape: pass it as a kernel argument, or make it a variant
        """,
    ),
]  # fmt: skip


@pytest.mark.parametrize(("file", "old", "new", "message"), FAULTS)
def test_the_whole_message(box, file, old, new, message):
    box.examples()
    box.edit(file, old, new)
    outcome = box.run("plan", file)
    assert (outcome.code, outcome.out, outcome.err) == (2, "", textwrap.dedent(message)[1:])


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("dot.toml", "MERGE = 128", "stream = 128", "`stream` is a reserved name"),
        ("dot.toml", "MERGE = 128", "MERGE = 128, x = 1", "`x` is declared twice"),
        ("dot.toml", "MERGE = 128", "MERGE = []", "needs at least one value"),
        ("dot.toml", "MERGE = 128", 'MERGE = "1 // x"', "no backslash or comment"),
        ("dot.toml", "min(cdiv(n, BLOCK)", "min(splits", "`splits` depends on itself"),
        ("dot.toml", 'grid = "splits"', 'grid = "parts"', "`parts` is a buffer"),
        ("dot.toml", "grid = 1", "grid = [1, 1, 1, 1]", "one to three axes"),
        ("dot.toml", "f32[splits]", "f32[split]", "did you mean `splits`?"),
        ("dot.toml", "parts: f32", "parts: out f32", "`out` cannot mark scratch"),
        ("dot.toml", "out f32[1]", "out f32", "must be a buffer"),
        ("dot.toml", '"y: f32[n]"', '"y: f32[m]"', "gives the dimension `m` no value"),
        ("dot.toml", 'n = "2**26"', "n = 0", "`n > 0` does not hold for n=0"),
        ("dot.toml", 'n = "2**26"', "n = -1", "must be a whole number"),
        ("dot.toml", "total = ", "totl = ", "did you mean `total`?"),
        ("dot.toml", "description", 'name = "../x"\ndescription', "cannot be a recipe's name"),
        ("dot.toml", "description", "version = 1.0\ndescription", "needs a string here"),
        ("dot.toml", "description", 'arch = "sm_70"\ndescription', "too old"),
        ("dot.toml", "description", 'include = "nowhere"\ndescription', "no folder `nowhere`"),
        ("dot.toml", '"dot.cu.j2"', "dot.cu.j2", "dot.toml:2:10: error: bad TOML"),
        ("row_max.toml", "out T[rows]", "out T[cols]", "and the result is [rows]"),
        ("dot.toml", "source =", "source\u00a0=", "replace the character U+00A0"),
        ("row_max.toml", "x: T[", "x: u64[", "cannot hold every u64"),
        ("row_max.toml", "out i64", "out f32", "the index `indices` cannot be f32"),
        ("row_max.toml", 'op = "max"', 'op = "sum"', "`sum` has one output"),
        ("row_max.toml", '"values", "indices"]', '"values"]', "nothing writes `indices`"),
        ("row_max.toml", 'split = "auto"', "split = 0", "must be at least 1"),
        ("row_max.toml", 'split = "auto"', "split = 2.5", "or an integer"),
        ("row_max.toml", 'split = "auto"', "threads = 100", "power of two from 32 to 1024"),
        ("row_max.toml", 'split = "auto"', 'before = "x * z"', "unknown name `z`"),
        ("row_max.toml", '"bf16"]', '"b16"]', "did you mean `bf16`?"),
    ],
)
def test_faults_are_located(box, file, old, new, said):
    box.examples()
    box.edit(file, old, new)
    outcome = box.json("plan", file)
    assert outcome.code == 2
    assert said in outcome.err
    error = outcome.json["errors"][0]
    assert (Path(error["file"]).name, error["line"] >= 1) == (file, True)


def test_positions_survive_every_toml_form(box):
    text = (
        'a."b.c" = """\nx ] # "" y"""  # a comment = [\n'
        "when = 1979-05-27 07:32:00\n"
        "[[t]]\n[[t]]\nlist = [ [1, 'q,'], # ]\n  { k.v = '''z''' }, ]\n[t.sub]\nend = 5\n"
    )
    spans = Node.load(box.write("x.toml", text)).positions.values

    def at(*path):
        return text[spans[path][0] :][: spans[path][1]]

    assert at("a", "b.c") == 'x ] # "" y'
    assert at("t", 1, "list", 0, 1) == "q,"
    assert at("t", 1, "list", 1, "k", "v") == "z"
    assert at("t", 1, "sub", "end") == "5"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_bom_and_crlf_change_nothing(box, encoding):
    box.examples()
    key = box.json("compile", "dot.toml").only["key"]
    for file in map(Path, ("dot.toml", "dot.cu.j2")):
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    assert box.json("compile", "dot.toml").only["key"] == key


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    name=st.sampled_from(["dot.toml", "row_max.toml", "saxpy.toml"]),
    place=st.integers(0, 10_000),
    length=st.integers(0, 6),
    text=st.sampled_from(["", *'"[]{},=-1n.:<(\n', "true", "1.5", "[]", "{}", "T", "f32"]),
)
def test_a_damaged_recipe_never_gives_a_traceback(box, name, place, length, text):
    box.examples()
    original = (EXAMPLES / name).read_text()
    place %= len(original)
    box.write(name, original[:place] + text + original[place + length :])
    outcome = box.run("plan", name)
    assert outcome.code == 0 or (outcome.code == 2 and "error: " in outcome.err)
