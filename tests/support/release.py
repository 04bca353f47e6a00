"""Observe what kbuild shows its users, in the form that tests/formats/release-0.1.0 stores.

The record was made by running these functions against the release, and the tests run them against
today's code. So they use only the command line and `kbuild.load`, and import nothing else of kbuild.
"""

import ast
import hashlib
import itertools
import json
import re
import shutil
import zipfile
from pathlib import Path

import tomli
from recording import SCRATCH, Array
from tunable import RECIPE, SOURCE, STRUCTS, STRUCTS_RECIPE

import kbuild

RECORD = Path(__file__).parent.parent / "formats/release-0.1.0"
PROJECT = RECORD / "project"
RECIPES = sorted(path.stem for path in (PROJECT / "recipes").glob("*.toml"))
# Each case is planned with each of these, and has one digest for each.
PLAN_OPTIONS = (
    ["--target=H100"],
    ["--target=H100", "--no-lock"],
    ["--target=A100"],
    ["--target=A100", "--no-lock"],
)


def copy_project():
    """Make the working folder a user's project that holds copies of the released files."""
    shutil.copytree(PROJECT, Path(), dirs_exist_ok=True)


def read_recipe(name, folder=PROJECT):
    return tomli.loads((folder / f"recipes/{name}.toml").read_text())


def set_options(bindings):
    """Return `--set` options for bindings whose values may be lists."""
    options = []
    for name, values in bindings.items():
        for value in values if isinstance(values, list) else [values]:
            options.append(f"--set={name}={value}")
    return options


def describe(bindings):
    return " ".join(f"{name}={value}" for name, value in bindings.items())


def walk(value, path=""):
    """Yield the path and the value of everything in a JSON value. A list's items share a path."""
    yield path, value
    if isinstance(value, dict):
        for key, member in value.items():
            yield from walk(member, f"{path}/{key}")
    elif isinstance(value, list):
        for item in value:
            yield from walk(item, f"{path}[]")


def keep_only(value, paths, path=""):
    """Return a JSON value without the keys that `paths` lacks: a later version may add keys."""
    if isinstance(value, dict):
        kept = {key: f"{path}/{key}" for key in value if f"{path}/{key}" in paths}
        return {key: keep_only(value[key], paths, inner) for key, inner in kept.items()}
    if isinstance(value, list):
        return [keep_only(item, paths, f"{path}[]") for item in value]
    return value


# Plans


def _plan_requests(recipe):
    """Yield the bindings of each `plan` command: every case, then other choices at a bench case."""
    variants = recipe.get("variants", {})
    yield variants  # `plan` takes the first bench case by itself
    for entry in (*recipe["bench"], *recipe["cases"]):
        yield variants | entry
    first = {name: values[0] for name, values in variants.items()} | recipe["bench"][0]
    for name, values in recipe.get("params", {}).items():
        for value in values:
            yield first | {name: value}
    if "reduction" in recipe:
        for finish, split in itertools.product(("second-kernel", "last-block", "cluster"), (1, 8)):
            yield first | {"reduction.finish": finish, "reduction.split": split}
        yield first | {"reduction.threads": 128}


def plans(box, name):
    """Return, for a label of each case, its `plan --json` result under each of PLAN_OPTIONS."""
    found = {}
    for bindings in _plan_requests(read_recipe(name)):
        for column, options in enumerate(PLAN_OPTIONS):
            for result in box.json("plan", name, *set_options(bindings), *options).results:
                # These are prose, and may be reworded.
                result["notes"] = len(result.get("notes", ()))
                result.pop("message", None)
                chosen = bindings | result["variants"] | result.get("case", {})
                label = describe({key: chosen[key] for key in bindings}) or "as listed"
                found.setdefault(label, [None] * len(PLAN_OPTIONS))[column] = result
    return found


def summarize_plans(results, paths):
    """Return one line: a digest of each result, and then the first result's launches in clear."""
    words = []
    for result in results:
        if result is None:
            words.append("-")
        elif result["status"] != "ok":
            words.append(result["status"])
        else:
            text = json.dumps(keep_only(result, paths), sort_keys=True)
            words.append(hashlib.sha256(text.encode()).hexdigest()[:6])
    for launch in (results[0] or {}).get("launches", ()):
        grid, block = ("x".join(map(str, launch[key])) for key in ("grid", "block"))
        shape = f"{grid},{block},{launch['smem']}".replace("x1x1,", ",")
        words.append(f"{launch['kernel'] or ''}<<<{shape}>>>")
    return " ".join(words)


# Launches


def _spell_call(notes, kernel_names):
    """Return a call's work on the stream, without the image's identity or the scratch's address."""
    lines = []
    for kind, _stream, *words in notes:
        if kind == "launch":
            symbol, _image, grid, block, smem, attributes, *parameters = words
            attributes = ";".join(sorted(filter(None, attributes.split(";"))))
            parameters = [re.sub(r"^\w{12}0010$", "scratch", word) for word in parameters]
            shape = f"grid={grid} block={block} smem={smem} attributes={attributes}"
            lines.append(" ".join([kernel_names[symbol], shape, *parameters]))
        elif kind not in ("allocate", "free") and int(words[0]) < SCRATCH:
            lines.append(" ".join([kind, *words]))
    return lines


def _launch_cases(recipe, variants):
    """Yield the bench cases, and the last case of each entry of `cases`, for these variants."""
    for entry in (*recipe["bench"], *recipe["cases"]):
        case = {key: v[-1] if isinstance(v, list) else v for key, v in entry.items()}
        yield {key: v for key, v in case.items() if key not in recipe.get("params", {})} | variants


def launches(box, recorder, name, entries):
    """Return what reaches the driver through `kbuild.load`. `entries()` lists the recipe's cache."""
    recipe = read_recipe(name)
    bench = recipe["bench"][0]
    variants = {key: bench.get(key, v[0]) for key, v in recipe.get("variants", {}).items()}
    scalars = [arg.partition(":")[0] for arg in recipe["args"] if "[" not in arg]
    assert box.run("compile", name, *set_options(variants)).code == 0
    recorder.learn(entries())
    kernel_names = {k.symbol: k.name for entry in entries() for k in entry.read().kernels}
    kernel, found = kbuild.load(name, device="cuda", **variants), {}
    for case in _launch_cases(recipe, variants):
        plan = box.json("plan", name, *set_options(case), "--target=H100").only
        arguments = {key: plan["values"][key] for key in scalars}
        for index, buffer in enumerate(plan["buffers"]):
            if buffer["role"] != "scratch":
                offset = plan["values"][f"{buffer['name']}.alignment"] % 256
                address = ((index + 1) << 44) + offset
                array = Array(buffer["shape"], buffer["dtype"], address, recorder.ordinal)
                arguments[buffer["name"]] = array
        recorder.notes()
        kernel(**arguments)
        found[describe(case)] = _spell_call(recorder.notes(), kernel_names)
    return found


# Packages


def package_interface(box, name):
    """Return the C declarations and the Python signatures of a package of one shipped recipe."""
    made = box.json("pack", name, "--name=p", "--version=1", "--allow-unverified", "--no-lock")
    assert made.code == 0, made.err
    header = Path(made.json["library"], "p.h").read_text()
    header = re.sub(r"/\*.*?\*/|^#.*?$", "", header, flags=re.DOTALL | re.MULTILINE)
    header = " ".join(header.split()).replace("( ", "(")
    declarations = re.findall(r"(?:const char\*|CUresult) p_\w+\(.*?\)", header)
    for constants, enum in re.findall(r"typedef enum \{(.*?)\} (\w+);", header):
        declarations += [f"{enum}: {each}" for each in re.findall(r"\w+ = \d+", constants)]
    with zipfile.ZipFile(made.json["wheel"]) as wheel:
        module = ast.parse(wheel.read("p/__init__.py"))
    functions = [node for node in module.body if isinstance(node, ast.FunctionDef)]
    return {"c": declarations, "python": {node.name: _signature(node) for node in functions}}


def _signature(function):
    """Leave out the parameters' annotations, since one that lists variants may grow."""
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"({ast.unparse(function.args)}) -> {ast.unparse(function.returns)}"


# Keys in the cache


def cache_key(box, compiler):
    """Return the key of a plain .cu recipe, and what it was made from."""
    result = box.json("compile", "fp64_multiply", "--no-lock", f"--compiler={compiler}").only
    manifest = json.loads(Path(result["cubin"]).with_name("manifest.json").read_text())
    return {"key": result["key"], "inputs": manifest["inputs"]}


def tuning_records(box):
    """Return the name of the file in which `tune` keeps its records, and what finds each again."""
    box.write("reference.py", "def x(x):\n    return x + 1\n")
    recipe = RECIPE.replace(
        '"x + 1" }', '"reference.py:x" }\n    tolerance = { x = { rtol = 1e-5 } }'
    )
    box.kernel(SOURCE, recipe)
    assert box.run("tune", "k.toml").code == 0
    (path,) = box.cache.glob("v1/tuning/k/*.jsonl")
    records = [json.loads(line) for line in path.read_text().splitlines() if line]
    manifest = json.loads(next(box.cache.glob("v1/artifacts/k/*/manifest.json")).read_text())
    return {
        "versions": manifest["inputs"]["versions"],
        "file": path.name,
        "records": [{key: each[key] for key in ("key", "choices", "space")} for each in records],
    }


# What users type

COMMANDS = (
    *("init", "list", "plan", "render", "compile", "inspect", "occupancy", "verify", "bench"),
    *("tune", "report", "pack", "colocate", "trace", "schema", "doctor"),
    *("cache list", "cache verify", "cache prune", "cache push"),
)


def vocabulary(box):
    """Return the options of each command, and the keys of a recipe and of kbuild.toml."""
    found = {}
    for command in COMMANDS:
        text = box.run(*command.split(), "--help").out
        declarations = " ".join(re.findall(r"(?m)^  (-.*?)(?:  |$)", text))
        found[command] = sorted(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", declarations))
    for file, options in (("a recipe", []), ("kbuild.toml", ["--project"])):
        schema = json.loads(box.run("schema", *options).out)
        paths = [path for path, _ in walk(schema)]
        keys = {".".join(re.findall(r"/properties/([^/]+)", path)) for path in paths}
        found[file] = sorted(keys - {""})
    return found


# The keys of each command's JSON

# The commands of a group run in order, in one folder.
COMMANDS_WITHOUT_GPU = (
    "list k.toml",
    "plan k.toml",
    "plan structs.toml",
    "plan missing.toml",
    "render k.toml",
    "compile k.toml",
    "compile k.toml --set BLOCK=128 --explain",
    "compile broken.toml",
    "inspect k.toml --ptx --sass",
    "inspect k.toml --set BLOCK=64 --set BLOCK=128 --diff",
    "occupancy k.toml",
    "verify k.toml --device cpu",
    "verify wrong.toml --device cpu --no-edges",
    "bench k.toml --device cpu --save counts.json",
    "bench k.toml --device cpu --against counts.json",
    "tune k.toml --dry-run --target H100",
    "report k.toml --device cpu",
    "pack k.toml",
    "colocate scenarios/pair.toml --device cpu",
    "cache list",
    "cache verify",
    "cache prune --all --dry-run",
    "doctor",
    "init own.cu",
)
COMMANDS_ON_SIMULATED_GPU = (
    "verify k.toml --no-edges",
    "bench k.toml --save times.json",
    "bench k.toml --against times.json",
    "tune k.toml",
    "compile k.toml --locked",
    "plan k.toml --target H100",
    "report k.toml",
)
_JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string"}


def json_keys(box, commands):
    """Return each command's exit code, and the path and type of each value that it prints."""
    box.kernel(SOURCE, RECIPE)
    own = Path("k.toml").read_text()
    box.write("wrong.toml", own.replace('"x + 1"', '"x + 2"'))
    box.write("broken.toml", own.replace("k.cu.j2", "broken.cu.j2"))
    box.write("broken.cu.j2", SOURCE.replace("x[i]", "y[i]"))
    box.write("structs.cu.j2", STRUCTS)
    box.write("structs.toml", '    source = "structs.cu.j2"' + STRUCTS_RECIPE)
    box.write("own.cu", "__global__ void own(float* x, int n) { x[0] = n; }")
    runs = [f'[[run]]\nname = "{name}"\nrecipe = "../k.toml"\n' for name in ("a", "b")]
    box.write("scenarios/pair.toml", "".join(runs))
    found = {}
    for command in commands:
        outcome = box.json(*command.split())
        keys = {
            f"{path}: {_JSON_TYPES[type(value)]}" if type(value) in _JSON_TYPES else path
            for path, value in walk(outcome.json)
        }
        if command != "doctor":  # its exit code depends on the machine
            keys.add(f"exit code {outcome.code}")
        found[command] = sorted(keys - {""})
    return found
