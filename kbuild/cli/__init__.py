"""The command line. Each command's module parses its options, calls the core, and prints."""

import gc
import io
import os
import signal
import sys

_INTERRUPTED = 130  # as a shell reports SIGINT


class _Interrupts:
    """Handles Ctrl-C, and the SIGTERM with which a CI runner cancels a job."""

    def __init__(self) -> None:
        self.needs_cleanup = False
        self.has_happened = False
        signal.signal(signal.SIGTERM, self._handle)
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as it is in a background job
            signal.signal(signal.SIGINT, self._handle)

    def _handle(self, number: int, frame: object) -> None:
        if not self.needs_cleanup:
            os._exit(_INTERRUPTED)
        self.has_happened = True
        raise KeyboardInterrupt


def main() -> None:
    interrupts = _Interrupts()
    # A cached `compile` spends most of its time on imports. Their objects live until the process
    # ends, so collecting garbage during the imports, or on the way out, would only cost time.
    gc.disable()
    from kbuild.cli.app import import_commands, run

    import_commands(sys.argv[1:])
    gc.freeze()
    # `compile` keeps nearly all that it makes, and has no large arrays that a cycle could hold.
    gc.set_threshold(1_000_000 if sys.argv[1:2] == ["compile"] else 100_000)
    gc.enable()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        interrupts.needs_cleanup = True
        run(sys.argv[1:])
    except BaseException:
        # An interrupt can come out as another error. NumPy's import makes an ImportError of it.
        if interrupts.has_happened:
            raise SystemExit(_INTERRUPTED) from None
        raise
    finally:
        interrupts.needs_cleanup = False
        gc.freeze()
