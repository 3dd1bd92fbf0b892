"""SAC over the edges of a superpixel graph: each edge has its own action, reward and value."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from alf_like import configurable, ops
from alf_like.algorithms.feature_extractor import FeatureExtractor
from alf_like.algorithms.sac import SacAlgorithm
from alf_like.algorithms.td_loss import NStepTDLoss
from alf_like.core import summary
from alf_like.core.checks import PositiveCount
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import ScheduledFraction, ScheduledWeight
from alf_like.core.nest import Nest
from alf_like.core.schedulers import Scheduler
from alf_like.core.specs import TensorSpec, is_superpixel_graph
from alf_like.core.time_step import AlgStep, EpisodeLayout, Experience, LossInfo, TimeStep
from alf_like.networks import GraphActorNetwork, GraphCriticNetwork, Network
from alf_like.optimizers import Optimizer

_PIXELS = ("image", "superpixels")
_GRAPH = (*_PIXELS, "edges", "edge_mask", "node_mask")


@configurable(denylist=["observation_spec", "action_spec", "reward_spec"])
class GraphSacAlgorithm(SacAlgorithm):
    """For `alf_like/Segmentation-v0`. `SacAlgorithm` explains the parameters that it shares.

    The `extractor` stays as a phase or `InitialWeights` left it. So its features are worked out
    while acting, and replay keeps them once for each episode, with the image and the graph.

    Args:
        replay: What a batch is made of: one-step `'transitions'`, or whole `'episodes'` whose
            targets are their own returns.
        target_entropy: For each real edge.
    """

    closing_results = {"Metrics/rand_error": "a Rand error of {:.3f}"}
    closing_command = "predict --input PATH --output FOLDER"
    defaults = {
        "create_environment.num_parallel_environments": 2,
        "create_environment.info_keys": (
            *("rand_error", "variation_of_information", "edge_accuracy", "edge_error"),
        ),
        "TrainerConfig.initial_collect_steps": 200,
        "TrainerConfig.mini_batch_size": 4,
        "TrainerConfig.replay_buffer_length": 2000,
        "Adam.lr": 2e-3,
    }

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: TensorSpec,
        reward_spec: TensorSpec,
        extractor_ctor: Callable[..., FeatureExtractor] = FeatureExtractor,
        actor_network_cls: Callable[..., Network] = GraphActorNetwork,
        critic_network_cls: Callable[..., Network] = GraphCriticNetwork,
        actor_optimizer: Optimizer | None = None,
        critic_optimizer: Optimizer | None = None,
        alpha_optimizer: Optimizer | None = None,
        replay: Literal["transitions", "episodes"] = "transitions",
        gamma: ScheduledFraction = 0.5,
        target_entropy: float | Scheduler = -1.0,
        initial_log_alpha: float = -3.0,
        temperature: ScheduledWeight | None = None,
        target_update_tau: ScheduledFraction = 0.02,
        target_update_period: PositiveCount = 1,
        actor_update_period: PositiveCount = 1,
    ) -> None:
        _check(observation_spec, action_spec, reward_spec)
        tile = {name: observation_spec[name] for name in _GRAPH}
        extractor = extractor_ctor(tile, TensorSpec((2, *tile["superpixels"].shape)))
        nodes = TensorSpec((*tile["node_mask"].shape, extractor.feature_size))
        num_rounds, is_episodic = int(observation_spec["round"].maximum), replay == "episodes"
        super().__init__(
            _with_nodes(observation_spec, nodes),
            action_spec,
            actor_network_cls,
            critic_network_cls,
            actor_optimizer,
            critic_optimizer,
            alpha_optimizer,
            target_entropy,
            initial_log_alpha,
            temperature,
            target_update_tau,
            target_update_period,
            actor_update_period,
            # A return of as many steps as an episode can have never bootstraps.
            functools.partial(NStepTDLoss, gamma, num_steps=num_rounds if is_episodic else 1),
        )
        self.extractor = extractor
        constant = (*(f"time_step/observation/{n}" for n in (*_GRAPH, "groups")), "rollout_info")
        self.episode_layout = EpisodeLayout(num_rounds, constant, whole=is_episodic)
        if is_episodic:
            self.window = dataclasses.replace(self.window, length=num_rounds + 1)

    def node_features(self, graph: Nest) -> Tensor:
        """`[B, N, F]`. `Segmenter` asks once for each image, and passes them back as `nodes`."""
        return graph["nodes"] if "nodes" in graph else self.extractor.features(graph)

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        nodes = self.node_features(time_step.observation)
        return super().rollout_step(_seen(time_step, nodes), state)._replace(info=nodes)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        nodes = self.node_features(time_step.observation)
        return super().predict_step(_seen(time_step, nodes), state)._replace(info=nodes)

    def predict_value(self, time_step: TimeStep, state: Nest) -> Tensor:
        step = self.predict_step(time_step, state)
        values, _ = self.critics((_seen(time_step, step.info).observation, step.output), state[1])
        return torch.minimum(*values).sum(-1)

    def train_step(self, batch: Experience) -> LossInfo:
        batch = batch._replace(time_step=_seen(batch.time_step, batch.rollout_info))
        info: Any = super().train_step(batch)
        first = self.window.burn_in
        is_real = batch.observation["edge_mask"][first : first + len(info.priority)]

        def per_graph(values: dict[str, Tensor]) -> dict[str, Tensor]:
            return {n: ops.mean_where(v, is_real) if v.ndim else v for n, v in values.items()}

        priority = ops.mean_where(info.priority, is_real)
        return LossInfo(per_graph(info.loss), extra=per_graph(info.extra), priority=priority)

    def summarize_rollout(self, experience: Experience) -> None:
        acted = experience.steps(stop=-1)
        graph = _seen(acted.time_step, acted.rollout_info).observation
        policy, _ = self.actor(graph, acted.initial_state[0])
        for name, value in {"mean": (policy.mode() + 1) / 2, "scale": policy.std}.items():
            summary.scalar(f"values/policy_{name}", ops.masked_mean(value, graph["edge_mask"]))


def _with_nodes(observation: Nest, nodes: Any) -> Nest:
    return {k: v for k, v in observation.items() if k not in _PIXELS} | {"nodes": nodes}


def _seen(time_step: TimeStep, nodes: Tensor) -> TimeStep:
    return time_step._replace(observation=_with_nodes(time_step.observation, nodes))


def _check(observation_spec: Nest, action_spec: TensorSpec, reward_spec: TensorSpec) -> None:
    if not is_superpixel_graph(observation_spec) or reward_spec.shape != action_spec.shape:
        raise ConfigError(
            "GraphSacAlgorithm needs the observations and rewards of 'alf_like/Segmentation-v0'. "
            "For another environment, use SacAlgorithm.",
            "TrainerConfig.algorithm_ctor",
        )
    edges = observation_spec["edges"]
    if edges.dtype != "int32" or len(edges.shape) != 2:
        raise ConfigError(
            "a data transformer has changed the graph in the observation. Keep only those that "
            "change rewards. Images are normalised as they are read.",
            "TrainerConfig.data_transformer_ctor",
        )
