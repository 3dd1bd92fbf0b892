"""Graph SAC and its feature extractor: the shared suites, and what is particular to graphs."""

import numpy as np
import pytest
import runs
import torch
from suite import (
    assert_equal_trees,
    assert_paths_agree,
    assert_resumes_exactly,
    train_with_hook,
)
from toy_images import EXTRACTOR, GRAPH_SAC, WARM_START, box
from toy_supervised import assert_resumes_in_mid_epoch

import alf_like
from alf_like import Batch, ConfigError, Experience, StepType, TensorSpec, TimeStep, nest
from alf_like.algorithms import FeatureExtractor, GraphSacAlgorithm, feature_extractor
from alf_like.data.intensity import IntensityScale
from alf_like.data.superpixels import Graph, Superpixels, segmentation_errors

EPISODES = "GraphSacAlgorithm.replay = 'episodes'\n"
STOP_QUALITY = """
    TrainerConfig.env_attributes = {'stop_quality': @RunningAverageScheduler()}
    RunningAverageScheduler.metric = 'Metrics/edge_error'
    RunningAverageScheduler.initial_value = 0.5
"""


@pytest.mark.parametrize(
    "more",
    [
        "",
        pytest.param(EPISODES, marks=pytest.mark.slow),
        "SegmentationEnv.reward = 'subgraph'\nSegmentationEnv.subgraph_size = 3",
    ],
    ids=["transitions", "episodes", "subgraphs"],
)
@pytest.mark.quick_cases(1)
def test_agent_learns_to_cut_out_unseen_boxes(more):
    runs.train("run", GRAPH_SAC + more, num_iterations=150)
    model = alf_like.load_model("run")
    for image, truth in (box(seed, 20, 24) for seed in range(100, 105)):
        graph, weights = model.edge_weights(image)
        assert np.array_equal(graph.segments(weights), graph.segments(graph.true_weights(truth)))


@pytest.mark.slow
def test_compiled_graphs_match_eager_code_in_both_phases():
    assert_paths_agree(GRAPH_SAC + WARM_START + EPISODES + "Adam.eps = 1e-3", tolerance=1e-3)


@pytest.mark.gpu
def test_cuda_graphs_match_eager_code_in_both_phases():
    text = GRAPH_SAC + WARM_START + EPISODES + "Adam.eps = 1e-3\nTrainerConfig.device = 'cuda'"
    assert_paths_agree(text, tolerance=1e-2)


@pytest.mark.parametrize(
    "compiles", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "compiled"]
)
def test_resume_is_exact_in_the_warm_start_at_its_end_and_after_it(compiles):
    text = GRAPH_SAC + WARM_START + EPISODES + STOP_QUALITY + "Adam.eps = 1e-3"
    assert_resumes_in_mid_epoch(text, [2, 6, 7, 12], num_iterations=14, compile=compiles)


def test_resume_is_exact_with_priorities_and_once_the_episodes_wrap_around():
    settings = {"replay_buffer_length": 4, "unroll_length": 3, "priority_replay": True}
    assert_resumes_exactly(GRAPH_SAC + STOP_QUALITY, evaluate=True, num_eval_episodes=1, **settings)


def test_a_run_freezes_its_extractor_and_logs_losses_scores_and_pictures():
    seen = {}

    def keep(trainer):
        weights = trainer.algorithm.extractor.state_dict().values()
        seen[trainer.progress.iteration] = [weight.clone() for weight in weights]

    settings = {"evaluate": True, "num_eval_episodes": 2, "summary_interval": 1}
    text = GRAPH_SAC + WARM_START + "TrainerConfig.env_attributes = {'stop_quality': 1}"
    run = train_with_hook("run", text, {"every": keep}, num_iterations=6, **settings)
    assert not any(map(torch.equal, seen[1], seen[2]))
    assert_equal_trees(seen[2], seen[6])
    trained, evaluated = runs.events("run/train"), runs.events("run/eval")
    assert trained.keys() >= {
        *(f"loss/{name}" for name in ("contrastive", "dice", "side", "l2", "actor", "critic")),
        *(f"values/{name}" for name in ("policy_mean", "policy_scale", "stop_quality")),
    }
    scores = ("rand_error", "variation_of_information", "edge_accuracy", "SuccessRate")
    pictures = ("input", "superpixels", "prediction", "truth")
    assert evaluated.keys() >= {
        "eval/validation_acc",
        *(f"Metrics/{name}" for name in scores),
        *(f"segmentation/{name}" for name in pictures),
    }
    assert trained["Metrics/AverageEpisodeLength"][-1][1] == 1
    assert run.eval["Metrics/AverageEpisodeLength"] == 2
    assert "WARNING" not in runs.log("run")


def test_extractor_trains_alone_and_is_taken_into_another_run():
    runs.train("alone", EXTRACTOR + "Adam.lr = 1e-2", num_iterations=30)
    image, truth = box(100, 20, 24)
    assert np.array_equal(alf_like.load_model("alone").predict([image])[0], truth)
    text = f"""{GRAPH_SAC}
        FeatureExtractor.side_weight = 1
        TrainerConfig.initial_weights = @InitialWeights()
        InitialWeights.root_dir = 'alone'
        InitialWeights.modules = {{'extractor': ''}}
    """
    runs.train("run", text, num_iterations=3)
    extractor = alf_like.load_model("run").algorithm.extractor
    assert_equal_trees(dict(extractor.state_dict()), runs.saved("alone")["weights"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GRAPH_SAC + EPISODES + "TrainerConfig.priority_replay = True", "whole episodes"),
        (GRAPH_SAC + "TrainerConfig.data_transformer_ctor = @FrameStacker", "changed the graph"),
        (GRAPH_SAC + "create_environment.env_name = 'Pendulum-v1'", "use SacAlgorithm"),
        (GRAPH_SAC + "image_tiles.max_edges = 9", r"room for \d+ edges.*max_edges is 9"),
        (GRAPH_SAC + "SegmentationEnv.data_ctor = @digits", "must give image_tiles"),
        (GRAPH_SAC + "SegmentationEnv.split = 'test'", "no test split"),
        (EXTRACTOR + "TrainerConfig.data_ctor = @digits", "learns from labelled images"),
    ],
    ids=range(7),
)
def test_what_cannot_work_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        runs.train("run", text, num_iterations=1)


# The maths, on one graph that is padded and numbered in several ways.

IMAGE, LABELS = IntensityScale()(box(0, 17, 22)[0])[None], box(0, 17, 22)[1]
GRAPH = Superpixels(4)(IMAGE)
COUNT = len(GRAPH.edges)
ACTIONS, REWARDS, NOISE = torch.rand(3, 6, 1, COUNT, generator=torch.Generator().manual_seed(0))


def observed(graph=GRAPH, shape=LABELS.shape, extra=0, order=slice(None)):
    """Two episodes of two steps, in which three edges in a row form a reward group."""
    padded = graph.padded(IMAGE, shape, graph._size + extra)
    tile = {name: torch.from_numpy(array)[None] for name, array in padded.items()}

    def per_edge(values, junk):
        return torch.nn.functional.pad(
            values[..., order], (0, len(padded["edges"]) - COUNT), value=junk
        )

    tile["image"][:, :, ~(tile["superpixels"][0] >= 0)] = 3
    observation = nest.map_structure(lambda leaf: leaf.expand(6, *leaf.shape), tile) | {
        "groups": per_edge(torch.arange(COUNT).expand(6, 1, -1) // 3, -1),
        "weights": per_edge(ACTIONS.roll(1, 0), 0.7),
        "round": torch.tensor([[0], [1], [2]] * 2),
    }
    kinds = torch.tensor([[StepType.FIRST], [StepType.MID], [StepType.LAST]] * 2)
    action, discount = per_edge(2 * ACTIONS - 1, 0.9), (kinds != StepType.LAST).float()
    time_step = TimeStep(kinds, per_edge(-REWARDS, 5), discount, observation, action, kinds, {})
    return Experience(time_step, action, ((), ((), ())), (), discount > 0), per_edge(NOISE, 2)


def build(batch, **settings):
    spec = nest.map_structure(lambda leaf: TensorSpec.from_tensor(leaf, 2), batch.observation)
    edges = TensorSpec(batch.action.shape[2:], minimum=-1, maximum=1)
    torch.manual_seed(0)
    return GraphSacAlgorithm(spec | {"round": TensorSpec.discrete(3)}, edges, edges, **settings)


def losses_of(algorithm, batch, noise, monkeypatch):
    monkeypatch.setattr(torch, "randn", lambda shape, **_: noise[: shape[0]])
    nodes = algorithm.extractor.features(nest.map_structure(lambda x: x[0], batch.observation))
    batch = batch._replace(rollout_info=nodes.detach().expand(6, *nodes.shape))
    return algorithm.train_step(batch.steps(stop=algorithm.window.num_steps)).loss


def everything(graph, monkeypatch, **layout):
    """The outputs for each real edge, and the losses and gradients of both phases."""
    batch, noise = observed(graph, **layout)
    extractor_ctor = lambda *specs: FeatureExtractor(*specs, dice_weight=1, side_weight=1)  # noqa: E731
    algorithm = build(batch, replay="episodes", extractor_ctor=extractor_ctor)
    first = nest.map_structure(lambda leaf: leaf[0], batch.time_step)
    targets = torch.full((1, 2, *first.observation["superpixels"].shape[1:]), -1.0)
    own = np.array([LABELS, graph.node_labels(LABELS)[graph.superpixels]], np.float32)
    targets[0, :, :17, :22] = torch.from_numpy(own)
    losses = algorithm.extractor.train_step(Batch(first.observation, targets)).loss
    losses |= losses_of(algorithm, batch, noise, monkeypatch)
    trained = [parameter for parameter in algorithm.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(sum(loss.sum() for loss in losses.values()), trained)
    assert all(gradient.any() for gradient in gradients)
    state = algorithm.initial_state(1)
    outputs = algorithm.predict_step(first, state).output[0, :COUNT]
    return outputs, [algorithm.predict_value(first, state), losses, gradients]


def test_padding_changes_no_output_loss_or_gradient(monkeypatch):
    padded = everything(GRAPH, monkeypatch, shape=(27, 32), extra=41)
    assert_equal_trees(padded, everything(GRAPH, monkeypatch), rtol=1e-4, atol=1e-5)


def test_taking_the_edges_in_parts_changes_nothing(monkeypatch):
    whole = everything(GRAPH, monkeypatch)
    monkeypatch.setattr("alf_like.networks.graph._EDGES_AT_A_TIME", COUNT // 3)
    assert_equal_trees(everything(GRAPH, monkeypatch), whole, rtol=1e-4, atol=1e-5)


def test_renumbering_the_nodes_permutes_the_result_and_nothing_else(monkeypatch):
    numbers = np.random.default_rng(0).permutation(GRAPH.num_nodes).astype(np.int32)
    edges = np.sort(numbers[GRAPH.edges], axis=1)  # Some now run the other way.
    order = np.lexsort(edges.T)
    renumbered = Graph(numbers[GRAPH.superpixels], edges[order])
    outputs, rest = everything(GRAPH, monkeypatch)
    assert outputs.std() > 1e-3
    found = everything(renumbered, monkeypatch, order=order)
    assert_equal_trees(found, (outputs[order], rest), rtol=1e-4, atol=1e-5)
    weights = ACTIONS[0, 0].numpy()
    errors = segmentation_errors(GRAPH.segments(weights), renumbered.segments(weights[order]))
    assert errors["rand_error"] == 0


@pytest.mark.parametrize("replay", ["transitions", "episodes"])
def test_targets_bootstrap_or_are_the_episodes_own_returns(replay, monkeypatch):
    batch, noise = observed(extra=5)
    algorithm = build(batch, replay=replay, temperature=0.0, gamma=0.5)
    for critics, value in ((algorithm.critics, 0), (algorithm.target.network, 10)):
        for critic in critics:
            torch.nn.init.zeros_(critic.network.head.weight)
            torch.nn.init.constant_(critic.network.head.bias, value)
    loss = losses_of(algorithm, batch, noise, monkeypatch)["critic"]
    first, second = -REWARDS[1], -REWARDS[2]
    targets = [first + 0.5 * 10] if replay == "transitions" else [first + 0.5 * second, second]
    torch.testing.assert_close(loss[: len(targets)], 2 * torch.stack(targets).square().mean(-1))


@pytest.mark.parametrize("temperature", [None, 0.25], ids=["optimised", "constant"])
def test_temperature_is_tuned_to_an_entropy_for_each_real_edge_or_rests(temperature, monkeypatch):
    batch, noise = observed(extra=300)
    algorithm = build(batch, temperature=temperature, target_entropy=-2, initial_log_alpha=-1)
    for head in (algorithm.actor.network.head, *(c.network.head for c in algorithm.critics)):
        torch.nn.init.zeros_(head.weight)  # The policy is tanh of a standard normal, and Q is 0.
    losses = losses_of(algorithm, batch, noise, monkeypatch)
    draws = NOISE[0].double().numpy()
    entropy = np.mean(draws**2 / 2 + np.log(2 * np.pi) / 2 + np.log(1 - np.tanh(draws) ** 2))
    (gradient,) = torch.autograd.grad(losses["alpha"].sum(), algorithm.log_alpha)
    assert gradient.item() == pytest.approx(0 if temperature else entropy + 2, rel=1e-5)
    assert losses["actor"].item() == pytest.approx(-(temperature or np.exp(-1)) * entropy, rel=1e-5)


def test_a_large_image_gets_the_same_features_in_blocks(monkeypatch):
    image = IntensityScale()(np.random.default_rng(0).random((1, 301, 141)))
    graph = Superpixels()(image)
    tile = nest.map_structure(
        lambda array: torch.from_numpy(array)[None], graph.padded(image, (301, 141), graph._size)
    )
    extractor = FeatureExtractor(
        nest.map_structure(lambda x: TensorSpec.from_tensor(x, 1), tile), TensorSpec()
    )
    whole = extractor.features(tile)
    monkeypatch.setattr(feature_extractor, "_BLOCK_SIDE", 1)
    heights = []
    extractor.unet.register_forward_hook(lambda _, given, __: heights.append(given[0].shape[2]))
    torch.testing.assert_close(extractor.features(tile), whole, rtol=1e-4, atol=1e-5)
    assert len(heights) == 6 and max(heights) < 301
