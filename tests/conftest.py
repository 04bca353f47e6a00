import fcntl
import gc
import json
import os
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
from forking import ForkedWorker, ForkServer
from hypothesis import settings
from shared_compiles import share_compiles
from simulated import SimulatedGpu
from tensors import load, place, randn, torch, way  # noqa: F401  (fixtures)

from kbuild.build.cache.store import Cache
from kbuild.build.toolchain import find_compiler
from kbuild.cli.app import run
from kbuild.device.emulator.host_libraries import load_machine
from kbuild.hardware.detect import gpu_present

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "tests" / "examples"
KBUILD = [sys.executable, "-m", "kbuild"]

# Inductor would otherwise compile a probe for each set of vector instructions, and precompile its
# headers. That takes far longer than the one small function that the tests have it build.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
os.environ.setdefault("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the quick tier of tests")


def quick_tier(items):
    """Choose the tests of `--quick`, so that a new file or package is covered with no marking.

    They are every test that needs no sandbox, the first of each file that does, and those marked
    `quick`. A test marked `slow` or `gpu` is never among them.
    """
    sampled_files = set()
    for item in items:
        if item.get_closest_marker("slow") or item.get_closest_marker("gpu"):
            continue
        if "box" not in item.fixturenames or item.get_closest_marker("quick"):
            yield item
        elif item.path not in sampled_files:
            sampled_files.add(item.path)
            yield item


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        chosen = dict.fromkeys(quick_tier(items))
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = chosen


def pytest_collection_finish():
    # As in `kbuild.cli.main`: each full collection would otherwise go through all imported modules.
    gc.collect()
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_runtest_logfinish():
    # The same goes for what a test leaves behind, such as torch's modules and kbuild's memos.
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_present():
        pytest.skip("no NVIDIA GPU")


@pytest.fixture(autouse=True)
def turn_on_the_gpu(request, tmp_path_factory):
    """A test marked `gpu(alone=True)` watches SMs, so no other may use the card meanwhile."""
    marker = request.node.get_closest_marker("gpu")
    if marker is None or "PYTEST_XDIST_WORKER" not in os.environ:
        yield
        return
    with open(tmp_path_factory.getbasetemp().parent / "gpu.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if marker.kwargs.get("alone") else fcntl.LOCK_SH)
        yield


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def results(self):
        return self.json["results"]

    @property
    def statuses(self):
        return [result["status"] for result in self.results]

    @property
    def only(self):
        assert len(self.results) == 1, self.out + self.err
        return self.results[0]


class Sandbox:
    """An empty working folder with a cache, and the command line to use in it."""

    def __init__(self, folder, capfd):
        self.folder = folder
        self.cache = Path(os.environ["KBUILD_CACHE_DIR"])
        self.machine = None  # supplies the devices of `run`; None stands for this machine
        self._capfd = capfd

    def write(self, name, text):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    def edit(self, name, old, new):
        text = Path(name).read_text()
        assert old in text
        Path(name).write_text(text.replace(old, new))

    def examples(self):
        shutil.copytree(EXAMPLES, Path(), dirs_exist_ok=True)

    def kernel(self, cuda, recipe, source="k.cu.j2"):
        """Write the recipe k.toml and its source."""
        self.write(source, cuda)
        self.write("k.toml", f'source = "{source}"\n' + textwrap.dedent(recipe).lstrip("\n"))

    def run(self, *arguments):
        self._capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            run([str(argument) for argument in arguments], self.machine)
        return Outcome(stop.value.code, *self._capfd.readouterr())

    def json(self, *arguments):
        return self.run(*arguments, "--json")

    def spawn(self, *arguments, **options):
        done = subprocess.run(
            [*KBUILD, *map(str, arguments)], capture_output=True, text=True, **options
        )
        return Outcome(done.returncode, done.stdout, done.stderr)

    def entries(self):
        return Cache(self.cache).entries()


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """A temporary folder that all of this run's xdist workers have in common."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def starting_cache(run_folder):
    """The cache that every test starts from. It has the compilers' versions and the emulator."""
    cache = Cache(run_folder / "starting-cache")
    with open(run_folder / "starting-cache.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # One worker builds it, and the others find it built.
        for name in ("nvrtc", "nvcc"):
            find_compiler(name, cache.memo)
        load_machine(cache)
        if not (run_folder / "shared-cache").exists():
            shutil.copytree(cache.root, run_folder / "shared-cache")
    return cache.root


@pytest.fixture(scope="session")
def fork_server():
    with closing(ForkServer()) as server:
        yield server


def share(cache, run_folder, folder):
    """Make one folder of a test's cache a link to the one that the whole run shares."""
    link, shared = cache / "v1" / folder, run_folder / "shared-cache/v1" / folder
    if link.resolve() != shared.resolve():
        shared.mkdir(parents=True, exist_ok=True)
        link.parent.mkdir(exist_ok=True)
        shutil.rmtree(link, ignore_errors=True)
        link.symlink_to(shared)


@pytest.fixture
def box(request, tmp_path, monkeypatch, capfd, starting_cache, run_folder, fork_server):
    """A sandbox. Its verdicts and tuning records are its own, but compiled code is shared.

    A test that counts builds, or that looks into the cache or damages it, is marked `own_cache`.
    One that uses the recorder also gets its own, since the recorder learns every kernel there.
    That cache is still filled from the compiles that the run has already done.
    """
    cache = tmp_path / "cache"
    shutil.copytree(starting_cache, cache)
    if not request.node.get_closest_marker("own_cache"):
        share_compiles(monkeypatch, cache, run_folder / "compiles")
        if "recorder" not in request.fixturenames:
            share(cache, run_folder, "artifacts")
            share(cache, run_folder, "host")
            (cache / "v1/size").write_text("0\n")  # Without a tally, kbuild would size every entry.
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("KBUILD_CACHE_DIR", str(cache))
    for name in ("KBUILD_REMOTE", "KBUILD_REMOTE_WRITE", "KBUILD_CACHE_LIMIT", "KBUILD_CUDA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("kbuild.plan.selection.local_arch", lambda: None)
    if not gpu_present():
        for module in ("kbuild.build.pool", "kbuild.device.machine"):
            monkeypatch.setattr(f"{module}.Worker", partial(ForkedWorker, fork_server))
    return Sandbox(tmp_path / "work", capfd)


@pytest.fixture
def shared_cache(box, run_folder):
    """Lets a test that has its own cache still share the artifacts of the shipped recipes."""
    for recipe in (ROOT / "recipes").glob("*.toml"):
        share(box.cache, run_folder, f"artifacts/{recipe.stem}")


@pytest.fixture
def unoptimised_cxx(tmp_path, monkeypatch):
    """For a test that builds the emulator anew, and gives it little to do."""
    wrapper = tmp_path / "unoptimised-g++"
    wrapper.write_text('#!/bin/sh\nexec g++ "$@" -O0\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CXX", str(wrapper))
    return wrapper


@pytest.fixture
def browse():
    """Opens a file in Chromium. The page must raise no error, and fetch nothing."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        pytest.skip("no Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        tab = playwright.chromium.launch(executable_path=browser, args=quiet).new_page()
        problems, fetched = [], []
        tab.on("pageerror", problems.append)
        tab.on("request", lambda request: fetched.append(request.url))
        yield lambda path: tab.goto(path.absolute().as_uri()) and tab
    assert (problems, len(fetched)) == ([], 1)


@pytest.fixture
def recorder(tmp_path_factory, monkeypatch):
    from recording import Recorder, build_driver

    folder = tmp_path_factory.getbasetemp()
    path = folder / "libcuda.so"
    return Recorder(path if path.exists() else build_driver(folder), monkeypatch)


@pytest.fixture
def simulated(box):
    box.machine = SimulatedGpu()
    return box.machine


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request):
    """For tests that need times, whatever they are."""
    return request.getfixturevalue("simulated") if request.param == "simulated" else None


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
