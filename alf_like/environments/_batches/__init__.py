"""The ways to step a batch of environments: here, in workers, or as one vector environment."""
