"""Damaged files give an exit code and a message, never a traceback. FUZZ=N tries N times as many."""

import copy
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import tomli
from conftest import ROOT
from tunable import RECIPE, SOURCE

from kbuild.build.cache.manifest import _digest

SCALE = int(os.environ.get("FUZZ", 1))
ODD = [0, -1, 1, 2**31, 2**63 - 1, -(2**63), 0.5, 1e308, float("nan"), float("inf"), True]
ODD += ["", " ", "../x", "n", "0", "-1", "2**62", "1/0", "f16", "auto", "\0", "é", "x: f32[", "a.b"]
ODD += [[], [[]], [1, "a"], [{}], {}, {"a": {}}, {"n": 1}]


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutate(document, draw, odd=ODD):
    """With one or two values dropped, copied from elsewhere, misspelt or replaced."""
    document = copy.deepcopy(document)
    for _ in range(draw.choice((1, 1, 2))):
        found = list(places(document))
        (holder, key), (other, other_key) = draw.choice(found), draw.choice(found)
        old, how = holder[key], draw.random()
        if how < 0.15:
            del holder[key]
        elif how < 0.35:
            holder[key] = copy.deepcopy(other[other_key])
        elif how < 0.6 and isinstance(old, str) and old:
            at = draw.randrange(len(old))
            holder[key] = old[:at] + draw.choice(["", *"()[]<>,:-.0n ", "**99"]) + old[at + 1 :]
        else:
            holder[key] = copy.deepcopy(draw.choice(odd))
    return document


def toml(value, is_top=True):
    if isinstance(value, dict):
        pairs = [f"{json.dumps(key)} = {toml(item, False)}" for key, item in value.items()]
        return "\n".join(pairs) if is_top else f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(toml(item, False) for item in value)}]"
    return repr(value) if isinstance(value, float) else json.dumps(value)


def survive(box, path, texts, *commands):
    codes = set()
    for text in texts:
        Path(path).write_text(text)
        for command in commands:
            try:
                outcome = box.json(*command)
            except Exception as error:
                raise AssertionError(f"{command} on:\n{text}") from error
            assert outcome.json["ok"] or "error" in outcome.err, text
            codes.add(outcome.code)
    assert codes <= {0, 1, 2, 3}
    return codes


@pytest.mark.parametrize("name", ["row_max", "softmax", "sgemm", "gemm_bf16", "saxpy"])
def test_recipes(box, name):
    shutil.copytree(ROOT / "recipes", ".", dirs_exist_ok=True)
    recipe, draw = tomli.loads(Path(f"{name}.toml").read_text()), random.Random(name)
    texts = (toml(mutate(recipe, draw)) for _ in range(40 * SCALE))
    assert survive(box, "k.toml", texts, ["plan", "k.toml"]) >= {0, 2}


def test_a_base_recipe(box):
    shutil.copytree(ROOT / "recipes", ".", dirs_exist_ok=True)
    path = Path("common/gemm_wgmma.toml")
    base, draw = tomli.loads(path.read_text()), random.Random(0)
    texts = (toml(mutate(base, draw)) for _ in range(30 * SCALE))
    assert survive(box, path, texts, ["plan", "gemm_bf16.toml"]) >= {0, 2}


def test_project_files(box):
    project = {"name": "p", "version": "1", "recipes": ["."], "templates": ".", "arch": ["sm_90"]}
    project |= {"flags": ["-DA"], "include": ["."], "cache": "c", "cache_limit": "1GB"}
    project |= {"remote": {"url": "r", "write": True, "timeout": 1, "options": {}}}
    box.kernel(SOURCE, RECIPE)
    draw = random.Random(0)
    texts = (toml(mutate(project, draw)) for _ in range(50 * SCALE))
    assert survive(box, "kbuild.toml", texts, ["plan"]) >= {0, 2}


def test_locks(box):
    shutil.copy(ROOT / "recipes/row_max.toml", ".")
    lock, draw = tomli.loads((ROOT / "kbuild.lock").read_text()), random.Random(0)
    lock.pop("rule", None)  # `test_rules` has those
    own = [w | {"file": "row_max.toml"} for w in lock["tuned"] if w["recipe"] == "row_max"]
    texts = (toml(mutate(lock | {"tuned": own[:2]}, draw)) for _ in range(60 * SCALE))
    assert survive(box, "kbuild.lock", texts, ["plan", "row_max.toml"]) >= {0, 2}


def test_rules(box):
    box.kernel(SOURCE, RECIPE)
    lock, draw = tomli.loads((ROOT / "tests/formats/lock-v2.toml").read_text()), random.Random(0)
    choice = {"params": {"BLOCK": 128}, "when": "n > 8", "cost": "1.5 * n", "case": {"n": 9}, "digests": ["a:b:c"]}  # fmt: skip
    rule = lock["rule"][0] | {"recipe": "k", "file": "k.toml", "variants": {}, "choice": [choice] * 2}  # fmt: skip
    texts = (toml(lock | {"rule": [mutate(rule, draw)]}) for _ in range(40 * SCALE))
    assert survive(box, "kbuild.lock", texts, ["plan", "k.toml"]) >= {0, 2}


def json_texts(document, count, finish=lambda document: document):
    draw = random.Random(0)
    return (json.dumps(finish(mutate(document, draw, [*ODD, None]))) for _ in range(count * SCALE))


@pytest.mark.own_cache
def test_cache_manifests_even_with_a_checksum_that_fits(box):
    box.kernel(SOURCE, RECIPE)
    path = Path(box.json("compile", "k.toml").only["cubin"]).with_name("manifest.json")
    manifest = json.loads(path.read_text())
    del manifest["checksum"]
    texts = json_texts(manifest, 40, lambda m: {**m, "checksum": _digest(m)})
    assert survive(box, path, texts, ["cache", "list"], ["cache", "verify"]) >= {0, 1}


def test_package_manifests_and_saved_results(box):
    box.kernel(SOURCE, RECIPE)
    pack = ["pack", "k.toml", "--allow-unverified"]
    assert box.run(*pack).code == 0
    (path,) = Path("dist").glob("*/manifest.json")
    assert survive(box, path, json_texts(json.loads(path.read_text()), 15), pack) >= {1}
    saved = json.loads((ROOT / "tests/formats/bench-v1-gpu.json").read_text())
    assert survive(box, "b.json", json_texts(saved, 10), ["report", "--from", "b.json"]) >= {0}
