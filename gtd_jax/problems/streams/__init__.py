"""Recorded streams of sensors."""
