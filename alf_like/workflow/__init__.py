"""Work on whole runs: training from a gin file, loading a policy or a model, using it."""
