"""The tutorial's blocks, carried out in order."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from conftest import ROOT


def test_the_tutorial(box, device, monkeypatch):
    shutil.copy(ROOT / "docs/examples/leaky.cu", ".")
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@localhost")
    shell = 'python() { "$PYTHON" "$@"; }; kbuild() { python -m kbuild "$@"; }; '
    page, log = (ROOT / "docs/tutorial.md").read_text(), ""
    for kind, block in re.findall(r"```(sh|diff|python)\n(.*?)```", page, re.DOTALL):
        lines = block.splitlines()
        if kind == "diff":
            for old, new in zip(lines[::2], lines[1::2], strict=True):
                box.edit("leaky_relu.toml", old[1:], new[1:])
            continue
        for step in lines if kind == "sh" else [block]:
            if device == "cuda" or "# GPU" not in step:
                command = (
                    ["bash", "-c", shell + step] if kind == "sh" else [sys.executable, "-c", step]
                )
                done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PYTHON": sys.executable})  # fmt: skip
                assert done.returncode == 0, step + done.stdout + done.stderr
                log += done.stdout
    print(log)
    assert "against HEAD: 1 same" in log and Path("site/activations/manifest.json").exists()
