"""The `Algorithm` base classes, and a file for each family of algorithms."""

from alf_like.algorithms.actor_critic import ActorCriticAlgorithm, ActorCriticBase, ActorCriticLoss
from alf_like.algorithms.base import Algorithm, OffPolicyAlgorithm, OnPolicyAlgorithm
from alf_like.algorithms.bc import BcAlgorithm
from alf_like.algorithms.classifier import Classifier
from alf_like.algorithms.crossq import CrossQAlgorithm
from alf_like.algorithms.curiosity import ICM, RND, PredictionError
from alf_like.algorithms.ddpg import DdpgAlgorithm, Td3Algorithm
from alf_like.algorithms.dqn import DqnAlgorithm
from alf_like.algorithms.feature_extractor import FeatureExtractor
from alf_like.algorithms.graph_sac import GraphSacAlgorithm
from alf_like.algorithms.hypernetwork import HyperNetwork
from alf_like.algorithms.intrinsic_reward import IntrinsicReward
from alf_like.algorithms.iql import IqlAlgorithm
from alf_like.algorithms.mappo import MappoAlgorithm
from alf_like.algorithms.mcts import MCTS, GumbelMCTS, Search
from alf_like.algorithms.muzero import MuzeroAlgorithm
from alf_like.algorithms.ppo import PPOAlgorithm, PPOLoss
from alf_like.algorithms.pqn import PqnAlgorithm
from alf_like.algorithms.regressor import Regressor
from alf_like.algorithms.regularizers import ConditionalDecoder, CutMix, VirtualAdversarialLoss
from alf_like.algorithms.sac import SacAlgorithm
from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.algorithms.target_entropy import calc_default_target_entropy
from alf_like.algorithms.td3_bc import Td3BcAlgorithm
from alf_like.algorithms.td_loss import NStepTDLoss, OneStepTDLoss
from alf_like.algorithms.tqc import TqcAlgorithm
from alf_like.algorithms.transitions import Transitions
from alf_like.algorithms.vtrace import VtraceLoss

__all__ = [
    "ICM",
    "MCTS",
    "RND",
    "ActorCriticAlgorithm",
    "ActorCriticBase",
    "ActorCriticLoss",
    "Algorithm",
    "BcAlgorithm",
    "Classifier",
    "ConditionalDecoder",
    "CrossQAlgorithm",
    "CutMix",
    "DdpgAlgorithm",
    "DqnAlgorithm",
    "FeatureExtractor",
    "GraphSacAlgorithm",
    "GumbelMCTS",
    "HyperNetwork",
    "IntrinsicReward",
    "IqlAlgorithm",
    "MappoAlgorithm",
    "MuzeroAlgorithm",
    "NStepTDLoss",
    "OffPolicyAlgorithm",
    "OnPolicyAlgorithm",
    "OneStepTDLoss",
    "PPOAlgorithm",
    "PPOLoss",
    "PqnAlgorithm",
    "PredictionError",
    "Regressor",
    "SacAlgorithm",
    "Search",
    "SupervisedAlgorithm",
    "Td3Algorithm",
    "Td3BcAlgorithm",
    "TqcAlgorithm",
    "Transitions",
    "VirtualAdversarialLoss",
    "VtraceLoss",
    "calc_default_target_entropy",
]
