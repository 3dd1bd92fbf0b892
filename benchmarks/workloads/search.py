"""What both sides of the `search_speed` suite search with."""

OBSERVATION_SIZE = 42
NUM_SIMULATIONS, NUM_ACTIONS, DISCOUNT = 50, 7, 0.997
SEARCHES = ("puct", "gumbel")
# The state's size, and the widths of the representation, the dynamics and the prediction.
NETWORKS = {"default": (32, (64,), (64,), (64,)), "large": (128, (256, 256), (256,), (128,))}
