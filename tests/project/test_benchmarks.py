"""The scripts in benchmarks/ mostly need a GPU. These tests keep them in step with the code."""

import importlib

import pytest
from conftest import ROOT
from tunable import SOURCE

NEED_TRITON = {"call", "liger_peers", "helion_peers"}
SCRIPTS = sorted({path.stem for path in (ROOT / "benchmarks").glob("*.py")} - NEED_TRITON)


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_imports_and_says_what_it_measures(name):
    assert importlib.import_module(name).__doc__


def test_the_guided_search_finds_a_good_sgemm_in_the_recorded_times(box):
    search = importlib.import_module("search")
    points, recorded = search.load(search.RECORDED / "sgemm-m1024-n1024-k1024.json")
    guide = search.Guide(search.features(points), seed=0)
    best = min(times.full_us for times in recorded.values())
    assert len(recorded) == 232
    assert search.replay(guide.rank, len(points), recorded) <= search.GOOD_RATIO * best


def test_each_of_the_other_formulas_has_a_plan(box):
    formulas = importlib.import_module("drawn").FORMULAS
    assert len(formulas) == 5
    assert box.run("plan", *formulas).code == 0


def test_each_row_of_the_drawn_shapes_names_a_line_of_the_plot():
    lines = {dot["work"] for dot in importlib.import_module("plot").read_dots()}
    assert {row.line for row in importlib.import_module("drawn").TARGETS} <= {None, *lines}


def test_drawn_shapes_are_judged_and_only_whole_lines_are_recorded(box, simulated, monkeypatch):
    drawn, plot = importlib.import_module("drawn"), importlib.import_module("plot")
    recipe = """
        source = "k.cu.j2"
        args = ["x: inout f32[rows, cols]"]
        params = { BLOCK = [128] }
        launch = { call = "k(x, rows * cols)", grid = 1, block = "BLOCK" }
        reference = { x = "x + 1" }
    """
    box.write("k.cu.j2", SOURCE)
    box.write("peer.toml", recipe)
    for name in ("fast", "slow"):
        box.write(f"{name}.toml", recipe + 'peers = { other = { recipe = "peer.toml" } }')
    box.write("alone.toml", recipe)
    times = {"fast": 500.0, "slow": 2000.0, "alone": 1000.0, "peer": 1000.0}
    simulated.cost = lambda plan: times[plan.config.recipe.name]
    simulated.noise = 0
    commands = []

    def bench(*arguments):
        commands.append(box.json("bench", *arguments).json)
        return commands[-1]

    lines = {"fast": "first", "slow": "first", "alone": "last"}
    rows = [drawn.Row(f"{name}.toml", "", "rows", 1.0, 0.8, line) for name, line in lines.items()]
    old = "work,peer,shape,ratio\nfirst,torch,a,1\nfirst,torch,b,1\nlast,cuBLAS,c,1\n"
    monkeypatch.setattr(plot, "RATIOS", box.write("drawn.csv", old))
    monkeypatch.setattr(drawn, "TARGETS", rows)
    monkeypatch.setattr(drawn, "draw", lambda *_: [(3, 40)])
    monkeypatch.setattr(drawn, "bench_on_gpu", bench)

    assert not drawn.main(["seed", "fast", "--record"])
    assert plot.RATIOS.read_text() == old
    assert drawn.main(["seed", "--record"])
    assert len(commands) == 2
    assert plot.RATIOS.read_text().splitlines()[1:] == [
        "first,torch,fast rows=3 cols=40,2.000",
        "first,torch,slow rows=3 cols=40,0.500",
        "last,cuBLAS,c,1",
    ]


def test_every_kernel_of_the_verdict_benchmark_has_a_plan_and_bugs(box):
    verdicts = importlib.import_module("verdicts")
    assert box.run("plan", verdicts.KERNELS).code == 0
    for recipe in verdicts.KERNELS.glob("*.toml"):
        sources = [bug.source for bug in verdicts.bugs_of(recipe)]
        assert sources and recipe.with_suffix(".cu").read_text() not in sources, recipe.name
