"""Registers the built-in tasks. A task's module is imported only when the task is made."""

import gymnasium

gymnasium.register(
    "alf_like/MaskedCartPole-v1",
    f"{__name__}.masked_cart_pole:MaskedCartPole",
    reward_threshold=475.0,
    max_episode_steps=500,
)
gymnasium.register("alf_like/DeepChain-v0", f"{__name__}.deep_chain:DeepChain")
gymnasium.register("alf_like/BitFlipping-v0", f"{__name__}.bit_flipping:BitFlipping")
for game in ("TicTacToe", "ConnectFour"):
    gymnasium.register(f"alf_like/{game}-v0", f"{__name__}.line_games:{game}")
gymnasium.register(
    "alf_like/Segmentation-v0",
    "alf_like.environments.segmentation:SegmentationEnv",
    disable_env_checker=True,  # It takes only a number for a reward.
)
