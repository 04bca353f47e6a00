"""Today's code does for its users what release 0.1.0 did.

tests/formats/release-0.1.0 has the record, and a project that holds copies of the released recipes.
Plans and launches are those of the copies, so the shipped recipes are free to change theirs.
"""

import ast
import json
import re
import shutil
from pathlib import Path

import pytest
import release
import tomli
from conftest import ROOT

from kbuild.build.cache.store import Cache
from kbuild.hardware.target import CARDS, Arch
from kbuild.plan.config import configurations
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project

each_recipe = pytest.mark.parametrize("name", release.RECIPES)
# kbuild writes the kernels and launches of these, and is free to write better ones.
REDUCTIONS = [name for name in release.RECIPES if "reduction" in release.read_recipe(name)]
each_reduction = pytest.mark.parametrize("name", REDUCTIONS)
each_written_recipe = pytest.mark.parametrize("name", sorted({*release.RECIPES} - {*REDUCTIONS}))


def recorded(name):
    return json.loads((release.RECORD / f"{name}.json").read_text())


@pytest.fixture
def copied(box):
    release.copy_project()


@each_written_recipe
def test_a_copied_recipe_has_the_released_plans(box, copied, name):
    record, plans = recorded(f"recipes/{name}"), release.plans(box, name)
    paths = set(record["plan_keys"].split())
    first = next(iter(plans.values()))[0]
    assert release.keep_only(first, paths) == json.loads(record["first_plan"])
    found = {label: release.summarize_plans(row, paths) for label, row in plans.items()}
    assert found == record["plans"]


@each_reduction
def test_a_copied_reduction_still_plans_every_case_and_takes_its_locked_knobs(box, copied, name):
    record, plans = recorded(f"recipes/{name}"), release.plans(box, name)
    for label, line in record["plans"].items():
        for word, result in zip(line.split(), plans[label], strict=False):
            if re.fullmatch("[0-9a-f]{6}", word):  # the digest of a plan, and no refusal
                assert result["status"] == "ok", label
    before, now = json.loads(record["first_plan"]), next(iter(plans.values()))[0]
    assert before.keys() <= now.keys()
    for key in ("outer", "length", "inner", "splits", "finish", "lanes", "threads"):
        assert f"reduction.{key}" in now["values"]
    for entry in tomli.loads(Path("kbuild.lock").read_text())["tuned"]:
        if entry["recipe"] == name and "schedule" in entry:
            options = release.set_options(entry["variants"] | entry["case"])
            assert box.json("plan", name, *options).only["schedule"] == entry["schedule"]


def without_l2_promotion(launches):
    """Blank the sixth of each recorded tensor map's 16 words. That hint changes only the speed."""
    tensor_map = re.compile(r"(?<= )(\w{80})\w{16}(\w{160})\b")
    return {case: [tensor_map.sub(r"\1-\2", line) for line in lines] for case, lines in launches.items()}  # fmt: skip


@each_written_recipe
def test_a_copied_recipe_builds_and_gives_the_driver_the_released_launches(
    box, copied, recorder, shared_cache, name
):
    recorder.become(CARDS["H100"])
    cache = Cache.choose(None, Project())
    found = release.launches(box, recorder, name, lambda: cache.entries(name))
    assert without_l2_promotion(found) == without_l2_promotion(recorded(f"recipes/{name}")["launches"])  # fmt: skip


@pytest.mark.parametrize("name", [n for n in release.RECIPES if "source" in release.read_recipe(n)])
def test_a_copied_recipe_builds_with_the_shipped_templates(box, copied, name):
    shutil.rmtree("templates")
    box.edit("kbuild.toml", 'templates = ["templates"]', "")
    variants = release.read_recipe(name).get("variants", {})
    first = release.set_options({key: values[0] for key, values in variants.items()})
    outcome = box.run("compile", name, "--no-lock", *first)
    assert (outcome.code, outcome.err) == (0, "")


def entries_outdated_by_their_launches(box, name):
    outcome = box.json("compile", name)
    assert outcome.code == 0, outcome.err
    # An entry may be outdated by its bytes, which change when kbuild's own headers do.
    return [entry for entry in outcome.json["outdated"] if "launches" in entry["reason"]]


@each_written_recipe
def test_the_released_lock_still_has_the_digests_of_its_plans(box, copied, name):
    assert entries_outdated_by_their_launches(box, name) == []


def test_a_wrong_digest_in_the_released_lock_would_be_noticed(box, copied):
    lock = Path("kbuild.lock")
    lock.write_text(re.sub(r'(?m)^launches = ".*"', f'launches = "{"0" * 16}"', lock.read_text()))
    assert len(entries_outdated_by_their_launches(box, "fp64_multiply")) == 1


@each_recipe
def test_a_shipped_recipe_keeps_its_args_variants_and_params(box, name):
    before, now = release.read_recipe(name), release.read_recipe(name, ROOT)
    # An argument may come to accept more: leading axes, None, or no value at all.
    args = [re.sub(r"(?<=\[)\*|optional | = .*", "", arg) for arg in now["args"]]
    assert args[: len(before["args"])] == before["args"]
    recipe = load_recipe(
        ROOT / f"recipes/{name}.toml", Project(), SCHEDULES
    )  # with its base's keys
    for key, values in before.get("variants", {}).items():
        assert set(values) <= set(recipe.variants[key]), key
    for key, values in before.get("params", {}).items():
        for value in set(values) - set(recipe.params[key]):  # The tuner no longer tries it.
            assert box.run("plan", name, f"--set={key}={value}").code == 0


@pytest.mark.parametrize("name", ["sgemm", "gemm_bf16", "transpose", "softmax", "rmsnorm"])
def test_a_released_lock_s_params_still_configure_the_shipped_recipe(box, name):
    lock = (release.PROJECT / "kbuild.lock").read_text()
    box.write("kbuild.lock", lock.replace(f'file = "recipes/{name}.toml"', 'file = ""'))
    entries = [entry for entry in tomli.loads(lock)["tuned"] if entry["recipe"] == name]
    assert entries
    for entry in entries:
        options = release.set_options(entry.get("variants", {}) | entry["case"])
        plan = box.json("plan", name, *options).only
        assert entry["params"].items() <= plan["params"].items()


@pytest.mark.parametrize("name", ["sgemm", "gemm_bf16", "transpose"])
def test_all_params_of_a_shipped_recipe_are_still_few_enough_to_build(name):
    recipe = load_recipe(ROOT / f"recipes/{name}.toml", Project(), SCHEDULES)
    assert 1 < len(configurations(recipe, {}, recipe.arch or [Arch(90)], all_params=True)) <= 432


def test_a_project_s_template_replaces_only_that_of_the_shipped_recipe_of_its_name(box):
    box.write("kbuild.toml", "")
    for name in ("gemm", "gemm_f32", "saxpy"):
        box.write(f"templates/{name}.cu.j2", "// the project's own\n")
    rendered = {name: box.run("render", name) for name in ("gemm_bf16", "sgemm", "saxpy")}  # fmt: skip
    assert [each.code for each in rendered.values()] == [0, 0, 0]
    assert [name for name, each in rendered.items() if "project's own" in each.out] == ["saxpy"]


def parameters(signature):
    """Return the positional parameters, the keyword-only ones, and the return type."""
    function = ast.parse(f"def f{signature}: pass").body[0]
    positional, _, keywords = ast.unparse(function.args).partition("*, ")
    return re.findall(r"[^, ]+", positional), set(keywords.split(", ")), ast.dump(function.returns)


@each_recipe
def test_a_package_of_a_shipped_recipe_keeps_its_signatures(box, name):
    before, now = recorded(f"recipes/{name}")["package"], release.package_interface(box, name)
    assert [each for each in before["c"] if each not in now["c"]] == []
    for function, signature in before["python"].items():
        old_positional, old_keywords, old_returns = parameters(signature)
        positional, keywords, returns = parameters(now["python"][function])
        for old, new in zip(old_positional, positional[: len(old_positional)], strict=True):
            assert new == old or new.startswith(f"{old}=")  # a parameter may gain a default
        assert old_keywords - {""} <= keywords
        assert returns == old_returns
        added = [*positional[len(old_positional) :], *(keywords - old_keywords)]
        assert all("=" in parameter for parameter in added), "a new parameter needs a default"


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_a_plain_cu_recipe_has_its_released_cache_key(box, copied, compiler):
    before, now = recorded("cache_keys")[compiler], release.cache_key(box, compiler)
    if now["inputs"]["versions"] != before["inputs"]["versions"]:
        pytest.skip(f"the key was recorded with {before['inputs']['versions']}")
    toolkit = "the toolkit's headers"
    if now["inputs"]["headers"].get(toolkit) != before["inputs"]["headers"].get(toolkit):
        pytest.skip("the key was recorded with another version of the toolkit's headers")
    assert now == before


@pytest.mark.own_cache
def test_the_released_tuning_records_are_still_found(box, simulated):
    before, now = recorded("tuning_records"), release.tuning_records(box)
    if now["versions"] != before["versions"]:
        pytest.skip(f"a record's key hashes its cubin, which {before['versions']} made")
    assert now == before


def lost_keys(before, now):
    lost = {command: sorted(set(keys) - set(now[command])) for command, keys in before.items()}
    return {command: keys for command, keys in lost.items() if keys}


@pytest.mark.quick
def test_every_released_option_and_key_remains(box):
    assert lost_keys(recorded("vocabulary"), release.vocabulary(box)) == {}


@pytest.mark.quick
@pytest.mark.own_cache
def test_commands_keep_their_json_keys_and_exit_codes_without_a_gpu(box):
    now = release.json_keys(box, release.COMMANDS_WITHOUT_GPU)
    assert lost_keys(recorded("json_without_gpu"), now) == {}


@pytest.mark.quick
def test_commands_keep_their_json_keys_and_exit_codes_on_a_gpu(box, simulated):
    now = release.json_keys(box, release.COMMANDS_ON_SIMULATED_GPU)
    assert lost_keys(recorded("json_on_gpu"), now) == {}
