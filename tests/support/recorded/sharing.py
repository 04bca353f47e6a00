"""Measure which pairs of kernels share an SM: `python -m recorded.sharing SEED COUNT FILE`.

The first kernel has a block on every SM when the second is launched on another stream. `beside` is
the most blocks of the second that any SM then ran beside it. The launches go through kbuild's launcher.
"""

import csv
import random
import sys

import numpy as np

from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.device.cuda.device import CudaDevice
from kbuild.device.program import bind
from kbuild.plan.config import configurations
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project
from recorded.programs import HERE

FIELDS = ("threads", "registers", "static", "dynamic", "carveout")
FIRST_NS, SECOND_NS = 1_500_000, 30_000


class Prober:
    def __init__(self, device, scope):
        self.device, self.functions = device, {}
        recipe = load_recipe(HERE / "spin.toml", Project(), SCHEDULES)
        configs = configurations(recipe, {}, [device.target.arch])
        for build in Builder(lambda config: Cache.choose(None, Project())).build(configs):
            kernel = build.built.artifact.kernels[0]
            self.functions[kernel.registers, kernel.shared_bytes] = build
        self.streams = device.gated_streams(scope, {"first": 0, "second": 0})
        self.values, *self.records = (device.allocate(scope, 1 << 20) for _ in range(3))
        device.fill(self.values, 1024, 0)
        device.wait(5)

    def draw(self, rng):
        while True:
            registers, static = rng.choice(
                [k for k in self.functions for _ in range(1 + 2 * (not k[1]))]
            )
            threads = rng.choice([32, 64, 96, 128, 128, 192, 256, 256, 384, 512, 1024])
            dynamic = rng.choice([0, 0, int(2 ** rng.uniform(7, 17.3))])
            if (registers + 7) // 8 * 8 * ((threads + 127) // 128 * 128) <= 65536:
                carveout = rng.choice([-1, rng.randrange(101), int(2 ** rng.uniform(0, 6.6))])
                return dict(
                    zip(FIELDS, (threads, registers, static, dynamic, carveout), strict=True)
                )

    def program(self, kernel, blocks, nanoseconds):
        build = self.functions[kernel["registers"], kernel["static"]]
        case = {"blocks": blocks, "nanoseconds": nanoseconds}
        program = bind(make_plan(build.config, case, self.device.target), build.built)
        (launch,) = program.launches
        launch.block = (kernel["threads"], 1, 1)
        launch.smem = kernel["dynamic"]
        launch.carveout = None if kernel["carveout"] < 0 else kernel["carveout"]
        return program

    def measure(self, first, second, blocks):
        """Each kernel gets a module of its own, so that no attribute of an earlier one lingers."""
        sizes = (self.device.target.sms, blocks)
        with self.device.scope() as scope:
            loaded = [
                self.device.load(scope, self.program(first, sizes[0], FIRST_NS)),
                self.device.load(scope, self.program(second, sizes[1], SECOND_NS)),
            ]
            streams = [self.streams.handle(name) for name in ("first", "second")]
            for _ in ("to load the kernels", "to measure"):
                for program, stream, records in zip(loaded, streams, self.records, strict=True):
                    program.enqueue({"values": self.values, "records": records}, stream)
                for stream in streams:
                    self.device.wait(5, stream)
        ahead, behind = (
            self.device.download(address, 24 * size).view(np.int64).reshape(-1, 3)
            for address, size in zip(self.records, sizes, strict=True)
        )
        early = behind[behind[:, 1] < ahead[:, 2].min() - SECOND_NS]
        wave = early[early[:, 1] < behind[:, 2].min() - SECOND_NS // 5]
        return {
            "first_sms": len(set(ahead[:, 0])),
            "overtook": int(behind[:, 1].min() < ahead[:, 1].max()),
            "beside": int(
                np.bincount(wave[np.isin(wave[:, 0], ahead[:, 0]), 0], minlength=1).max()
            ),
        }

    def row(self, first, second, blocks):
        named = {
            f"{which}_{key}": each[key]
            for which, each in (("first", first), ("second", second))
            for key in FIELDS
        }
        return {**named, "second_blocks": blocks, **self.measure(first, second, blocks)}


def random_rows(prober, seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        first, second = prober.draw(rng), prober.draw(rng)
        if rng.random() < 0.25:
            second["carveout"] = first["carveout"]
        yield prober.row(first, second, rng.choice([64, 32 * prober.device.target.sms]))


def save(rows, path):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    card = CudaDevice()
    with card.scope() as held:
        save(list(random_rows(Prober(card, held), *map(int, sys.argv[1:3]))), sys.argv[3])
