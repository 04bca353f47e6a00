"""Build the host code of a module's kernels, each when it is first launched.

Optimising a kernel takes longer than all the small cases that `verify` runs with it. So a kernel
starts unoptimised, and is built again once it has enough work to repay that.
"""

from __future__ import annotations

import ctypes
from collections import Counter

from kbuild.build.cache.store import Cache
from kbuild.build.ptx.syntax import PtxModule
from kbuild.device.emulator.host_libraries import load_kernels
from kbuild.device.emulator.translate import Tracking, Translation, translate

# Optimising an instruction takes about as long as it saves in this many executions.
_EXECUTIONS_TO_REPAY = 1 << 19
_FEW_LINES = 150  # With fewer, the compiler spends most of its time starting.


class KernelCode:
    def __init__(self, module: PtxModule, translation: Translation, store: Cache) -> None:
        self._module = module
        self._store = store
        self._kernels = translation.kernels
        self._translations = {Tracking.NOTHING: translation}
        self._libraries: dict[str, ctypes.CDLL] = {}  # by their source
        self._entries: dict[tuple[str, Tracking, bool], ctypes.c_void_p] = {}
        self._executed: Counter[str] = Counter()  # instructions, by kernel

    def add_executed(self, kernel: str, instructions: int) -> None:
        self._executed[kernel] += instructions

    def entry(self, kernel: str, threads: int, tracking: Tracking) -> ctypes.c_void_p:
        """Return the address of a kernel's code, for a launch of this many threads."""
        executions = threads + self._executed[kernel] // max(1, self._kernels[kernel].instructions)
        is_hot = executions >= _EXECUTIONS_TO_REPAY
        if (kernel, tracking, is_hot) not in self._entries:
            source = self._source(kernel, tracking, is_hot)
            if source not in self._libraries:
                self._libraries[source] = load_kernels(self._store, source)
            function = self._libraries[source][self._kernels[kernel].symbol]
            self._entries[kernel, tracking, is_hot] = ctypes.cast(function, ctypes.c_void_p)
        return self._entries[kernel, tracking, is_hot]

    def _source(self, kernel: str, tracking: Tracking, is_hot: bool) -> str:
        if tracking not in self._translations:
            self._translations[tracking] = translate(self._module, list(self._kernels), tracking)
        source = self._translations[tracking].source_with(kernel)
        if tracking == Tracking.UNDEFINED_VALUES:
            is_optimised = False  # Tracking triples the code, so that optimising seldom repays.
        else:
            # The payload of an f64 NaN can depend on how the compiler orders the operands, and it
            # must not change from one launch to the next.
            has_f64 = self._kernels[kernel].has_f64
            is_optimised = is_hot or has_f64 or source.count("\n") < _FEW_LINES
        return source if is_optimised else f'#include "unoptimised.hpp"\n{source}'
