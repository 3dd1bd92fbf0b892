"""The parts behind `ReplayBuffer`: priorities, episodes, and its copy on a GPU."""
