"""The algorithms that the shared suites run. A new algorithm joins them all by a line here."""

import dataclasses
import os
import signal

import pytest
import runs
import torch

import alf_like


@dataclasses.dataclass(frozen=True)
class Entry:
    """`small` is a quick set-up with a schedule in it. `gamma` names the discount's parameter.

    `network` is the one that acts, if it can have a memory, and `memory` gives every network one.
    """

    small: str
    gamma: str
    continuous: bool = False
    iterations_to_learn: int = 500
    network: str | None = "ActorDistributionNetwork"
    critic: str | None = None
    cell: str = "lstm"

    def memory(self, size):
        networks = filter(None, (self.network, self.critic))
        return "".join(f"{network}.{self.cell}_hidden_size = {size}\n" for network in networks)

    def attention(self, length):
        """As `memory`, with attention to so many steps."""
        lines = [f"{n}.memory_ctor = @AttentionMemory" for n in (self.network, self.critic) if n]
        settings = {"memory_length": length, "size": 8, "num_heads": 2}
        lines += [f"AttentionMemory.{name} = {settings[name]}" for name in settings if self.network]
        return "".join(f"{line}\n" for line in lines)


_RATE = """
    Adam.lr = @lr/LinearScheduler()
    lr/LinearScheduler.progress_type = 'percent'
    lr/LinearScheduler.schedule = [(0, 1e-2), (1, 1e-3)]
"""
_ACTOR_CRITIC = """
    ActorDistributionNetwork.fc_layer_params = (16,)
    ValueNetwork.fc_layer_params = (16,)
    create_environment.num_parallel_environments = 4
"""
_REPLAY = """
    create_environment.num_parallel_environments = 2
    TrainerConfig.initial_collect_steps = 20
    TrainerConfig.unroll_length = 2
    TrainerConfig.mini_batch_size = 64
"""
_PRIORITIES = """
    TrainerConfig.priority_replay = True
    TrainerConfig.priority_replay_beta = @beta/LinearScheduler()
    beta/LinearScheduler.progress_type = 'percent'
    beta/LinearScheduler.schedule = [(0, 0.4), (0.5, 1)]
"""
_DQN = f"""TrainerConfig.algorithm_ctor = @DqnAlgorithm
    QNetwork.fc_layer_params = (16,)
    DqnAlgorithm.target_update_period = 3
    DqnAlgorithm.rollout_epsilon_greedy = @epsilon/LinearScheduler()
    epsilon/LinearScheduler.progress_type = 'iterations'
    epsilon/LinearScheduler.schedule = [(0, 1.0), (20, 0.3)]
    {_REPLAY}{_RATE}"""
_DETERMINISTIC = f"""
    ActorNetwork.fc_layer_params = (16,)
    CriticNetwork.joint_fc_layer_params = (32, 32)
    {_REPLAY}{_RATE}"""
_SOFT = f"""
    ActorDistributionNetwork.fc_layer_params = (16,)
    CriticNetwork.joint_fc_layer_params = (32, 32)
    {_REPLAY}{_RATE}"""
# Its targets bootstrap from stored search values, so old steps have to leave the buffer. Searches
# this small need more exploration than the default, or they settle on one action. It ends
# half-way, since the values are those of the policy that explores.
_MUZERO = f"""TrainerConfig.algorithm_ctor = @MuzeroAlgorithm
    MuzeroAlgorithm.num_unroll_steps = 2
    MuzeroAlgorithm.td_steps = 2
    TrainerConfig.replay_buffer_length = 50
    heat/StepScheduler.progress_type = 'percent'
    MlpModel.state_size = 8
    MlpModel.representation_layers = (16,)
    MlpModel.dynamics_layers = (16,)
    MlpModel.prediction_layers = (16,)
    {_REPLAY}{_RATE}"""

ALGORITHMS = {
    "a2c": Entry(
        f"""TrainerConfig.algorithm_ctor = @ActorCriticAlgorithm
        TrainerConfig.unroll_length = 6
        ActorCriticLoss.entropy_regularization = 0.01
        {_ACTOR_CRITIC}{_RATE}""",
        "ActorCriticLoss.gamma",
        critic="ValueNetwork",
    ),
    "impala": Entry(
        f"""TrainerConfig.algorithm_ctor = @ActorCriticAlgorithm
        TrainerConfig.unroll_length = 6
        ActorCriticAlgorithm.loss_class = @VtraceLoss
        VtraceLoss.entropy_regularization = 0.01
        {_ACTOR_CRITIC}{_RATE}""",
        "VtraceLoss.gamma",
        critic="ValueNetwork",
    ),
    **{
        name: Entry(
            f"""TrainerConfig.algorithm_ctor = @{kind}
            TrainerConfig.unroll_length = 12
            TrainerConfig.mini_batch_size = 20
            TrainerConfig.num_updates_per_train_iter = 2
            {_ACTOR_CRITIC}{_RATE}""",
            "PPOLoss.gamma",
            iterations_to_learn=80,
            critic="ValueNetwork",
        )
        for name, kind in (("ppo", "PPOAlgorithm"), ("mappo", "MappoAlgorithm"))
    },
    "limited_ppo": Entry(
        f"""TrainerConfig.algorithm_ctor = @PPOAlgorithm
        TrainerConfig.unroll_length = 12
        TrainerConfig.mini_batch_size = 20
        TrainerConfig.num_updates_per_train_iter = 3
        PPOAlgorithm.target_kl = 0.002
        PPOLoss.value_clipping = 1.0
        {_ACTOR_CRITIC}{_RATE}""",
        "PPOLoss.gamma",
        iterations_to_learn=120,
        critic="ValueNetwork",
    ),
    "pqn": Entry(
        f"""TrainerConfig.algorithm_ctor = @PqnAlgorithm
        create_environment.num_parallel_environments = 4
        TrainerConfig.unroll_length = 12
        TrainerConfig.mini_batch_size = 20
        QNetwork.fc_layer_params = (16,)
        PqnAlgorithm.optimizer = @Adam()
        PqnAlgorithm.rollout_epsilon_greedy = @epsilon/LinearScheduler()
        epsilon/LinearScheduler.progress_type = 'percent'
        epsilon/LinearScheduler.schedule = [(0, 1.0), (0.5, 0.02)]
        {_RATE}""",
        "PqnAlgorithm.gamma",
        iterations_to_learn=120,
        network="QNetwork",
    ),
    "dqn": Entry(
        _DQN,
        "OneStepTDLoss.gamma",
        network="QNetwork",
    ),
    "rainbow": Entry(
        f"""{_DQN}{_PRIORITIES}
        DqnAlgorithm.critic_loss_ctor = @NStepTDLoss
        QNetwork.dueling = True
        QNetwork.noisy_std = 0.1
        QNetwork.head_ctor = @CategoricalQHead
        CategoricalQHead.num_atoms = 25
        CategoricalQHead.min_value = 0
        CategoricalQHead.max_value = 12
        """,
        "NStepTDLoss.gamma",
        network="QNetwork",
    ),
    "r2d2": Entry(
        f"""{_DQN}{_PRIORITIES}
        DqnAlgorithm.critic_loss_ctor = @NStepTDLoss
        DqnAlgorithm.epsilon_spread = 1
        NStepTDLoss.num_steps = 2
        NStepTDLoss.burn_in_steps = 2
        NStepTDLoss.rescale_values = True
        QNetwork.dueling = True
        QNetwork.head_ctor = @ImplicitQuantileQHead
        ImplicitQuantileQHead.num_samples = 4
        ImplicitQuantileQHead.embedding_size = 8
        """,
        "NStepTDLoss.gamma",
        network="QNetwork",
        cell="gru",
    ),
    "variational_qr_dqn": Entry(
        f"""{_DQN}
        QNetwork.latent_ctor = @VariationalLatent
        VariationalLatent.latent_size = 4
        VariationalLatent.decoder_fc_layer_params = (8,)
        QNetwork.head_fc_layer_params = (16,)
        QNetwork.head_ctor = @QuantileQHead
        QuantileQHead.num_quantiles = 5
        """,
        "OneStepTDLoss.gamma",
        network="QNetwork",
    ),
    "ddpg": Entry(
        f"""TrainerConfig.algorithm_ctor = @DdpgAlgorithm
        DdpgAlgorithm.target_update_tau = 0.5
        DdpgAlgorithm.exploration_std = 0.5
        {_DETERMINISTIC}""",
        "OneStepTDLoss.gamma",
        continuous=True,
        network="ActorNetwork",
        critic="CriticNetwork",
    ),
    "td3": Entry(
        f"""TrainerConfig.algorithm_ctor = @Td3Algorithm
        Td3Algorithm.target_update_tau = 0.5
        Td3Algorithm.exploration_std = 0.5
        Td3Algorithm.target_noise_std = 0.05
        {_DETERMINISTIC}{_PRIORITIES}""",
        "OneStepTDLoss.gamma",
        continuous=True,
        network="ActorNetwork",
        critic="CriticNetwork",
    ),
    "discrete_sac": Entry(
        f"""TrainerConfig.algorithm_ctor = @SacAlgorithm
        ActorDistributionNetwork.fc_layer_params = (16,)
        QNetwork.fc_layer_params = (16,)
        SacAlgorithm.target_update_tau = 0.5
        SacAlgorithm.initial_log_alpha = -5
        {_REPLAY}{_RATE}""",
        "OneStepTDLoss.gamma",
        critic="QNetwork",
    ),
    "sac": Entry(
        f"""TrainerConfig.algorithm_ctor = @SacAlgorithm
        SacAlgorithm.target_update_tau = 0.5
        SacAlgorithm.actor_update_period = 2
        SacAlgorithm.initial_log_alpha = -5
        {_SOFT}""",
        "OneStepTDLoss.gamma",
        continuous=True,
        critic="CriticNetwork",
    ),
    "redq_with_simba": Entry(
        f"""TrainerConfig.algorithm_ctor = @SacAlgorithm
        EncodingNetwork.layers_ctor = @SimbaLayers
        SimbaLayers.expansion = 2
        SacAlgorithm.num_critics = 3
        SacAlgorithm.num_sampled_critics = 2
        SacAlgorithm.target_update_tau = 0.5
        SacAlgorithm.initial_log_alpha = -5
        ActorDistributionNetwork.fc_layer_params = (16,)
        CriticNetwork.joint_fc_layer_params = (16,)
        {_REPLAY}{_RATE}""",
        "OneStepTDLoss.gamma",
        continuous=True,
        critic="CriticNetwork",
    ),
    "tqc": Entry(
        f"""TrainerConfig.algorithm_ctor = @TqcAlgorithm
        TqcAlgorithm.num_quantiles = 5
        TqcAlgorithm.top_quantiles_to_drop_per_net = 1
        TqcAlgorithm.target_update_tau = 0.5
        TqcAlgorithm.initial_log_alpha = -5
        {_SOFT}""",
        "OneStepTDLoss.gamma",
        continuous=True,
        critic="CriticNetwork",
    ),
    "crossq": Entry(
        f"""TrainerConfig.algorithm_ctor = @CrossQAlgorithm
        CrossQAlgorithm.initial_log_alpha = -5
        BatchRenorm.warm_up_batches = 8
        BatchRenorm.momentum = 0.1
        Adam.eps = 1e-3
        {_SOFT}""",
        "OneStepTDLoss.gamma",
        continuous=True,
    ),
    "muzero": Entry(
        f"""{_MUZERO}{_PRIORITIES}
        MCTS.num_simulations = 5
        MCTS.temperature = @heat/StepScheduler()
        heat/StepScheduler.schedule = [(0.5, 1), (1, 0)]
        MCTS.pb_c_init = 4
        MCTS.root_exploration_fraction = 0.5
        MCTS.value_normalization = 'tree'
        MuzeroAlgorithm.value_support = @CategoricalSupport()
        MuzeroAlgorithm.reward_support = @ScalarSupport()
        CategoricalSupport.min_value = 0
        CategoricalSupport.max_value = 12
        CategoricalSupport.num_bins = 9
        """,
        "MuzeroAlgorithm.discount",
        iterations_to_learn=400,
        network=None,
    ),
    "gumbel_muzero": Entry(
        f"""{_MUZERO}
        MuzeroAlgorithm.search = @GumbelMCTS()
        GumbelMCTS.num_simulations = 2
        GumbelMCTS.temperature = @heat/StepScheduler()
        heat/StepScheduler.schedule = [(0.5, 4), (1, 0.5)]
        MuzeroAlgorithm.reanalyze_ratio = 0.5
        MuzeroAlgorithm.value_support = @ScalarSupport()
        MuzeroAlgorithm.reward_support = @ScalarSupport()
        """,
        "MuzeroAlgorithm.discount",
        iterations_to_learn=400,
        network=None,
    ),
}

_IQL = f"""TrainerConfig.algorithm_ctor = @IqlAlgorithm
    IqlAlgorithm.expectile = 0.9
    IqlAlgorithm.inverse_temperature = 10
    IqlAlgorithm.target_update_tau = 0.5
    ActorDistributionNetwork.fc_layer_params = (16,)
    ValueNetwork.fc_layer_params = (16,)
    {_RATE}"""
_BC = f"""TrainerConfig.algorithm_ctor = @BcAlgorithm
    ActorDistributionNetwork.fc_layer_params = (16,)
    {_RATE}"""
OFFLINE = {
    "bc": Entry(_BC, "", continuous=True),
    "discrete_bc": Entry(_BC, ""),
    "iql": Entry(
        f"{_IQL}CriticNetwork.joint_fc_layer_params = (16,)",
        "OneStepTDLoss.gamma",
        continuous=True,
        critic="ValueNetwork",
    ),
    "discrete_iql": Entry(
        f"{_IQL}QNetwork.fc_layer_params = (16,){_PRIORITIES}",
        "OneStepTDLoss.gamma",
        critic="QNetwork",
    ),
    "td3_bc": Entry(
        f"""TrainerConfig.algorithm_ctor = @Td3BcAlgorithm
        Td3BcAlgorithm.target_update_tau = 0.5
        Td3BcAlgorithm.target_noise_std = 0.05
        ActorNetwork.fc_layer_params = (16,)
        CriticNetwork.joint_fc_layer_params = (32, 32)
        {_RATE}""",
        "OneStepTDLoss.gamma",
        continuous=True,
        network="ActorNetwork",
        critic="CriticNetwork",
    ),
}

_CLASSIFIER = """TrainerConfig.algorithm_ctor = @Classifier
    Classifier.model_ctor = @MLP
    MLP.fc_layer_params = (8,)
"""
# For a costly repeat of a shared test, `make test` takes one algorithm of each family.
ONE_OF_EACH_FAMILY = runs.slow_unless(ALGORITHMS, {"ppo", "rainbow", "sac", "muzero"}.__contains__)

SUPERVISED = {
    "classifier": _CLASSIFIER,
    "regularized_classifier": f"""{_CLASSIFIER}
        Classifier.label_smoothing = 0.1
        Classifier.random_shift = 1
        Classifier.cutmix = @CutMix()
        Classifier.vat = @VirtualAdversarialLoss()
        VirtualAdversarialLoss.xi = 0.5
        Classifier.decoder_ctor = @ConditionalDecoder
        split_data.num_labels = 120
    """,
    "hypernetwork": """TrainerConfig.algorithm_ctor = @HyperNetwork
        HyperNetwork.fc_layer_params = (4,)
        HyperNetwork.use_fc_bn = True
        HyperNetwork.prior_std = 3
    """,
}


def on_toy(name, task, **arguments):
    """The gin text for an algorithm on a task of toy_envs.py."""
    entry = ALGORITHMS[name]
    return f"""{entry.small}
        create_environment.env_name = 'toy_envs:{task}-v0'
        create_environment.env_kwargs = {arguments | {"continuous": entry.continuous}}
    """


def on_forks(name, has_environment=True):
    """The gin text for an offline algorithm on the episodes of recorded.py."""
    entry = OFFLINE[name]
    environment = f"""create_environment.env_name = 'recorded:Fork-v0'
        create_environment.env_kwargs = {{'continuous': {entry.continuous}}}"""
    return f"""import recorded
        {entry.small}
        TrainerConfig.offline_data = @{"continuous" if entry.continuous else "discrete"}_forks
        TrainerConfig.mini_batch_size = 64
        {environment * has_environment}
    """


def on_classic_control(name):
    entry = ALGORITHMS[name]
    return f"""{entry.small}
        create_environment.env_name = '{"Pendulum-v1" if entry.continuous else "CartPole-v1"}'
        create_environment.max_episode_steps = 15
    """


def with_memory_and_transformers(name):
    """The suites share this set-up, and so its compiled graphs. The replay buffer wraps around."""
    more = ", @RewardNormalizer" * ("ppo" in name)
    return f"""{on_classic_control(name)}
        TrainerConfig.data_transformer_ctor = [@FrameStacker, @ObservationNormalizer{more}]
        {ALGORITHMS[name].memory(4)}
        TrainerConfig.replay_buffer_length = 25
        TrainerConfig.mini_batch_length = 3
    """


def on_twin(name):
    """Its windows are long enough for a recurrent network to be a compiled loop."""
    return f"""{with_memory_and_transformers(name)}
        create_environment.backend = 'tensor'
        TrainerConfig.mini_batch_length = 9
    """


def assert_equal_trees(ours, theirs, path="", **tolerance):
    """Equal bits, or with `rtol` and `atol`, floats that are close."""
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys(), path
        for key in ours:
            assert_equal_trees(ours[key], theirs[key], f"{path}/{key}", **tolerance)
    elif isinstance(ours, list | tuple):
        assert len(ours) == len(theirs), path
        for key, pair in enumerate(zip(ours, theirs)):
            assert_equal_trees(*pair, f"{path}/{key}", **tolerance)
    elif isinstance(ours, torch.Tensor):
        limits = tolerance or {"rtol": 0, "atol": 0}
        torch.testing.assert_close(ours, theirs, msg=lambda text: f"{path}: {text}", **limits)
    else:
        assert ours == theirs, path


@alf_like.configurable
class Hook(alf_like.Callback):
    """Calls whatever a test has put into `Hook.actions`, with the trainer."""

    actions = {}

    def on_start(self, trainer):
        self.actions.get("start", lambda _: None)(trainer)

    def on_iteration(self, trainer):
        for key in ("every", trainer.progress.iteration):
            self.actions.get(key, lambda _: None)(trainer)

    def on_end(self, trainer):
        self.actions.get("end", lambda _: None)(trainer)


def train_with_hook(root, text, actions, **settings):
    Hook.actions = actions
    try:
        return runs.train(root, f"import suite\n{text}", callbacks="[@Hook()]", **settings)
    finally:
        Hook.actions = {}


def assert_paths_agree(text, iterations=12, tolerance=1e-5):
    for root, compiles in (("eager", False), ("compiled", True)):
        run = runs.train(
            root, text, num_iterations=iterations, compile=compiles, summary_interval=3
        )
        assert run.compiled == compiles
    assert "eagerly" not in runs.log("compiled")
    eager, compiled = (runs.saved(root) for root in ("eager", "compiled"))
    assert_equal_trees(eager, compiled, rtol=tolerance, atol=tolerance)
    eager, compiled = (runs.events(f"{root}/train") for root in ("eager", "compiled"))
    assert eager.keys() == compiled.keys()
    for tag in (tag for tag in eager if tag.startswith(("loss", "values", "grad_norm", "lr"))):
        steps, values = zip(*eager[tag])
        assert [step for step, _ in compiled[tag]] == list(steps)
        expected = pytest.approx([float(v) for v in values], rel=10 * tolerance, abs=10 * tolerance)
        assert [float(value) for _, value in compiled[tag]] == expected, tag


class Killed(BaseException):
    """Ends a run without a last save, as SIGKILL does."""


def terminate(_trainer):
    os.kill(os.getpid(), signal.SIGTERM)


def kill(_trainer):
    raise Killed


def assert_resumes_exactly(text, **settings):
    settings = {"num_iterations": 24, "num_checkpoints": 4} | settings
    unbroken = train_with_hook("unbroken", text, {}, **settings)
    with pytest.raises(SystemExit):
        train_with_hook("broken", text, {5: terminate}, **settings)
    with pytest.raises(Killed):
        train_with_hook("broken", text, {15: kill}, **settings)
    assert runs.status("broken")["checkpoint_iteration"] < 15
    resumed = train_with_hook("broken", text, {}, **settings)
    assert runs.status("broken")["exact_resume"], runs.log("broken")
    assert resumed.weights_sha256 == unbroken.weights_sha256
    for part in ("policy", "training"):
        assert_equal_trees(runs.saved("broken", part), runs.saved("unbroken", part))
