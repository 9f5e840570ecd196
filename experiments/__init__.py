"""Studies on the public API, one per module. Run one with `python -m experiments.<name>`."""
