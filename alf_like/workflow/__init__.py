"""Work on whole runs: training from a gin file, loading a policy, playing it."""
