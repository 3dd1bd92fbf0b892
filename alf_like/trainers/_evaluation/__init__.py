"""Measures a policy or a model without changing the run."""
