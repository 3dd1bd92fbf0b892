"""Continuing a run: what a command means for its folder, saving, restoring, and exactness."""
