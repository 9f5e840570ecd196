"""Runs a pure loop over a grid: tiles, workers, checkpoints and back ends. It knows no RL."""
