"""Every trick that makes XLA fast on a CPU. Without this folder, sweeps are only slower."""
