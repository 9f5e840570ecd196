"""A result's record, its intervals, and saving and merging it."""
