"""One run: the loop over time, and what it measures."""
