"""Settings that are chosen on some seeds, and scored on fresh ones."""
