"""A formula's kernels are compiled in parts, by as many workers as are idle."""

import json
import threading
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from support.formulas import write_compute

from kbuild.base.errors import CannotRun
from kbuild.build.pool import CompilePool

pytestmark = pytest.mark.own_cache


def compiled_files(box, *options, extra=""):
    write_compute(box, "x: f32[n]; y: out f32[n]", "y = 2 * x", extra=extra)
    outcome = box.json("compile", "k.toml", *options)
    assert outcome.only["status"] == "built", outcome.err
    return {path.name: path.read_bytes() for path in Path(outcome.only["cubin"]).parent.iterdir()}


def parts_of(files):
    return json.loads(files["manifest.json"])["inputs"].get("parts", 1)


def test_the_number_of_workers_does_not_change_the_artifact(box):
    alone = compiled_files(box, "--jobs", "1", "--cache-dir", "alone")
    assert parts_of(alone) > 1
    assert compiled_files(box, "--jobs", "3", "--cache-dir", "helped") == alone


@pytest.mark.parametrize("flags", [["-G"], ["-include", "counter.cuh"]])
def test_a_source_whose_parts_could_not_be_joined_is_compiled_whole(box, flags):
    box.write("counter.cuh", "__device__ int counter;")
    assert parts_of(compiled_files(box, extra=f"flags = {json.dumps(flags)}")) == 1


def test_idle_workers_take_pieces_of_a_task():
    together = threading.Barrier(3, timeout=30)

    def piece(number, worker):
        together.wait()
        return number, worker

    with closing(CompilePool(3)) as pool:
        done = pool.submit(partial(pool.share, [partial(piece, n) for n in range(3)])).result()
    numbers, workers = zip(*done, strict=True)
    assert numbers == (0, 1, 2) and len(set(workers)) == 3


def test_tasks_that_fill_the_pool_do_their_own_pieces():
    pieces = [lambda worker, number=number: number for number in range(4)]
    with closing(CompilePool(2)) as pool:
        tasks = [pool.submit(partial(pool.share, pieces)) for _ in range(6)]
        assert [task.result(timeout=30) for task in tasks] == [[0, 1, 2, 3]] * 6


def test_a_closed_pool_starts_no_more_pieces():
    pool = CompilePool(1)
    pieces = [lambda worker: pool.close(), lambda worker: pytest.fail("it ran")]
    with pytest.raises(CannotRun, match="cancelled"):
        pool.submit(partial(pool.share, pieces)).result(timeout=30)
