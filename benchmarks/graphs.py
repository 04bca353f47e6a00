"""Time calls from torch in CUDA graphs, and compare their results."""

import math
import statistics
import sys

import torch

SAMPLES = 15


def cold_sets(make, nbytes):
    """Return enough sets of tensors, of `nbytes` each, to exceed four times the L2 cache."""
    l2_bytes = torch.cuda.get_device_properties("cuda").L2_cache_size
    return [make() for _ in range(4 * l2_bytes // nbytes + 1)]


def capture(call, sets):
    """Return a graph that has one call for each set of tensors."""
    call(sets[0])  # Whatever compiles or plans does so here.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        for tensors in sets:
            call(tensors)
        graph.capture_end()
    return graph


def time_in_turns(graphs, calls, samples=SAMPLES):
    """Return each graph's median time for a call, in microseconds."""
    times = [[] for _ in graphs]
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(samples):
        for graph, own in zip(graphs, times, strict=True):
            graph.replay()  # This keeps the GPU busy while the host queues the timed one.
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            own.append(1000 * start.elapsed_time(end) / calls)
    return [statistics.median(own) for own in times]


def worst_error(got, wanted):
    """Return the largest error of any row, relative to that row's norm."""
    errors = (got.float() - wanted.float()).norm(dim=-1) / wanted.float().norm(dim=-1)
    return errors.nan_to_num(math.inf).max().item()


def compare(own_call, peer_call, sets, out, label):
    """Return the times of the two calls. Exit if `out`, which is the last set's, is wrong."""
    graphs = [capture(call, sets) for call in (own_call, peer_call)]
    out.fill_(math.nan)
    times = time_in_turns(graphs, len(sets))
    # Each side rounds its weights and its result to bf16, which has 8 bits.
    if (error := worst_error(out, peer_call(sets[-1]))) > 2**-6.5:
        sys.exit(f"{label}: a row differs from torch's by {error:.1%} of its norm")
    return times
