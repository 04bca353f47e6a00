"""An earlier run's results, from `bench --save` or `bench --json`."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kbuild.base.errors import (
    KbuildError,
    Location,
    NewerFormat,
    UsageError,
    display_path,
    refuse_newer,
)
from kbuild.base.files import read_text
from kbuild.device.monitor import Clocks
from kbuild.measure.bench.counts import TOTALS
from kbuild.measure.bench.gate import Figures
from kbuild.measure.bench.stats import Timing
from kbuild.plan.plan import Plan
from kbuild.recipe.cases import show
from kbuild.recipe.model import Case

SCHEMA = 1
Document = dict[str, Any]


def read_document(path: Path) -> Document:
    """The JSON object that a command printed or saved."""
    text, hint = read_text(path), "write one with `kbuild bench --save FILE`"
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        line = text.split("\n")[error.lineno - 1]
        where = Location(path, text, error.pos) if len(line) < 200 else None
        raise UsageError(f"{display_path(path)} is not JSON: {error.msg}", where, hint) from None
    except (RecursionError, ValueError):
        document = None
    schema = document.get("schema") if isinstance(document, dict) else None
    refuse_newer(display_path(path), schema, SCHEMA)
    results = document.get("results") if schema == SCHEMA else None
    if not isinstance(results, list) or not all(isinstance(each, dict) for each in results):
        raise UsageError(f"{display_path(path)} does not hold kbuild's results", hint=hint)
    found: Document = document
    return found


def refuse_newer_document(path: Path) -> None:
    """Before it is written over."""
    try:
        if path.is_file():
            read_document(path)
    except NewerFormat:
        raise
    except KbuildError:
        pass


@dataclass(frozen=True)
class Earlier:
    recipe: str
    variants: Mapping[str, str]
    params: Mapping[str, str]
    case: Mapping[str, str]  # as it was asked for
    counted_sizes: Mapping[str, int]  # on the CPU device, what it was reduced to
    place: tuple[str, str, bool]  # the device, the card, and whether L2 was warm
    figures: Figures


def _texts(bindings: Mapping[str, object]) -> dict[str, str]:
    return {name: show(value) for name, value in bindings.items()}


def number(value: Any, least: float = 0) -> Any:
    if type(value) not in (int, float) or not least <= value < 2**63 or math.isnan(value):
        raise ValueError(f"{value!r} is out of range")
    return value


def _earlier(result: Document) -> Earlier:
    timing = clocks = None
    if result["device"] == "cuda":
        median, spread = number(result["median_us"], 1e-6), number(result["spread"])
        timing = Timing(median, spread, number(result["samples"], 1))
    if read := result.get("clocks"):
        speeds = number(read["sm_mhz"]), number(read["memory_mhz"])
        clocks = Clocks(*speeds, tuple(map(str, read["throttled"])))
    counts = {} if timing else {key: number(result["counts"][key]) for key in TOTALS}
    used = {key: number(value) for key, value in result.get("resources", {}).items()}
    return Earlier(
        str(result["recipe"]),
        _texts(result["variants"]),
        _texts({**result["params"], **result.get("schedule", {})}),
        _texts(result.get("bench_case") or result["case"]),
        {name: size for name, size in result["case"].items() if type(size) is int},
        (str(result["device"]), str(result["target"]), bool(result.get("warm"))),
        Figures(timing, clocks, counts, used),
    )


class Saved:
    def __init__(self, path: Path) -> None:
        self.name, document = display_path(path), read_document(path)
        machine = document.get("machine")
        self.driver = machine.get("driver") if isinstance(machine, dict) else None
        try:
            self.results = [_earlier(r) for r in document["results"] if r["status"] == "measured"]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            problem = f"a result lacks {error}" if isinstance(error, KeyError) else str(error)
            raise UsageError(f"{self.name} is damaged: {problem}", hint="save it again") from None
        if not self.results:
            hint = "write one with `kbuild bench --save FILE`"
            raise UsageError(f"{self.name} holds no measurement", hint=hint)

    def require_place(self, device: str, cards: set[str], warm: bool) -> None:
        """Refuse results whose difference from this run's would say nothing of the kernels."""

        def spell(device: str, card: str, warm: bool) -> str:
            place = card if device == "cuda" else f"the CPU device, planned for {card}"
            return place + " with --warm" * warm

        here = {spell(device, card, warm and device == "cuda") for card in cards}
        there = {spell(*earlier.place) for earlier in self.results}
        if here and not here & there:
            raise UsageError(
                f"{self.name} was measured on {min(there)}, and this run is on {min(here)}",
                hint="save a baseline here, or use --against-ref",
            )

    def find(self, plan: Plan, asked: Case) -> Earlier | None:
        """Params may differ, as after tuning, unless the case was saved with several."""
        config, case = plan.config, _texts(asked)
        exact = [n for n, v in asked.items() if not isinstance(v, float)]  # the seed draws floats
        found = [
            earlier
            for earlier in self.results
            if (earlier.recipe, earlier.place[1]) == (config.recipe.name, plan.target.name)
            and earlier.variants == _texts(config.variants)
            and earlier.case.keys() == case.keys()
            and all(earlier.case[name] == case[name] for name in exact)
        ]
        found = [earlier for earlier in found if earlier.case == case] or found
        params = _texts({**config.params, **config.knobs})
        if len({tuple(earlier.params.items()) for earlier in found}) > 1:
            found = [earlier for earlier in found if earlier.params == params]
        return found[0] if found else None
