"""A package's wheel and C library on the recording driver, and what a call of either comes to."""

import ctypes
import importlib
import os
import re
import subprocess
from pathlib import Path

from recording import INCLUDE, SCRATCH

from kbuild.hardware.target import CARDS

GCC = ["gcc", "-std=c11", "-Wall", "-Wextra", "-Werror"]


class Package:
    def __init__(self, box, recorder, monkeypatch, name, options, link=()):
        """`options` go to `kbuild pack`. The functions in `link` come before the driver's."""
        made = box.json("pack", *options, "--name", name, "--version", "1", "--allow-unverified")
        assert made.code == 0, made.err
        recorder.become(CARDS["H100"])
        recorder.learn(box.entries())
        monkeypatch.syspath_prepend(made.json["wheel"])
        self.wheel = importlib.import_module(name)
        recorder.serve(f"{name}._kbuild")
        source = Path(made.json["library"], f"{name}.c")
        gcc = [*GCC, "-shared", "-fPIC", f"-isystem{INCLUDE}", "-Wl,-Bsymbolic"]
        gcc += ["-Wno-tautological-compare", "-Wno-bool-compare"]  # a recipe may say `n == n`
        inputs = [source, *link, recorder.path, "-lm"]
        subprocess.run([*gcc, *inputs, "-o", f"{name}.so"], check=True)
        self._name = name
        self.library = ctypes.CDLL(os.path.abspath(f"{name}.so"))

    def call_c(self, function, *arguments, stream=0):
        scratch = ctypes.c_void_p(SCRATCH), ctypes.c_size_t(2**59)
        self._call(function, *arguments, *scratch, ctypes.c_void_p(stream))

    def scratch_bytes(self, function, *arguments):
        needed = ctypes.c_size_t()
        self._call(f"{function}_scratch", *arguments, ctypes.byref(needed))
        return needed.value

    def _call(self, function, *arguments):
        self.status = getattr(self.library, f"{self._name}_{function}")(*arguments)
        if self.status:
            error = getattr(self.library, f"{self._name}_error")
            error.restype = ctypes.c_char_p
            recipe = function.removesuffix("_scratch").removesuffix("_strided")
            raise ValueError(f"{recipe}: {error().decode()}")


def c_strides(strides):
    return None if strides is None else (ctypes.c_int64 * len(strides))(*strides)


def answer(recorder, call):
    """The launches that reach the driver, with scratch at no address; or else the refusal."""
    try:
        call()
    except ValueError as refusal:
        return str(refusal)
    launches = (note for note in recorder.notes() if note[0] == "launch")
    return [[re.sub(r"^(\w{14}1\w|0{16})$", "scratch", word) for word in note] for note in launches]
