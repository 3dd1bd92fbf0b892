"""Checks that are too long or too large for the tests."""
