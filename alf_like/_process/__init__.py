"""Processes: starting and talking to children, signals, memory. Nothing here loads torch."""
