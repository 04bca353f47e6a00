"""Time the CPU device, with all of its checks, against a plain -O2 C loop, both on one core.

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
from pathlib import Path
from typing import NamedTuple

from measuring import open_worker, print_header, print_row, verdict

from kbuild.base import shipped
from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.device.emulator.host_libraries import load_machine
from kbuild.device.program import bind
from kbuild.hardware.target import CARDS, Arch
from kbuild.measure.verify.data import make_inputs
from kbuild.plan.config import configure
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project

ELEMENTS = 2**22
ROWS = 16
MAX_RATIO = 100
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
      if (x[i] > best) {
        best = x[i];
        at = i;
      }
    values[row] = best;
    indices[row] = at;
  }
}
"""


class Cost(NamedTuple):
    translation_s: float
    device_s: float
    loop_s: float
    memory_mib: float  # the growth of the process's peak


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def measure(device, program, library, runs):
    """Return the Cost of a program. This runs in the device's worker process."""
    load_machine(program.built.cache)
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
        device_times = []
        loop_times = []
        for _ in range(runs):
            device_times.append(seconds(lambda: session.run(600)))
            loop_times.append(min(seconds(lambda: loop(*arguments)) for _ in range(3)))
    growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    return Cost(translation, statistics.median(device_times), statistics.median(loop_times), growth)


def cost_at(elements, runs, config, built, library):
    """Measure in a new process, so that the peak memory is this size's own."""
    from cpu_device import measure  # The worker process cannot import it from __main__.

    case = {"n": elements, "rows": ROWS, "cols": elements // ROWS}
    program = bind(make_plan(config, case, CARDS["H100"]), built)
    with open_worker("cpu") as worker:
        return worker.call(measure, program, library, runs)


def main():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        cache = Cache(Path(folder))
        library = f"{folder}/loops.so"
        command = ["gcc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", library]
        subprocess.run(command, input=LOOPS, text=True, check=True)
        library_s = seconds(lambda: load_machine(cache))
        print(f"building the emulator's library, once for each cache: {library_s:.1f} s\n")
        titles = ["Work", "translation", "CPU device", "C loop", "ratio", "memory"]
        print_header([*titles, "at 10x: time", "memory"])
        for name, path in WORK.items():
            config = configure(load_recipe(path, Project(), SCHEDULES), {}, Arch(90))
            built = Builder(lambda _: cache).build_one(config)
            cost = cost_at(ELEMENTS, 7, config, built, library)
            tenfold = cost_at(10 * ELEMENTS, 3, config, built, library)
            ratios.append(cost.device_s / cost.loop_s)
            cells = [
                name,
                f"{cost.translation_s:.2f} s",
                f"{cost.device_s * 1e3:.0f} ms",
                f"{cost.loop_s * 1e3:.2f} ms",
                f"{ratios[-1]:.0f}x",
                f"{cost.memory_mib:.0f} MiB",
                f"{tenfold.device_s / cost.device_s:.1f}x",
                f"{tenfold.memory_mib / cost.memory_mib:.1f}x",
            ]
            print_row(cells)
    is_met = max(ratios) <= MAX_RATIO
    print(f"\ntarget: a ratio of at most {MAX_RATIO}, {verdict(is_met)}")
    return not is_met


if __name__ == "__main__":
    sys.exit(main())
