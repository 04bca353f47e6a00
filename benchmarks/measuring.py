"""What the benchmarks that run `bench` have in common."""

import sys

from kbuild.recipe.cases import parse_settings
from kbuild.selection import select


def measure_case(bench, name, settings):
    """The outcome of one case. Exits 1 if it got no time, and 3 if a peer did not run."""
    (outcome,) = bench.run(select([name], parse_settings(settings)))
    if outcome.measurement is None:
        sys.exit(str(outcome.trial.error))
    for peer in outcome.measurement.peers:
        if peer.error:
            print(f"{peer.name} did not run: {peer.error}", file=sys.stderr)
            sys.exit(3)
    return outcome
