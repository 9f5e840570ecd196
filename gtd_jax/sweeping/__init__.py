"""Many runs: grids, tiles, cores, devices and checkpoints."""
