"""Apply a recipe's waivers to the instructions of a translated module."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from kbuild.base.errors import Location
from kbuild.build.ptx.syntax import Instruction
from kbuild.build.results import CompiledConfig
from kbuild.device.emulator import abi
from kbuild.device.emulator.execute import Log
from kbuild.recipe.model import Waiver
from kbuild.recipe.waivers import FINDINGS


class SiteWaivers:
    """Marks in a log the sites that each waiver covers, and reads back which were used."""

    def __init__(
        self,
        waivers: Sequence[Waiver],
        built: CompiledConfig,
        sites: Sequence[Instruction],
        log: Log,
    ) -> None:
        self._log = log
        locate = cache(built.locate)
        self._sites = {
            waiver: [
                i for i, s in enumerate(sites) if waiver.covers(waiver.finding, locate(s.place))
            ]
            for waiver in waivers
        }
        for waiver, covered in self._sites.items():
            log.site_findings[covered, abi.WAIVED] |= _bit(waiver)

    def used(self) -> set[Waiver]:
        return {
            waiver
            for waiver, covered in self._sites.items()
            if (self._log.site_findings[covered, abi.USED_WAIVERS] & _bit(waiver)).any()
        }


def _bit(waiver: Waiver) -> int:
    return 1 << FINDINGS.index(waiver.finding)


def how_to_waive(finding: str | None, where: Location | None) -> str:
    if not (finding and where and where.path):
        return ""
    entry = f'finding = "{finding}", at = "{where.path.name}:{where.line}", reason = "..."'
    return f"if this is harmless, add to the recipe: waive = [{{ {entry} }}]"
