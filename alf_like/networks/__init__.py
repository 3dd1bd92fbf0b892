"""Networks, their heads and their action distributions.

A network is called as `network(observation, state, step_type)` and returns `(output, state)`. The
observation is `[B, ...]` or `[T, B, ...]`; the other two matter only to a recurrent network.
The parts to build one from are in `encoder`, `inputs` and `layers`.
"""

from alf_like.networks.actors import ActorDistributionNetwork, ActorNetwork
from alf_like.networks.attention import AttentionMemory
from alf_like.networks.classifiers import MLP, ResNet
from alf_like.networks.critics import CriticNetwork, Ensemble, ValueNetwork
from alf_like.networks.distributions import (
    Categorical,
    CategoricalReturns,
    Distribution,
    Joint,
    Normal,
    QuantileReturns,
    SquashedNormal,
)
from alf_like.networks.encoder import EncodingNetwork, Network
from alf_like.networks.graph import EdgeNetwork, GraphActorNetwork, GraphCriticNetwork
from alf_like.networks.latent import VariationalLatent
from alf_like.networks.layers import (
    BatchRenorm,
    NoisyLinear,
    SimbaLayers,
    draws_noise,
    evaluating,
    with_noise,
)
from alf_like.networks.muzero_models import Inference, MlpModel, OutputSizes, ResidualModel
from alf_like.networks.particle_network import ParticleNetwork
from alf_like.networks.projections import (
    CategoricalProjectionNetwork,
    JointProjectionNetwork,
    NormalProjectionNetwork,
    clipped_exp,
)
from alf_like.networks.q_heads import CategoricalQHead, ImplicitQuantileQHead, QuantileQHead
from alf_like.networks.q_network import QNetwork, require_plain_values
from alf_like.networks.supports import CategoricalSupport, ScalarSupport, Support
from alf_like.networks.target import TargetNetwork
from alf_like.networks.text import TransformerClassifier
from alf_like.networks.unet import UNet

__all__ = [
    "MLP",
    "ActorDistributionNetwork",
    "ActorNetwork",
    "AttentionMemory",
    "BatchRenorm",
    "Categorical",
    "CategoricalProjectionNetwork",
    "CategoricalQHead",
    "CategoricalReturns",
    "CategoricalSupport",
    "CriticNetwork",
    "Distribution",
    "EdgeNetwork",
    "EncodingNetwork",
    "Ensemble",
    "GraphActorNetwork",
    "GraphCriticNetwork",
    "ImplicitQuantileQHead",
    "Inference",
    "Joint",
    "JointProjectionNetwork",
    "MlpModel",
    "Network",
    "NoisyLinear",
    "Normal",
    "NormalProjectionNetwork",
    "OutputSizes",
    "ParticleNetwork",
    "QNetwork",
    "QuantileQHead",
    "QuantileReturns",
    "ResNet",
    "ResidualModel",
    "ScalarSupport",
    "SimbaLayers",
    "SquashedNormal",
    "Support",
    "TargetNetwork",
    "TransformerClassifier",
    "UNet",
    "ValueNetwork",
    "VariationalLatent",
    "clipped_exp",
    "draws_noise",
    "evaluating",
    "require_plain_values",
    "with_noise",
]
