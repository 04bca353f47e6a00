"""The README's first command, without its install."""

import shlex
import shutil
import subprocess

import pytest
from conftest import KBUILD, ROOT


def run_quickstart(box, kbuild):
    """Run a copy of the script, in which `kbuild` is this shell code."""
    box.write("scripts/install", "#!/bin/sh\n").chmod(0o755)
    box.write(".venv/bin/kbuild", f"#!/bin/sh\n{kbuild}\n").chmod(0o755)
    shutil.copy(ROOT / "scripts/quickstart", "scripts")
    return subprocess.run(["scripts/quickstart"], capture_output=True, text=True)


@pytest.mark.slow
def test_it_compiles_verifies_and_benches_three_recipes(box, device):
    real = shlex.join(KBUILD)
    done = run_quickstart(box, f'[ "$1" = compile ] || set -- "$@" --device {device}; {real} "$@"')
    assert done.returncode == 0, done.stdout + done.stderr
    statuses = [line.split()[:2] for line in done.stdout.splitlines()]
    for recipe in ("row_max", "softmax", "gemm_bf16"):
        assert ["pass", recipe] in statuses and ["measured", recipe] in statuses
    assert done.stdout.endswith(
        "kbuild compile; kbuild verify --no-lock; kbuild bench\n\n"
        "Without --no-lock, `verify` also runs each tuned configuration, which is slow with no GPU.\n"
    )


def test_the_cpu_takes_the_gemm_only_if_the_gpu_cannot_run_it(box):
    gemm_exits = 'case "$*" in *"--device cpu"*) ;; "verify gemm_bf16"*) exit {};; esac'
    not_run = run_quickstart(box, gemm_exits.format(3))
    assert not_run.returncode == 0
    assert "$ kbuild bench gemm_bf16 --set EPILOGUE=none --device cpu" in not_run.stdout
    failed = run_quickstart(box, gemm_exits.format(1))
    assert failed.returncode == 1 and "--device cpu" not in failed.stdout
