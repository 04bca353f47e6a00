"""What a report shows, read from the JSON of `compile`, `verify`, `bench` and `tune`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from kbuild.base.errors import UsageError
from kbuild.measure.bench.counts import TOTALS
from kbuild.measure.bench.saved import Document, number
from kbuild.plan.artifact import RESOURCES
from kbuild.recipe.cases import describe

_LEAST = 1e-9  # a logarithmic axis has no zero


@dataclass(frozen=True)
class Timed:
    subject: str  # a recipe and its variants
    case: str
    us: float
    floor_us: float
    nbytes: float
    tflop_per_s: float | None
    peers: Mapping[str, float]
    is_swept: bool
    remarks: tuple[str, ...]

    @property
    def label(self) -> str:
        return f"{self.subject} {self.case}"

    @property
    def speedup(self) -> float | None:
        return min(self.peers.values()) / self.us if self.peers else None


@dataclass
class Card:
    """Times are only ever shown beside those of the same card."""

    timed: list[Timed] = field(default_factory=list)
    ceilings: dict[str, float] = field(default_factory=dict)
    driver: str = ""


@dataclass(frozen=True)
class Space:
    title: str
    times: list[tuple[dict[str, str], float]]  # the fastest first
    winner: Mapping[str, str]
    default: Mapping[str, str]
    excluded: Counter[tuple[str, str]]


@dataclass
class Findings:
    cards: dict[str, Card] = field(default_factory=dict)
    counts: list[tuple[str, list[int]]] = field(default_factory=list)
    spaces: dict[str, Space] = field(default_factory=dict)
    resources: dict[tuple[str, str], list[int]] = field(default_factory=dict)
    verdicts: dict[tuple[str, str], Counter[str]] = field(default_factory=dict)
    problems: dict[tuple[str, str, str], None] = field(default_factory=dict)

    def add(self, document: Document, name: str) -> None:
        try:
            for result in document["results"]:
                self._add(result, document)
            for error in document.get("errors", ()):
                if not any(str(error["message"]) in said for *_, said in self.problems):
                    self.problems[str(error["file"] or ""), "error", str(error["message"])] = None
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            problem = f"a result lacks {error}" if isinstance(error, KeyError) else str(error)
            raise UsageError(f"{name} is damaged: {problem}", hint="save it again") from None

    def _add(self, result: Document, document: Document) -> None:
        subject = _words(result["recipe"], describe(result["variants"]))
        status, case = str(result["status"]), describe(result.get("case") or {})
        config = _words(subject, describe(result["params"]), result["arch"])
        if status in ("fail", "failed", "not_run"):
            self.problems[_words(config, case), status, str(result.get("message", ""))] = None
        if "seed" in result:
            place = str(result["device_name"] or result["device"])
            self.verdicts.setdefault((config, place), Counter())[status] += 1
        elif "cubin" in result:
            for kernel in result["kernels"]:
                used = [number(kernel[resource]) for resource in RESOURCES]
                self.resources[config, str(kernel["name"])] = used
        elif result.get("winner"):
            title = _words(subject, case, "on", result["device_name"])
            self.spaces[title] = _space(title, result)
        elif "peers" in result:
            name = str(result["device_name"]) + ", warm L2" * bool(result["warm"])
            card = self.cards.setdefault(name, Card())
            card.timed.append(_timed(subject, case, result))
            rates = document.get("ceilings", {})
            card.ceilings |= {str(key): number(rate, _LEAST) for key, rate in rates.items()}
            card.driver = str(document.get("machine", {}).get("driver") or card.driver)
        elif result.get("device") == "cpu" and "counts" in result:
            counted = [number(result["counts"][key]) for key in TOTALS]
            self.counts.append((_words(config, case), counted))


def _words(*words: object) -> str:
    return " ".join(str(word) for word in words if word)


def _timed(subject: str, case: str, result: Document) -> Timed:
    us, peers = number(result["median_us"], _LEAST), result["peers"]
    remarks = [f"{p['name']}: {p['status']}" for p in peers if p["status"] != "measured"]
    remarks += ["suspect: under the card's floor"] * bool(result.get("suspect"))
    remarks += [f"throttled: {why}" for why in (result.get("clocks") or {}).get("throttled", ())]
    sizes = {name: size for name, size in result["case"].items() if type(size) is not float}
    return Timed(
        subject,
        describe(sizes) or case,
        us,
        number(result["ceiling_share"]) * us,
        number(result["gb_per_s"]) * us * 1e3,
        result["tflop_per_s"] and number(result["tflop_per_s"]),
        {str(p["name"]): number(p["median_us"], _LEAST) for p in peers if "median_us" in p},
        bool(result.get("swept")),
        tuple(remarks),
    )


def _space(title: str, result: Document) -> Space:
    def texts(choices: Mapping[str, object]) -> dict[str, str]:
        return {name: str(value) for name, value in choices.items()}

    times, excluded = [], Counter[tuple[str, str]]()
    for each in result["candidates"]:
        if us := each["median_us"] or each["screen_us"]:
            times.append((texts(each["choices"]), number(us, _LEAST)))
        else:
            reason = str(each["reason"]).partition("\n")[0]
            is_twin = each["status"] == "duplicate"
            excluded[str(each["status"]), "the same as another" if is_twin else reason] += 1
    if not times:
        raise ValueError("a search has a winner and no time")
    default = texts(result["candidates"][0]["choices"])
    times.sort(key=lambda pair: pair[1])
    return Space(title, times, texts(result["winner"]), default, excluded)
