"""The command line. Each command's module parses its options, calls the core, and prints."""

import gc
import io
import signal
import sys


def main() -> None:
    # A cached `compile` spends most of its time on imports. Their objects live until the process
    # ends, so collecting garbage during the imports, or on the way out, would only cost time.
    gc.disable()
    from kbuild.cli.app import import_commands, run

    import_commands(sys.argv[1:])
    gc.freeze()
    gc.set_threshold(100_000)
    gc.enable()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # A CI runner cancels a job with SIGTERM, which should clean up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run(sys.argv[1:])
    finally:
        gc.freeze()
