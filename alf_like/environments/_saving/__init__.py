"""Saves and restores environments in mid-episode, without pickles."""
