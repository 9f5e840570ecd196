"""The sweep engine: grids, tiles, cores, devices and checkpoints."""
