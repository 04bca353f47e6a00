"""The manual's example of training gives plain torch's losses and gradients."""

import os
import runpy
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
from conftest import ROOT

import kbuild

EXAMPLE = ROOT / "docs/examples/train_block.py"


@pytest.mark.slow
def test_a_tiny_block_trains_on_the_cpu_device(box, torch):
    example = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))
    kernels = SimpleNamespace(**{n: kbuild.load(n, device="cpu") for n in ("rmsnorm", "softmax")})
    train = partial(example.train, device="cpu", hidden=16, length=3, steps=2)
    expected = train(example.PlainTorch, lambda block: block)
    traced = partial(torch.compile, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(train(kernels, lambda block: block), expected)
    torch.testing.assert_close(train(kernels, traced, steps=1), expected[:1])


@pytest.mark.gpu
def test_the_example_runs_as_written(box, torch):
    lines = map(str.split, EXAMPLE.read_text().splitlines())
    commands = [words[1:] for words in lines if words[:1] == ["kbuild"]]
    assert [box.run(*words).code for words in commands] == [0, 0]
    (wheel,) = box.folder.glob("dist/*.whl")
    paths = os.pathsep.join([str(wheel), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": paths, "TORCHINDUCTOR_CACHE_DIR": str(box.folder)}
    for _ in range(2):  # the second run takes its graphs from torch's cache
        done = subprocess.run([sys.executable, EXAMPLE], env=environment, capture_output=True, text=True)  # fmt: skip
        assert done.returncode == 0, done.stderr[-3000:]
        assert [line.split(":")[0] for line in done.stdout.splitlines()] == ["plain torch", "eager", "compiled"]  # fmt: skip
