"""Copies a run's scalars from its event files to a tracker, in a process without torch."""
