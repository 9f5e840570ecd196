"""Errors of linear values: exact from a model, or estimated from samples."""
