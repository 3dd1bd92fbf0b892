"""Training on several processes or machines: ranks, remote actors and Ray."""
