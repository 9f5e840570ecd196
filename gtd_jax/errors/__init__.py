"""Errors of linear values and of networks: exact from a model, or estimated from samples."""
