"""Finds the Python state that a graph takes as fixed, and notices when it changes."""
