"""The CPU device, with all of its checks, against a plain -O2 C loop. Both run on one core.

Needs no GPU. Exits 1 if a target is missed.
"""

import ctypes
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from kbuild.base import shipped
from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.device.emulator.native import load_runtime
from kbuild.device.program import bind
from kbuild.device.worker import DeviceWorker
from kbuild.hardware.target import CARDS, Arch
from kbuild.measure.verify.data import make_inputs
from kbuild.plan.config import configure
from kbuild.plan.plan import make_plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project

ELEMENTS, ROWS, TARGET = 2**22, 16, 100
EXAMPLES = Path(__file__).resolve().parent.parent / "tests" / "examples"
WORK = {
    "saxpy, an element a thread": EXAMPLES / "saxpy.toml",
    "saxpy, shipped": shipped.RECIPES / "saxpy.toml",
    "row_max, shipped": shipped.RECIPES / "row_max.toml",
}
LOOPS = """
void saxpy(long n, long unused, const float* x, float* y) {
  for (long i = 0; i < n; ++i) y[i] = 1.5f * x[i] + y[i];
}
void row_max(long n, long rows, const float* x, float* values, long* indices) {
  for (long row = 0, cols = n / rows; row < rows; ++row, x += cols) {
    float best = x[0];
    long at = 0;
    for (long i = 1; i < cols; ++i)
      if (x[i] > best) best = x[i], at = i;
    values[row] = best, indices[row] = at;
  }
}
"""


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def measure(device, program, library, runs):
    """Seconds to translate, to run, and for the C loop; and the growth of peak memory in MiB."""
    load_runtime(program.built.cache)
    translation = seconds(lambda: device.load(program))
    plan = program.plan
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    inputs = make_inputs(plan, 0, "normal")
    loop = getattr(ctypes.CDLL(library), plan.config.recipe.name)
    with device.open(program) as session:
        for name, array in inputs.items():
            session.write(name, array)
        arrays = [session.read(b.name) for b in plan.buffers.values() if b.arg.role != "scratch"]
        arguments = [*map(ctypes.c_long, (arrays[0].size, ROWS)), *(a.ctypes for a in arrays)]
        pairs = [
            (
                seconds(lambda: session.run(600)),
                min(seconds(lambda: loop(*arguments)) for _ in "123"),
            )
            for _ in range(runs)
        ]
    growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    return translation, *map(statistics.median, zip(*pairs, strict=True)), growth


def main():
    from cpu_device import measure  # under a name that the worker process can import

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        library, cache = f"{folder}/loops.so", Cache(Path(folder))
        command = ["gcc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", library]
        subprocess.run(command, input=LOOPS, text=True, check=True)
        print(
            "building the runtime, once for each cache:"
            f" {seconds(lambda: load_runtime(cache)):.1f} s\n"
        )
        print(
            "| Work | translation | CPU device | C loop | ratio | memory | at 10x: time | memory |"
        )
        print("|---|" + "--:|" * 7)
        for name, path in WORK.items():
            config = configure(load_recipe(path, Project(), SCHEDULES), {}, Arch(90))
            built, figures = Builder(lambda _: cache).build_one(config), []
            for n, runs in ((ELEMENTS, 7), (10 * ELEMENTS, 3)):
                plan = make_plan(config, {"n": n, "rows": ROWS, "cols": n // ROWS}, CARDS["H100"])
                with closing(DeviceWorker("cpu")) as remote:
                    figures.append(remote.call(measure, bind(plan, built), library, runs))
            (translation, run, loop, memory), (_, long_run, _, more_memory) = figures
            cells = [name, f"{translation:.2f} s", f"{run * 1e3:.0f} ms", f"{loop * 1e3:.2f} ms"]
            cells += [f"{run / loop:.0f}x", f"{memory:.0f} MiB"]
            cells += [f"{long_run / run:.1f}x", f"{more_memory / memory:.1f}x"]
            print(f"| {' | '.join(cells)} |", flush=True)
            missed |= run / loop > TARGET
    print(f"\ntarget: a ratio of at most {TARGET}, {'MISSED' if missed else 'met'}")
    return missed


if __name__ == "__main__":
    sys.exit(main())
