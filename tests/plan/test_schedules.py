"""The schedule protocol: a schedule that kbuild has never heard of works in every command."""

import re
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import pytest

import kbuild
from kbuild.hardware.target import Arch, default_target
from kbuild.measure.verify.edges import edge_cases
from kbuild.measure.verify.verdict_key import verdict_key
from kbuild.plan.config import configure
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe import keys, values
from kbuild.recipe.expr import Expr, parse
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Condition, Project
from kbuild.recipe.schedule import KeyFields, Schedule

STRIP_KEYS = keys.described(width=(keys.EXPRESSION, "Elements for each block"))


@dataclass(frozen=True)
class Strips(Schedule):
    """Gives each block a strip of `width` elements of the dimension `n`."""

    key = "strips"
    schema = keys.table_of(STRIP_KEYS, "width")
    sizes_launches = True
    headers = ("kbuild/element.cuh",)
    absent_plan_fields: ClassVar = {"strip_count": None}
    names = ("strips.width", "strips.threads")
    knobs: ClassVar = {"strips.threads": ("auto", 32, 64)}

    width: Expr

    @classmethod
    def read(cls, node, args, top_keys):
        return cls(values.expression(node.table(STRIP_KEYS, top_keys).need("width", "96")))

    def key_fields(self):
        return KeyFields(width=self.width)

    def expressions(self):
        return [self.width]

    def lists_let(self, name):
        return name not in self.names

    def lower(self, constants, knobs):
        def expr(text):
            return parse(text, self.width.where, verbatim=False)

        recipe = constants.recipe
        threads = expr(str(knobs.get("strips.threads", 32)))
        sizes = {"grid": (expr("cdiv(n, strips.width)"),), "block": (expr("strips.threads"),)}
        return replace(
            recipe,
            lets={**recipe.lets, "strips.width": self.width, "strips.threads": threads},
            runtime_lets=frozenset(["strips.threads"]),
            launches=tuple(replace(launch, **sizes) for launch in recipe.launches),
            notes=(Condition(expr("true"), "a strip has {strips.threads} threads"),),
        )

    def template_values(self, scope):
        return {"width": scope.values["strips.width"]}

    def edge_sizes(self, dimension, constants):
        return [constants["strips.width"]]

    def plan_fields(self, scope):
        return {"strip_count": -(-scope.values["n"] // scope.values["strips.width"])}

    def plan_tables(self, scope, size_text):
        return {"strips": [("each", size_text(4 * scope.values["strips.width"]))]}


@pytest.fixture
def strips(box, monkeypatch):
    monkeypatch.setitem(SCHEDULES, "strips", lambda: Strips)
    box.kernel(
        """
        __global__ void relu(int n, const float* x, float* y) {
          const int start = blockIdx.x * {{ width }}, end = min(start + {{ width }}, n);
          for (int i = start + threadIdx.x; i < end; i += blockDim.x) y[i] = kb::maximum(x[i], 0.f);
        }
        """,
        """
        args = ["n: i32", "x: f32[n]", "y: out f32[n]"]
        let = { half = "strips.width // 2" }
        reference = { y = "np.maximum(x, 0)" }
        cases = [{ n = 1000 }]
        strips = { width = 96 }
        """,
    )
    return box


def configured(**choices):
    return configure(load_recipe(Path("k.toml"), Project(), SCHEDULES), choices, Arch(90))


def test_a_new_schedule_is_in_the_schema_and_the_plan(strips):
    schema = strips.run("schema").json
    without_a_base, _ = schema["anyOf"]
    assert without_a_base["properties"]["strips"] == Strips.schema
    assert schema["properties"]["strips"]["properties"] == STRIP_KEYS
    plan = strips.json("plan", "k.toml").only
    assert (plan["launches"][0]["grid"], plan["values"]["half"]) == ([11, 1, 1], 48)
    assert (plan["strip_count"], plan["notes"]) == (11, ["a strip has 32 threads"])
    text = strips.run("plan", "k.toml").out
    assert "  strips\n    each  384 B\n" in text and "strips.width" not in text
    assert strips.json("plan", "saxpy").results[0]["strip_count"] is None


def test_a_new_schedules_knob_changes_the_launch_and_no_constant(strips):
    plan = strips.json("plan", "k.toml", "--set", "strips.threads=64").only
    assert (plan["schedule"], plan["launches"][0]["block"]) == ({"strips.threads": 64}, [64, 1, 1])
    assert configured(**{"strips.threads": 64}).constants == configured().constants
    refused = strips.run("plan", "k.toml", "--set", "strips.threads=7")
    assert refused.code == 2 and "`strips.threads` cannot be 7" in refused.err


@pytest.mark.own_cache
def test_a_new_schedule_is_compiled_with_its_values_and_headers(strips):
    assert "blockIdx.x * 96" in strips.run("render", "k.toml").out
    assert strips.json("compile", "k.toml").statuses == ["built"]


def test_a_new_schedule_gives_edge_sizes_and_its_part_of_a_verdicts_key(strips):
    config = configured()

    def plan_for(case):
        return make_plan(config, case, default_target(config.arch))

    edges = edge_cases([plan_for({"n": 1000})], (), plan_for)
    assert [case["n"] for case in edges] == [1, 2, 95, 96, 97]
    wider = replace(config.recipe, schedule=Strips(parse("97", config.recipe.where)))
    assert verdict_key(replace(config, recipe=wider), "cubin") != verdict_key(config, "cubin")


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("strips = { widht = 96 }", "did you mean `width`?"),
        ('strips = { width = "m" }', "unknown name `m`"),
        ("strip = { width = 96 }", "did you mean `strips`?"),
        (
            "strips = { width = 96 }\ntiling.axes.n.block = 32",
            "a recipe has one schedule, and this has both [tiling] and [strips]",
        ),
    ],
)
def test_a_new_schedules_faults_are_located(strips, written, message):
    strips.edit("k.toml", "strips = { width = 96 }", written)
    outcome = strips.run("plan", "k.toml")
    assert outcome.code == 2 and "k.toml:6:" in outcome.err and message in outcome.err


def test_no_code_outside_their_package_names_a_schedule():
    package = Path(kbuild.__file__).parent
    names = "|".join(SCHEDULES)
    mention = re.compile(rf"""[.\["']({names})(?![- \w])|\b({names})\.\w|\b({names.title()})\b""")
    outside = [path for path in package.rglob("*.py") if "schedule" not in path.parent.parts[-2:]]
    # The loader lists the keys that recipes could use as names before they were keys.
    assert [path.name for path in outside if mention.search(path.read_text())] == ["loader.py"]


def test_a_recipe_imports_only_the_schedule_that_it_uses():
    code = """
import sys
from kbuild.base.shipped import RECIPES
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project
load_recipe(RECIPES / "softmax.toml", Project(), SCHEDULES)
print(*(key for key in SCHEDULES if f"kbuild.plan.schedule.{key}" in sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "compute\n"
