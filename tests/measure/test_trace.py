"""The traced build, and what is made of a timeline."""

import json
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import ROOT
from simulated import InProcess

from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.deliver.report.perfetto import trace_json
from kbuild.deliver.report.timeline_page import page
from kbuild.device.emulator.execute import Executable, LaunchShape, Memory, RunOptions, address_of
from kbuild.device.protocol import DeviceInfo
from kbuild.device.worker import DeviceWorker
from kbuild.hardware.target import CARDS, Arch
from kbuild.measure.colocate.execute import Observed, Times, observe
from kbuild.measure.colocate.timeline import Timeline, TracedLaunch, observe_sharing
from kbuild.plan.config import configure
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project

# Blocks leave at once, in part, by `exit`, or after a wait that grows with their number.
EARLY = """
    __global__ void k(int* y) {
      const int block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
      if (block == 0 || (block % 2 && threadIdx.y == 0 && threadIdx.x < 7)) return;
      if (block == 2) asm volatile("exit;  // ret; }");
      BARRIER
      for (const long long start = clock64(); clock64() - start < 4000 * block;) {}
      y[block] = block;
    }
"""
RECIPE = 'args = ["y: out zero i32[12]"]\nlaunch = { grid = [2, 3, 2], block = [16, 3] }\n'


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_the_traced_build_records_every_block_and_computes_the_same(box, compiler):
    box.kernel(EARLY.replace("BARRIER", ""), RECIPE + f'compiler = "{compiler}"', "k.cu")
    config = configure(load_recipe(box.folder / "k.toml", Project(), SCHEDULES), {}, Arch(90))
    builder = Builder(lambda config: Cache(box.cache))
    plain, traced = (builder.build_one(replace(config, is_traced=t)) for t in (False, True))
    assert plain.entry != traced.entry and "kbuild_trace" not in plain.artifact.ptx
    assert box.json("compile", "k.toml").only["key"] == plain.entry.key

    symbol = traced.artifact.kernels[0].symbol
    memory = [Memory("y", np.zeros(48, np.uint8), 4), Memory("records", np.zeros(288, np.uint8), 8)]
    args = [address_of(memory, index).to_bytes(8, "little") for index in (0, 1)]
    shape = LaunchShape(
        (2, 3, 2), (16, 3, 1), (1, 1, 1), 0, sms=5, resident_clusters=5, workspace=0
    )
    executable = Executable(traced.artifact.ptx, [symbol], Cache(box.cache))
    executable.launch(
        symbol,
        args,
        memory,
        shape,
        RunOptions(10, 1),
        executable.new_log(),
        executable.new_history(),
    )
    assert memory[0].data.view(np.int32).tolist() == [0, 1, 0, *range(3, 12)]
    launch = TracedLaunch.of("k", "k", 0, memory[1].data)
    assert launch.sm.tolist() == [block % 5 for block in range(12)]
    assert np.all(np.diff(launch.start) > 0)
    lasted = launch.end - launch.start
    assert lasted.min() > 0 and np.all(lasted[3:] >= 4000 * np.arange(3, 12))


@pytest.mark.gpu
def test_a_plain_source_with_early_returns_on_a_gpu(box):
    box.kernel(EARLY.replace("BARRIER", "__syncthreads();"), RECIPE, "k.cu")
    outcome = box.json("trace", "k.toml", "--timeout", 5)
    assert (outcome.code, outcome.json["sms_used"]) == (0, 12), outcome.err
    events = json.loads((box.folder / "k.trace.json").read_text())["traceEvents"]
    lasted = {e["args"]["block"]: e["dur"] for e in events if e["ph"] == "X"}
    assert len(lasted) == 12
    assert max(lasted[0], lasted[2]) < lasted[5] < lasted[8] < lasted[11]


@pytest.mark.gpu
def test_an_unsplit_reduction_leaves_most_sms_idle(box):
    box.write("one.toml", (ROOT / "recipes/row_max.toml").read_text().replace("\nover =", "\nsplit = 1\nover ="))  # fmt: skip
    unsplit, split = (box.json("trace", name).json for name in ("one.toml", "row_max"))
    assert unsplit["sms_used"] == 16
    assert split["sms_used"] >= 100


def launch(run, *blocks):
    return TracedLaunch(run, run, 0, *np.array(blocks).T)


def test_slots_and_shares():
    a, b = launch("a", (0, 0, 60), (0, 10, 30), (0, 30, 40)), launch("b", (0, 50, 100), (1, 0, 20))
    timeline = Timeline("t", "card", 4, [a, b])
    assert timeline.slots().tolist() == [0, 1, 1, 1, 0]
    assert timeline.occupied() == (120 / 400, 10 / 400)


@pytest.mark.parametrize(
    ("lasts", "second", "sms", "seen"),
    [
        (10**6, [(1, 500, 900)], 2, True),
        (10**6, [(1, 10**6 + 9, 10**6 + 99)], 2, False),
        (10**6, [(2, 500, 900), (2, 500, 900), (2, 900, 1300)], 3, False),
        (10**6, [(2, 500, 900), (2, 500, 900)], 3, None),
        (1000, [(1, 2000, 3000)], 2, None),
    ],
    ids=["beside", "waited", "squeezed", "room for both", "too brief"],
)
def test_what_a_probe_shows(lasts, second, sms, seen):
    first = launch("a", (0, 0, lasts), (1, 0, lasts))
    assert observe_sharing(first, launch("b", *second), sms, per_sm=2) is seen


def busy_timeline(count, name="b"):
    """Eight slots on each of 132 SMs, each with blocks of 1 us: first of `a`, then of `name`."""
    block = np.arange(count)
    sm, start = block % 132, block // (8 * 132) * 1000 + 10**18
    halves = zip(("a", name), (slice(count // 2), slice(count // 2, None)), strict=True)
    launches = [
        TracedLaunch(run, run, 0, sm[part], start[part], start[part] + 1000) for run, part in halves
    ]
    return Timeline(name, "a card", 132, launches)


def test_perfetto_gets_slices_that_never_overlap_on_a_track():
    events = json.loads(trace_json(busy_timeline(5000, 'q"\\')))["traceEvents"]
    slices, ends = sorted((e for e in events if e["ph"] == "X"), key=lambda e: e["ts"]), {}
    assert (len(slices), slices[0]["ts"], slices[-1]["name"]) == (5000, 0, 'q"\\')
    for event in slices:
        assert event["ts"] >= ends.get(event["tid"], 0)
        ends[event["tid"]] = event["ts"] + event["dur"]
    assert len({e["args"]["name"] for e in events if e["name"] == "process_name"}) == 132


def test_the_page_in_a_browser(box, browse):
    name = "</script><b>k<1>&"
    (box.folder / "t.html").write_bytes(page(busy_timeline(100_000, name), ["<i>note"]))
    tab = browse(box.folder / "t.html")
    assert (tab.inner_text("h1"), tab.inner_text("p")) == (name, "a card · <i>note")
    area = tab.locator("canvas").bounding_box()

    def point(across, down):
        tab.mouse.move(area["x"] + 56 + across * (area["width"] - 56), area["y"] + 22 + down * (area["height"] - 22))  # fmt: skip

    def colours():
        tab.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")  # fmt: skip
        line = "canvas.getContext('2d').getImageData(56, 23, canvas.width - 56, 1).data"
        return {f"{pixel & 0xFFFFFF:06x}" for pixel in tab.evaluate(f"[...new Uint32Array({line}.buffer)]")}  # fmt: skip

    blue, orange = "b27200", "009fe6"
    assert {blue, orange} <= colours()
    point(0.9, 0.5 + 0.3 / 132)
    assert tab.inner_text("#tip").startswith(f"{name}\nlaunch 1, block ")
    assert ", SM 66\n" in tab.inner_text("#tip") and tab.inner_text("#tip").endswith("for 1 µs")
    tab.mouse.wheel(0, -800)
    assert {blue, orange} & colours() == {orange}
    for _ in range(6):
        point(0.01, 0.5)
        tab.mouse.down()
        point(0.99, 0.5)
        tab.mouse.up()
    assert {blue, orange} & colours() == {blue}
    tab.dblclick("canvas")
    assert {blue, orange} <= colours()


def test_a_trace_needs_a_gpu(box):
    outcome = box.json("trace", "sgemm_fp64", "--device", "cpu")
    assert (outcome.code, outcome.statuses) == (3, ["not_run"] * 2)
    assert list(box.folder.iterdir()) == []


@pytest.fixture
def pretend(box):
    """A machine on whose GPU every scenario gives the same observations."""

    class Pretend(InProcess):
        def call(self, function, args, kwargs):
            if function is not observe:
                return super().call(function, args, kwargs)
            workloads, predictions, _ = args
            launches = [launch(w.name, (0, 0, 1000), (i + 1, 500, 2000)) for i, w in enumerate(workloads)]  # fmt: skip
            alone = [] if predictions is None else [10.0] * len(workloads)
            times = [Times([25.0] * len(workloads), total) for total in (40.0, 42.0)]
            return Observed(*times, launches, alone, [True] * len(predictions or ()))

    gpu = SimpleNamespace(info=DeviceInfo("cuda", "H100", CARDS["H100"]))
    box.machine = SimpleNamespace(has_gpu=lambda: True, process=lambda kind, index: Pretend(gpu))
    return box


def test_a_trace_reports_its_overhead_and_a_change_of_occupancy(pretend, monkeypatch):
    from kbuild.measure.colocate import run

    def heavier(*arguments):
        (workload,) = prepare(*arguments)
        (traced,) = workload.traced.launches
        traced.function = replace(traced.function, registers=100)
        return [workload]

    prepare = run.prepare
    monkeypatch.setattr(run, "prepare", heavier)
    outcome = pretend.run("trace", "fp64_multiply", "--out", "a b")
    assert outcome.code == 0
    assert "tracing changes the time by +5.0%: 42.0 us, against 40.0 us without" in outcome.out
    assert "tracing changes the occupancy of `fp64_multiply` from 16 to 4" in outcome.err
    assert {path.name for path in (pretend.folder / "a b").iterdir()} == {"fp64_multiply.html", "fp64_multiply.trace.json"}  # fmt: skip


def test_a_trace_runs_none_of_the_recipes_python(pretend):
    outcome = pretend.run("trace", "fp64_multiply", "--set", "x=open('ran', 'w').fileno()")
    assert (outcome.code, list(pretend.folder.iterdir())) == (2, [])


def test_colocate_says_when_a_prediction_failed_and_checks_the_slowdown(pretend):
    runs = "".join(f'[[run]]\nname = "{n}"\nrecipe = "fp64_multiply"\ncarveout = {c}\n' for n, c in (("a", 100), ("b", 0)))  # fmt: skip
    pretend.write("s.toml", runs + "[require]\nshare = true\nmax_slowdown = 2")
    outcome = pretend.run("colocate", "s.toml")
    assert "can b start beside a? no" in outcome.out
    assert "measured: it did, so the prediction FAILED" in outcome.out
    assert (outcome.code, outcome.err.count("takes 2.50 times as long as alone")) == (1, 2)
    assert "cannot start" not in outcome.err  # what was measured counts


@pytest.mark.gpu
def test_more_launches_than_a_queue_holds_and_two_runs_on_one_stream(box):
    run = '[[run]]\nrecipe = "fp64_multiply"\nset = { n = 256, iterations = 10 }\n'
    keys = [
        'name = "a"\nstream = 1\nrepeats = 1500',
        'name = "b"\nstream = 1',
        'name = "c"\npriority = 2',
    ]
    box.write("s.toml", "".join(f"{run}{more}\n" for more in keys))
    outcome = box.json("trace", "s.toml")
    assert [len(result["launches"]) for result in outcome.results] == [1500, 1, 1], outcome.err
    events = [e for e in json.loads((box.folder / "s.trace.json").read_text())["traceEvents"] if e["ph"] == "X"]  # fmt: skip
    assert max(e["ts"] for e in events if e["cat"] == "a") < min(e["ts"] for e in events if e["cat"] == "b")  # fmt: skip


def priorities(device):
    from cuda.bindings import driver

    with device.scope() as scope:
        streams = device.gated_streams(scope, {"low": 0, "high": 2})
        return [driver.cuStreamGetPriority(streams.handle(name))[1] for name in ("low", "high")]


@pytest.mark.gpu
def test_priorities_reach_the_driver():
    with closing(DeviceWorker.first("cuda")) as remote:
        assert remote.call(priorities) == [0, -2]
