"""Turns a step of plain PyTorch into a compiled graph, and guards that it stays the same step."""
