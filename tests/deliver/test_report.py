import json
from pathlib import Path

import pytest
from conftest import ROOT
from tunable import RECIPE, SOURCE, by_block

HOSTILE = "</script><b>x&\"'%{y}"


@pytest.fixture
def tuned(box, simulated):
    simulated.cost = by_block({64: 1000.0, 128: 800.0, 256: 900.0})
    box.kernel(SOURCE, RECIPE + f'flops = "n"\npeers = {{ {json.dumps(HOSTILE)} = {{ recipe = "twin.toml" }} }}')  # fmt: skip
    box.write("twin.toml", 'source = "k.cu.j2"' + RECIPE)
    assert box.run("tune", "k.toml").code == 0


def test_the_page_draws_every_chart_in_a_browser(box, tuned, browse):
    outcome = box.json("report", "k.toml", "--out", "site")
    assert (outcome.code, outcome.json["page"]) == (0, str(box.folder / "site" / "report.html"))
    assert {r["command"] for r in outcome.results} == {"compile", "verify", "bench", "tune"}
    assert [r["case"]["n"] for r in outcome.results if r.get("swept")] == [250, 62, 15, 3]
    tab = browse(Path(outcome.json["page"]))
    for section in ("peers", "roofline", "shapes", "tuning"):
        tab.wait_for_selector(f".{section} .point")
    assert tab.locator(".peers .legendtext").all_text_contents() == ["kbuild", HOSTILE]
    own, peer = (bar.bounding_box()["width"] for bar in tab.locator(".peers .point path").all())
    assert own / peer == pytest.approx(1000 / 800, rel=0.02)
    assert tab.locator(".roofline .point").count() == 5
    assert tab.locator(".shapes .point").count() == 5 + 5 + 1
    assert tab.locator(".tuning .point").count() == 3 + 2 + 3
    assert "k BLOCK=128 sm_90" in tab.inner_text(".resources")
    assert tab.locator("#verdicts tr.pass").count() == 2 and "problem" not in tab.inner_text("#summary")  # fmt: skip


def test_with_no_gpu_it_shows_counts_and_no_time(box):
    box.kernel(SOURCE, RECIPE)
    assert box.run("report", "k.toml", "--device", "cpu", "--out", "a.html").code == 0
    text = Path("a.html").read_text()
    assert "Nothing was timed: the CPU device gives counts" in text and "µs" not in text
    assert '<td class="n">8,000' in text and "<script" not in text


def test_a_failure_is_on_the_page_and_in_the_exit_code(box):
    box.kernel(SOURCE.replace("+= 1", "+= 2"), RECIPE)
    assert box.run("report", "k.toml", "--device", "cpu").code == 1
    text = Path("report.html").read_text()
    assert '<tr class="fail">' in text and "0 case(s) passed" in text and "replay: kbuild" in text
    assert "`x` differs in" in text


def test_saved_results_of_two_cards_are_shown_apart(box, tuned, simulated):
    box.run("bench", "k.toml", "--save", "one.json")
    simulated.become("Another card")
    box.run("bench", "k.toml", "--save", "two.json")
    simulated.ran.clear()
    assert box.run("report", "--from", "one.json", "--from", "two.json").code == 0
    text = Path("report.html").read_text()
    assert "peers, on Simulated H100" in text and "peers, on Another card" in text
    assert "hold no run of" in text and simulated.ran == []


@pytest.mark.parametrize("change", [{"median_us": "fast"}, {"peers": 3}, {"variants": None}])
def test_damaged_results_are_refused(box, change):
    document = json.loads((ROOT / "tests/formats" / "bench-v1-gpu.json").read_text())
    document["results"][0] |= change
    box.write("saved.json", json.dumps(document))
    outcome = box.run("report", "--from", "saved.json")
    assert outcome.code == 2 and "saved.json is damaged" in outcome.err
    assert not Path("report.html").exists()
