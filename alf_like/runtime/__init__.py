"""The machinery under a trainer: collecting, learning, graph capture, checkpoints, events."""
