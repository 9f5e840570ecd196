"""Checks on what callers pass in, and on what the machine can hold."""
