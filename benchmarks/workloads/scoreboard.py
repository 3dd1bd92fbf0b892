"""The examples that the `scoreboard` suite trains, with their targets and published scores."""

import dataclasses
import json
import statistics
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / "examples" / "baselines"
RETURN = "eval/Metrics/AverageReturn"


@dataclasses.dataclass(frozen=True)
class Entry:
    """Its median must reach `target`, or with `least`, so many of its seeds must."""

    example: str
    target: float
    num_seeds: int = 10
    least: int | None = 9
    task: str | None = None  # In place of the example's own `env_name`.
    published: float | None = None
    source: str = ""
    minutes: float | None = None  # The most that a run may take, on one core.
    episodes: int | None = 100  # Of the last evaluation. None keeps the example's own.
    metric: str = RETURN

    @property
    def name(self):
        return f"{self.example}.{self.task.split('/')[-1]}" if self.task else self.example

    @property
    def is_usual_task(self):
        text = (FOLDER.parent / f"{self.example}.gin").read_text()
        return not self.task or f"\ncreate_environment.env_name = {self.task!r}" in text

    def stored(self, folder=FOLDER):
        """The contents of its file, or None."""
        path = folder / f"{self.name}.json"
        return json.loads(path.read_bytes()) if path.exists() else None

    def scores(self, stored):
        return [run["finals"][self.metric] for run in stored["runs"]]

    def num_reaching(self, stored):
        return sum(score >= self.target for score in self.scores(stored))

    def misses(self, stored):
        scores = self.scores(stored)
        if self.least is None and (median := statistics.median(scores)) < self.target:
            yield f"{self.name}: the median is {median:,.1f}, below {self.target:,}"
        if self.least and (count := self.num_reaching(stored)) < self.least:
            yield f"{self.name}: {count} of {len(scores)} seeds reach {self.target:,}"
        if self.minutes and (minutes := stored["core_minutes"]) > self.minutes:
            yield f"{self.name}: a run takes {minutes} core-minutes, above {self.minutes}"


def family(example, minutes, source, *tasks):
    """Each task is its id, its target, the published score and its number of seeds."""
    return [
        Entry(example, target, seeds, None, task, published, source, minutes, episodes=20)
        for task, target, published, seeds in tasks
    ]


LONG = [
    *family(
        "ppo_mujoco",
        10,
        "Zoo's PPO",
        ("Hopper-v5", 2400, 2410, 3),
        ("Walker2d-v5", 3000, 3479, 3),
        ("HalfCheetah-v5", 4000, 5819, 3),
    ),
    *family(
        "efficient_mujoco",
        30,
        "CrossQ",
        ("Walker2d-v5", 2300, 3914, 3),
        ("HalfCheetah-v5", 7000, 8112, 3),
    ),
    *family(
        "pqn_minatar",
        20,
        "Pgx's PPO",
        ("MinAtar/Breakout-v1", 30, 50, 3),
        ("MinAtar/Asterix-v1", 22, 22, 3),
        ("MinAtar/SpaceInvaders-v1", 100, 145, 3),
        ("MinAtar/Freeway-v1", 55, 63, 1),
        ("MinAtar/Seaquest-v1", 25, 54, 1),
    ),
    Entry("dqn_pong", 15, 1, None, None, 21, "Zoo's PPO", 240, episodes=10),
]
_TARGETS = {
    475: "ac_cart_pole ppo_cart_pole dqn_cart_pole rainbow_cart_pole iqn_cart_pole "
    "vae_dqn_cart_pole sac_cart_pole reinforce_cart_pole impala_cart_pole",
    400: "ppo_lstm_masked_cart_pole r2d2_masked_cart_pole",
    -120: "dqn_mountain_car",
    -160: "icm_mountain_car",
    -180: "sac_pendulum ddpg_pendulum td3_pendulum tqc_pendulum droq_pendulum crossq_pendulum "
    "async_sac_pendulum",
    -250: "ppo_pendulum",
    0.9: "r2d3_deep_chain",
    0.8: "ppo_attention_repeat_previous rnd_minigrid",
}
SHORT = [Entry(name, target) for target, names in _TARGETS.items() for name in names.split()]
SHORT += [
    Entry("muzero_cart_pole", 475, 5, 4),
    Entry("her_bit_flipping", 0.95, metric="eval/Metrics/SuccessRate"),
    *(
        Entry(name, 97, episodes=None, metric="eval/test_acc")
        for name in ("classifier_digits", "vat_digits", "hypernet_digits")
    ),
]
ENTRIES = {entry.name: entry for entry in LONG + SHORT}
