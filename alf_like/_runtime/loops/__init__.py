"""Loops in C++ around compiled graphs. Each is a shortcut: Python gives the same bits, slower."""
