"""Advantage actor-critic (A2C; Mnih et al., 2016)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from alf_like import configurable, ops, summary
from alf_like.algorithms.base import Algorithm, OnPolicyAlgorithm
from alf_like.algorithms.intrinsic_reward import IntrinsicRewardCtor
from alf_like.core.hyperparameter import Hyperparameter, ScheduledFraction, ScheduledWeight
from alf_like.core.nest import Nest
from alf_like.core.time_step import AlgStep, Experience, LossInfo, TimeStep
from alf_like.networks import ActorDistributionNetwork, Distribution, Network, ValueNetwork
from alf_like.optimizers import Adam, Optimizer


class ActorCriticInfo(NamedTuple):
    """What is kept of each step. Acting gives the draw; `preprocess_experience` adds the rest."""

    draw: Nest
    log_prob: Nest = ()
    advantage: Nest = ()
    target_value: Nest = ()


@configurable
class ActorCriticLoss(nn.Module):
    """The policy gradient, a value loss and an entropy bonus.

    Args:
        gamma: The discount factor.
        td_lambda: The lambda of GAE and of the lambda-return.
        use_gae: Whether the advantage is GAE, or the value target minus the value.
        use_td_lambda_return: Whether the value target is the lambda-return, or the discounted
            return up to the end of the unroll.
        entropy_regularization: The weight of the entropy bonus.
        normalize_advantages: Whether each batch's advantages get mean 0 and variance 1.
        td_loss_weight: The weight of the value loss.
        td_error_loss_fn: The value loss, of a target and a prediction.

    Attributes:
        corrects_for_lag: Whether acting notes its log-probabilities, for `corrected_targets`.
    """

    corrects_for_lag = False

    def __init__(
        self,
        gamma: ScheduledFraction = 0.99,
        td_lambda: ScheduledFraction = 0.95,
        use_gae: bool = True,
        use_td_lambda_return: bool = True,
        entropy_regularization: ScheduledWeight | None = None,
        normalize_advantages: bool = False,
        td_loss_weight: ScheduledWeight = 0.5,
        td_error_loss_fn: Callable[[Tensor, Tensor], Tensor] = ops.element_wise_squared_loss,
    ) -> None:
        super().__init__()
        self.gamma = Hyperparameter(gamma)
        self.td_lambda = Hyperparameter(td_lambda)
        self.entropy_regularization = Hyperparameter(entropy_regularization or 0.0)
        self.td_loss_weight = Hyperparameter(td_loss_weight)
        self._use_gae = use_gae
        self._use_td_lambda_return = use_td_lambda_return
        self._normalize_advantages = normalize_advantages
        self._td_error_loss_fn = td_error_loss_fn

    def targets(self, experience: Experience, value: Tensor) -> tuple[Tensor, Tensor]:
        """The advantage and the value target of each step; `[T + 1, B]`, like `value`."""
        reward, discount = experience.reward[1:], self.gamma.value * experience.discount[1:]

        def advantage(td_lambda: Tensor | float) -> Tensor:
            gae = ops.generalized_advantage(
                reward, discount, value, td_lambda, experience.valid[:-1]
            )
            return torch.cat([gae, torch.zeros_like(gae[:1])])

        gae = advantage(self.td_lambda.value)
        gain = gae if self._use_td_lambda_return else advantage(1.0)
        return gae if self._use_gae else gain, value + gain

    def corrected_targets(
        self, experience: Experience, value: Tensor, log_ratio: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As `targets`, given how much likelier each action is now than when it was taken."""
        raise NotImplementedError

    def info_to_store(self, info: ActorCriticInfo, value: Tensor) -> Nest:
        """`info`, or a named tuple that has more fields after its own."""
        return info

    def policy_loss(self, log_prob: Tensor, advantage: Tensor, info: ActorCriticInfo) -> Tensor:
        return -log_prob * advantage

    def unweighted_value_loss(self, value: Tensor, info: ActorCriticInfo) -> Tensor:
        return self._td_error_loss_fn(info.target_value, value)

    def values_to_log(self, log_prob: Tensor, info: ActorCriticInfo) -> dict[str, Tensor]:
        """Further values of each step, to log."""
        return {}

    def forward(self, batch: Experience, policy: Distribution, value: Tensor) -> LossInfo:
        info: ActorCriticInfo = batch.rollout_info
        advantage = info.advantage
        if self._normalize_advantages:
            advantage = ops.masked_normalize(advantage, batch.valid)
        entropy, log_prob = policy.entropy(), policy.draw_log_prob(info.draw)
        losses = {
            "policy": self.policy_loss(log_prob, advantage, info),
            "value": self.td_loss_weight.value * self.unweighted_value_loss(value, info),
            "entropy": -self.entropy_regularization.value * entropy,
        }
        extra = {"entropy": entropy, "value": value} | self.values_to_log(log_prob.detach(), info)
        return LossInfo(losses, extra=extra)


class ActorCriticBase(Algorithm):
    """A policy and a value function. A2C and PPO differ in their loss and their use of data.

    Derive from it and from `OnPolicyAlgorithm` or `OffPolicyAlgorithm`.

    Attributes:
        default_loss_class: What `loss_class` is when it is unset.
    """

    default_loss_class: Callable[..., ActorCriticLoss] = ActorCriticLoss
    takes_structured_actions = True
    defaults = {"Adam.gradient_clipping": 0.5, "Adam.clip_by_global_norm": True, "Adam.eps": 1e-5}

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        actor_network_ctor: Callable[..., Network] = ActorDistributionNetwork,
        value_network_ctor: Callable[..., Network] = ValueNetwork,
        optimizer: Optimizer | None = None,
        loss_class: Callable[..., ActorCriticLoss] | None = None,
        intrinsic_reward_ctor: IntrinsicRewardCtor | None = None,
    ) -> None:
        super().__init__(observation_spec, action_spec)
        self.actor = actor_network_ctor(observation_spec, action_spec)
        self.critic = value_network_ctor(observation_spec)
        self.loss = (loss_class or self.default_loss_class)()
        self.corrects_for_lag = getattr(self.loss, "corrects_for_lag", False)
        self.use_window(self.window)
        self.add_optimizer(optimizer or Adam())
        self.use_intrinsic_reward(intrinsic_reward_ctor)

    def initial_state(self, batch_size: int) -> Nest:
        return self.actor.initial_state(batch_size), self.critic.initial_state(batch_size)

    def _act(self, time_step: TimeStep, state: Nest) -> tuple[Distribution, Nest]:
        actor_state, critic_state = state
        policy, actor_state = self.actor(time_step.observation, actor_state)
        if critic_state != ():  # Only a critic with a memory has to follow along.
            _, critic_state = self.critic(time_step.observation, critic_state)
        return policy, (actor_state, critic_state)

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        policy, state = self._act(time_step, state)
        draw = policy.draw()
        log_prob = policy.draw_log_prob(draw) if self.corrects_for_lag else ()
        return AlgStep(policy.to_action(draw), state, ActorCriticInfo(draw, log_prob))

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        policy, state = self._act(time_step, state)
        return AlgStep(policy.mode(), state)

    def predict_value(self, time_step: TimeStep, state: Nest) -> Tensor:
        return self.critic(time_step.observation, state[1])[0]

    def _evaluate(self, batch: Experience) -> tuple[Distribution, Tensor]:
        observation, (actor_state, critic_state), step_type = batch.network_inputs()
        policy, _ = self.actor(observation, actor_state, step_type)
        value, _ = self.critic(observation, critic_state, step_type)
        return policy, value

    def preprocess_experience(self, experience: Experience) -> Experience:
        policy, value = self._evaluate(experience)
        draw = experience.rollout_info.draw
        log_prob = policy.draw_log_prob(draw)
        if self.corrects_for_lag:
            log_ratio = log_prob - experience.rollout_info.log_prob
            advantage, target_value = self.loss.corrected_targets(experience, value, log_ratio)
        else:
            advantage, target_value = self.loss.targets(experience, value)
        if summary.should_record_summaries():
            explained = ops.explained_variance(target_value, value, experience.valid)
            summary.scalar("values/explained_variance", explained)
        info = ActorCriticInfo(draw, log_prob, advantage, target_value)
        return experience._replace(rollout_info=self.loss.info_to_store(info, value))

    def train_step(self, batch: Experience) -> LossInfo:
        batch = self.without_extra_step(batch)
        return self.loss(batch, *self._evaluate(batch))


@configurable(denylist=["observation_spec", "action_spec"])
class ActorCriticAlgorithm(ActorCriticBase, OnPolicyAlgorithm):
    """One policy-gradient step on each unroll. `loss_class` is `ActorCriticLoss` by default."""

    defaults = {"TrainerConfig.unroll_length": 16, "Adam.lr": 7e-4}
