"""Build a kernel's drafts and run them on the CPU device, to learn what the text does not say."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from kbuild.base.errors import CheckFailed, KbuildError, first_line
from kbuild.build.builder import Builder
from kbuild.build.ptx.call_graph import reachable
from kbuild.build.ptx.parser import parse_ptx
from kbuild.build.ptx.syntax import PtxModule
from kbuild.deliver.adopt import cases
from kbuild.deliver.adopt.accesses import Access, find_accesses
from kbuild.deliver.adopt.building import build_with_remedies, leave_out
from kbuild.deliver.adopt.draft import Draft
from kbuild.deliver.adopt.launch_guess import GUESSED_SMEM
from kbuild.deliver.adopt.open_integers import settle_open_integers
from kbuild.deliver.adopt.recipe_text import recipe_text
from kbuild.deliver.adopt.runner import DraftRunner
from kbuild.deliver.adopt.search import best_measurements
from kbuild.deliver.adopt.sizing import LOOSE_SIZE, assume_roles, guess_the_rest, settle
from kbuild.device.worker import DeviceWorker
from kbuild.plan.artifact import Artifact
from kbuild.recipe.model import Project

# Each variant compiles all the file's kernels. This many bytes of PTX take about half a minute.
_MOST_PTX = 2_000_000


def best_draft(
    drafts: Iterator[Draft], project: Project, builder: Builder, worker: DeviceWorker
) -> Draft:
    """Return the first of a kernel's drafts that runs with no guess, or the first that builds."""
    with tempfile.TemporaryDirectory(prefix="kbuild-init-") as folder:
        runner = DraftRunner(project, builder, worker, Path(folder).resolve())
        best = _first_complete(drafts, runner)
        if best.trial != "not_built":
            _try_other_variants(best, runner)
        return best


def _first_complete(drafts: Iterator[Draft], runner: DraftRunner) -> Draft:
    first = next(drafts)
    texts, compiled = {recipe_text(first, runner.folder)}, [_what_is_compiled(first)]
    best = _complete(first, runner)
    while not _is_complete(best) and (draft := next(drafts, None)):
        text = recipe_text(draft, runner.folder)
        if text in texts or not _may_improve(best, draft, compiled):
            continue
        texts.add(text)
        compiled.append(_what_is_compiled(draft))
        best = _better(best, _complete(draft, runner))
    return best


def _what_is_compiled(draft: Draft) -> object:
    arguments = re.findall(r"\w+", draft.callee)
    choices = {**draft.variants, **draft.params}
    return draft.source, [choices.get(each, [each])[0] for each in arguments]


def _may_improve(best: Draft, draft: Draft, compiled: Collection[object]) -> bool:
    """Another source is tried only for a draft that does not build."""
    if best.trial == "not_built":
        return _what_is_compiled(draft) not in compiled
    if draft.source != best.source or draft.guesses:  # No run settles those guesses.
        return False
    return not (_may_blame_launch(best) and draft.guessed_launch)


def _better(best: Draft, other: Draft) -> Draft:
    if best.trial == "not_built":
        return best if other.trial == "not_built" else other
    if not _is_complete(other):
        return best
    if best.trial == "fault":
        fault = best.problem.splitlines()[1]
        other.notes.append(f"with the sizes that its callers pass, it faults: {fault}")
    return other


def _may_blame_launch(draft: Draft) -> bool:
    """A fault may be a bug in the host's launch, which another launch would only hide."""
    return draft.trial == "fault" and all(each.guess != LOOSE_SIZE for each in draft.buffers)


def _is_complete(draft: Draft) -> bool:
    return draft.trial == "ran" and not draft.all_guesses()


def _complete(draft: Draft, runner: DraftRunner) -> Draft:
    """Return the draft with its roles, sizes and cases, and with how its trial went."""
    try:
        draft.trial = "not_built"
        draft, build_error = build_with_remedies(draft, runner)
        if build_error:
            raise build_error
        draft.trial = "not_run"
        kernel = runner.built.artifact.kernels[0]
        _fit_guessed_block(draft, kernel.max_threads)
        _fit_guessed_grid(draft, kernel.cluster)
        module = parse_ptx(runner.built.artifact.ptx)
        _guess_hidden_shared_memory(draft, module, kernel.symbol)
        accesses = _accesses(draft, module, runner.built.artifact)
        assume_roles(draft, accesses)
        seen = best_measurements(draft, accesses, runner)
        draft = settle(seen)
        guess_the_rest(draft)
        cases.make_cases_run(draft, accesses, runner)
        settle_open_integers(draft, runner)
        cases.confirm_launch(draft, runner)
        cases.choose_bench(draft, runner)
        runner.load(draft)  # with its cases
        draft.trial = "ran"
    except KbuildError as error:
        if draft.trial == "not_run" and isinstance(error, CheckFailed):
            draft.trial = "fault"
        if draft.trial == "not_built":
            draft.notes += draft.advice
        draft.problem = _describe(error, draft.trial, runner.folder)
        guess_the_rest(draft)
    return draft


def _describe(error: KbuildError, trial: str, folder: Path) -> str:
    what = {"not_built": "it does not build", "fault": "it faults on the CPU device"}
    # A place in the temporary recipe would mean nothing to the user.
    is_temporary = error.where and error.where.path and error.where.path.parent == folder
    lines = (error.message if is_temporary else str(error)).replace(f"{folder}/", "").splitlines()
    return "\n".join([f"{what.get(trial, 'it could not be run')}:", *lines[:12]])


def _fit_guessed_block(draft: Draft, most_threads: int) -> None:
    """A kernel with `__launch_bounds__` is probably written for that many threads."""
    first, *others = draft.launch["block"]
    if most_threads and "block" in draft.guessed_launch and first in draft.lets and not others:
        draft.lets[first] = str(most_threads)


def _fit_guessed_grid(draft: Draft, cluster: tuple[int, ...]) -> None:
    """A kernel with `__cluster_dims__` needs a grid of whole clusters."""
    if cluster and "grid" in draft.guessed_launch:
        draft.launch["grid"] = grid = [*draft.launch["grid"], "1", "1"][:3]
        for axis, blocks in enumerate(cluster):
            if blocks > 1 and grid[axis] in draft.inputs:
                draft.require.append(f"{grid[axis]} % {blocks} == 0")
            elif blocks > 1:
                grid[axis] = f"cdiv({grid[axis]}, {blocks}) * {blocks}"


def _guess_hidden_shared_memory(draft: Draft, module: PtxModule, symbol: str) -> None:
    """The text may not show dynamic shared memory, as when a class's operator declares it."""
    used = (module.variables.get(name) for name in reachable(module, [symbol]))
    if "smem" not in draft.launch and any(v and v.space == "shared" and not v.size for v in used):
        draft.guessed_launch.append("smem")
        draft.launch["smem"] = [str(GUESSED_SMEM)]


def _accesses(draft: Draft, module: PtxModule, artifact: Artifact) -> dict[str, Access]:
    pointers = {}
    for buffer in draft.buffers:
        if buffer.place:
            position, member = buffer.place
            offset = artifact.layout(f"0:{position}", member).offset if member else 0
            pointers[position, offset] = buffer.table or buffer.name
    tables = {each.table: each.name for each in draft.buffers if each.table}
    kernel = artifact.kernels[0]
    in_memory = {position for position, each in enumerate(kernel.parameters) if each.is_pointer}
    structs = {each.place[0] for each in draft.buffers if each.place and each.place[1]} & in_memory
    return find_accesses(module, kernel.symbol, pointers, tables, structs)


def _try_other_variants(draft: Draft, runner: DraftRunner) -> None:
    """Leave out each value of a variant that does not work as the first one does."""
    others = [(name, each) for name, values in draft.variants.items() for each in values[1:]]
    affordable = _MOST_PTX // len(runner.built.artifact.ptx_bytes)
    for name, value in others[affordable:]:
        leave_out(draft, name, value, "the file is slow to compile")
    del others[affordable:]
    builds = runner.builder.build([runner.config(draft, {name: each}) for name, each in others])
    for (name, value), build in zip(others, builds, strict=True):
        try:
            built = build.need()
            for numbers in draft.cases if draft.trial == "ran" else ():
                case = {each: numbers[each] for each in draft.inputs}
                runner.worker.call(cases.run, runner.bind(build.config, built, case))
        except KbuildError as error:
            reason = "it does not build" if build.error else first_line(error.message)
            leave_out(draft, name, value, reason)
