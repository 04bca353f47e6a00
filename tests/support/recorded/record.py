"""Record a Hopper GPU's answers: `PYTHONPATH=tests/support python -m recorded.record [FOLDER]`."""

import csv
import json
import pickle
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from kbuild.device.worker import DeviceWorker
from recorded import programs
from recorded.forms import FAMILIES
from recorded.matrices import run_matrices
from recorded.reductions import run_plain_reductions, run_tensor_reductions

METRICS = {
    f"l1tex__{counter}_op_{direction}.sum": name
    for counter, name in [
        ("t_sectors_pipe_lsu_mem_global", "sectors"),
        ("data_bank_conflicts_pipe_lsu_mem_shared", "bank_conflicts"),
    ]
    for direction in ("ld", "st")
}


def profile(folder):
    found = programs.profiled()
    (folder / "job").write_bytes(pickle.dumps((list(found.values()), 60)))
    ncu = [
        "ncu",
        "--csv",
        "--clock-control",
        "none",
        "--print-units",
        "base",
        "--metrics",
        ",".join(METRICS),
    ]
    command = [
        *ncu,
        "--log-file",
        folder / "log",
        sys.executable,
        "-m",
        "kbuild.measure.verify.sanitize",
        folder / "job",
    ]
    subprocess.run(command, check=True)
    counts = [dict.fromkeys(METRICS.values(), 0) for _ in found]
    for row in csv.DictReader(
        line for line in (folder / "log").read_text().splitlines() if line.startswith('"')
    ):
        counts[int(row["ID"])][METRICS[row["Metric Name"]]] += int(
            row["Metric Value"].replace(",", "")
        )
    return dict(zip(found, counts, strict=True))


def main(out):
    with closing(DeviceWorker.first("cuda")) as remote, tempfile.TemporaryDirectory() as name:
        card, answers = remote.info().name, {}
        for family in FAMILIES:
            answers |= programs.run_family(remote, family, Path(name))
        for form in programs.WGMMA_FORMS:
            answers |= {k: programs.digest(v) for k, v in programs.run_wgmma(remote, form).items()}
        for run in (run_matrices, run_plain_reductions, run_tensor_reductions):
            answers |= {k: programs.digest(v) for k, v in run(remote, Path(name)).items()}
        for recipe in programs.SHIPPED:
            answers |= programs.run_shipped(remote, recipe)
        np.savez_compressed(out / programs.ANSWERS.name, card=card, **answers)
        remote.close()
        counts = {"card": card, "counts": profile(Path(name))}
        (out / programs.PROFILE.name).write_text(json.dumps(counts, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else programs.HERE)
