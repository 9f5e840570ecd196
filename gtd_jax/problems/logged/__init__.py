"""Recorded transitions, which each seed resamples."""
