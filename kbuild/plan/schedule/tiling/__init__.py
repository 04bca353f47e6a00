"""`[tiling]`: the tiles of blocks, warps and threads, for a hand-written kernel."""
