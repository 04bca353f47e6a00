"""The command line: all printing and exit codes, and no logic."""

import gc
import sys


def main() -> None:
    # A cached `compile` is mostly imports, whose objects live on: collecting them only costs time.
    gc.disable()
    from kbuild.cli.app import run

    gc.freeze()
    gc.enable()
    run(sys.argv[1:])
