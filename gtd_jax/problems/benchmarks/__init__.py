"""The published problems."""
