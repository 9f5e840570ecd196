"""Jittable environments, whose errors are estimated from rollouts."""
