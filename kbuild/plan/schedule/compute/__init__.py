"""`[compute]`: formulas become a graph, the graph becomes stages, and a stage becomes kernels."""
