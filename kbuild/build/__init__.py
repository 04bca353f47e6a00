"""From a configuration to an artifact: rendering, the toolchain and the cache."""
