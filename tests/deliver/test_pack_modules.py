"""A project's own Python modules, in a wheel and in a repository for Hugging Face's `kernels`."""

import importlib.metadata
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from tunable import RECIPE, SOURCE

PROJECT = """
    name = "my_ops"
    version = "1.2.0"
    license = "MIT"
    modules = ["python"]
    requires = ["torch >= 2.8"]
"""
LAYERS = """
    import torch

    from . import k
    from .tools import steps


    class AddTwo(torch.nn.Module):
        def forward(self, x):
            for _ in range(steps()):
                k(x)
            return x
"""
TOOLS = """
    import pkgutil

    from .. import k


    def steps() -> int:
        return int(pkgutil.get_data(__name__, "steps, as text.txt") or b"")
"""


@pytest.fixture
def project(box):
    box.kernel(SOURCE, RECIPE)
    box.write("kbuild.toml", PROJECT)
    box.write("python/layers.py", LAYERS)
    box.write("python/tools/__init__.py", TOOLS)
    box.write("python/tools/steps, as text.txt", "2")
    return box


def pack(box, *options):
    return box.json("pack", "--allow-unverified", *options)


def python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def files_in(folder):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def test_modules_are_installed_and_imported_at_their_first_use(project):
    project.write("python/more.py", "import my_ops\nfrom my_ops import k")
    wheel = pack(project).json["wheel"]
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "site", wheel]
    subprocess.run(pip, check=True)
    (installed,) = importlib.metadata.distributions(path=["site"])
    assert (installed.requires, installed.metadata["License"]) == (["torch>=2.8"], "MIT")
    python("""if True:
        import sys
        sys.path.insert(0, "site")
        import my_ops
        assert "torch" not in sys.modules and "my_ops.tools" not in sys.modules
        assert my_ops.tools.steps() == 2 and my_ops.tools.k is my_ops.more.k is my_ops.k
        assert not hasattr(my_ops, "layer")
    """)
    manifest = json.loads(Path("site/my_ops/manifest.json").read_text())
    assert {"my_ops/layers.py", "my_ops/tools/steps, as text.txt"} <= manifest["files"].keys()


@pytest.mark.parametrize("package_format", ["wheel", "kernels"])
def test_only_a_module_s_content_changes_the_package(project, package_format):
    assert pack(project, "--format", package_format).code == 0
    before = files_in("dist")
    for ignored in ("__pycache__/layers.cpython-312.pyc", ".env", "tools/__init__.py~"):
        project.write(f"python/{ignored}", "1")
    layers = Path("python/layers.py")
    layers.write_bytes(layers.read_bytes().replace(b"\n", b"\r\n"))
    project.edit("kbuild.toml", '["python"]', '["python/tools", "python/layers.py", "python/"]')
    assert pack(project, "--format", package_format, "--out", "again").code == 0
    assert files_in("again") == before == files_in("dist")
    for file, old, new in (("python/layers.py", "AddTwo", "Add"), ("kbuild.toml", "2.8", "2.9")):
        project.edit(file, old, new)
        outcome = pack(project, "--format", package_format)
        assert outcome.code == 1 and "already holds my_ops 1.2.0" in outcome.err
        project.edit(file, new, old)
    assert files_in("dist") == before


@pytest.mark.parametrize(
    ("file", "text", "said"),
    [
        ("kbuild.toml", 'modules = "python/layer.py"', "did you mean `python/layers.py`"),
        ("kbuild.toml", 'modules = "k.cu.j2"', "is not a Python file or a folder"),
        ("kbuild.toml", 'modules = "."', "this folder holds the whole project"),
        ("kbuild.toml", "modules = [1]", "`modules` needs"),
        ("kbuild.toml", 'requires = "torch 2"', "kbuild.toml:1:13"),
        ("kbuild.toml", r'requires = "a @ file:///a\nName:b"', "is not a requirement"),
        ("python/layers.py", "x = 1\ndef f(:", "python/layers.py:2:1"),
        ("python/layers.py", "return 1", "'return' outside function"),
        ("python/layers.py", "x = 1\0", "bad Python"),
        ("python/layers.py", "from .. import k", "reaches outside the package"),
        ("python/k.py", "", "python/k.py has the name of the kernel `k`"),
        ("python/my-layers.py", "", "Python cannot import"),
        ("python/class.py", "", "Python cannot import"),
        ("python/tools.py", "", "python/tools and python/tools.py have the same name"),
        ("python/a\nb.txt", "", "cannot hold a file named"),
    ],
)
def test_a_bad_module_is_refused(project, file, text, said):
    project.write(file, text)
    outcome = pack(project)
    assert (outcome.code, Path("dist").exists()) == (2, False)
    assert said in outcome.err


def test_a_link_to_nothing_or_to_a_folder_above_is_refused(project):
    for target, said in (("nowhere", "is not a file or a folder"), ("..", "a folder above it")):
        os.symlink(target, "python/tools/link")
        assert said in pack(project).err
        os.remove("python/tools/link")


def test_no_module_can_replace_what_kbuild_generates(project):
    folder = Path(pack(project, "--format", "kernels").json["repository"], "build/torch-cuda")
    names = {path.name.partition(".")[0] for path in folder.iterdir()}
    code = "import sys, importlib; sys.path.insert(0, sys.argv[1]); print(*vars(importlib.import_module('torch-cuda')))"
    names |= set(python(code, folder.parent).split())
    assert {"load", "_plans", "kernels", "metadata"} <= names
    for name in names - {"layers", "tools"}:
        project.write(f"own/{name}.py", "")
        project.write("kbuild.toml", f'modules = "own/{name}.py"')
        outcome = pack(project)
        assert outcome.code == 2 and "rename it" in outcome.err, name


def test_an_import_of_a_kernel_that_is_not_packed_is_warned_of(project):
    assert "this imports" not in pack(project).err
    project.write("python/tools/more.py", "from . import own\nfrom .. import k, softmax")
    outcome = pack(project, "--version", "2")
    assert outcome.code == 0 and outcome.err.count("this imports") == 1
    assert "more.py:2:1: this imports `softmax`, which is not in the package" in outcome.err


def test_a_repository_has_the_wheel_s_files_in_the_variant_for_every_torch(project):
    options = ("--arch", "sm_80,sm_90a")
    outcome = pack(project, *options, "--format", "kernels")
    assert [path.name for path in Path("dist").iterdir()] == ["my_ops-1.2.0-kernels"]
    files = files_in(Path(outcome.json["repository"], "build/torch-cuda"))
    metadata, manifest = json.loads(files.pop("metadata.json")), files.pop("manifest.json")
    assert json.loads(manifest)["files"].keys() == files.keys()
    assert (metadata["name"], metadata["version"], metadata["license"]) == ("my-ops", 1, "MIT")
    assert metadata["backend"] == {"type": "cuda", "archs": ["8.0+PTX", "9.0a"]}
    with zipfile.ZipFile(pack(project, *options).json["wheel"]) as wheel:
        assert all(wheel.read(f"my_ops/{name}") == data for name, data in files.items())


def test_what_the_kernels_library_could_not_load_is_refused(project):
    assert "two characters" in pack(project, "--format", "kernels", "--name", "a").err
    project.edit("python/layers.py", "from . import k", "from my_ops import k")
    outcome = pack(project, "--format", "kernels")
    assert outcome.code == 2 and "layers.py:3:1" in outcome.err and "relative import" in outcome.err


def test_the_kernels_library_loads_two_builds_side_by_side(project):
    """The library checks the metadata and the files' digests, and warns of what it misses."""
    pytest.importorskip("kernels")
    pytest.importorskip("torch")
    first = pack(project, "--format", "kernels").json["repository"]
    project.write("python/tools/steps, as text.txt", "3")
    second = pack(project, "--format", "kernels", "--out", "other").json["repository"]
    code = """if True:
        import pathlib, sys, torch, kernels
        torch.version.cuda = torch.version.cuda or "12.8"  # It chooses the variant by this.
        first, second = (kernels.get_local_kernel(pathlib.Path(path)) for path in sys.argv[1:])
        assert (first.tools.steps(), second.tools.steps()) == (2, 3)
        assert issubclass(first.layers.AddTwo, torch.nn.Module) and first.layers.k is first.k
    """
    python(code, first, second)


@pytest.mark.gpu
def test_the_kernels_library_runs_a_kernel_and_a_layer(project):
    kernels, torch = pytest.importorskip("kernels"), pytest.importorskip("torch")
    project.edit("kbuild.toml", "name =", 'arch = ["sm_80", "sm_90"]\nname =')
    made = pack(project, "k", "softmax", "--set", "T=f32", "--format", "kernels")
    package = kernels.get_local_kernel(Path(made.json["repository"]))
    x = torch.randn(3, 5, 100, device="cuda")
    torch.testing.assert_close(package.softmax(x), x.softmax(-1))
    compiled = torch.compile(lambda x: package.softmax(x), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), x.softmax(-1))
    assert package.layers.AddTwo()(torch.zeros(300, device="cuda")).tolist() == [2] * 300
