"""The command line: all printing and exit codes, and no logic."""

import gc
import io
import signal
import sys


def main() -> None:
    # A cached `compile` is mostly imports, whose objects live on: collecting them only costs time.
    gc.disable()
    from kbuild.cli.app import run

    gc.freeze()
    gc.set_threshold(100_000)
    gc.enable()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # A runner that cancels a job sends this, and it should tidy up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run(sys.argv[1:])
    finally:
        gc.freeze()  # nor is there any use in collecting them on the way out
