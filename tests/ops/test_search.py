"""Both searches, against mctx, a plain recursive search, and the true rules of tic-tac-toe."""

import json
import math

import numpy as np
import pytest
import torch
from graphs import assert_matches_torch, compiled
from hypothesis import given
from hypothesis import strategies as st
from reference import REFERENCE, precisions
from scipy import stats

from alf_like import ops
from alf_like._capture.tracer import trace

SEARCHES = {
    "per_node": ops.puct_search,
    "over_tree": lambda *given, **more: ops.puct_search(*given, normalize_over_tree=True, **more),
    "gumbel": ops.gumbel_search,
}
every_search = pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)


def cases(name):
    return json.loads((REFERENCE / f"{name}.json").read_text())["cases"]


def table_model(table, dtype=torch.float64, roots=(0,)):
    """The root and the step of a model whose states are numbers."""
    names = ("reward", "prior_logits", "value", "discount")
    reward, logits, value, discount = (torch.tensor(table[name], dtype=dtype) for name in names)
    following, state = torch.tensor(table["next_state"]), torch.tensor(roots)
    mask = ~torch.tensor(table["invalid_root_actions"]).expand(len(state), -1)

    def step(state, action):
        after = following[state, action]
        discounts = discount.expand(len(state))
        return ops.Leaf(after, value[after], logits[after], reward[state, action], discounts)

    return ops.Root(state, value[state], logits[state], mask), step


def random_table(seed, discount=0.9, num_actions=4):
    random, shape = np.random.default_rng(seed), (12, num_actions)
    return {
        "next_state": random.integers(0, 12, shape),
        "reward": random.normal(0, 0.5, shape),
        "prior_logits": random.normal(0, 1, shape),
        "value": random.normal(0, 1, 12),
        "discount": discount,
        "invalid_root_actions": random.permutation(num_actions) > random.integers(num_actions),
    }


@precisions
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.quick_cases(2)
def test_puct_has_the_visit_counts_of_mctx(dtype, tolerance, compiles):
    def search_all():
        plans = []
        for given_ in (case["inputs"] for case in cases("mcts")):
            constants = {name: given_[name] for name in ("pb_c_init", "pb_c_base")}
            model = table_model(given_, dtype)
            plans.append(ops.puct_search(*model, given_["num_simulations"], **constants))
        return [part for plan in plans for part in (plan.visit_counts[0], plan.value[0])]

    found = compiled(search_all)() if compiles else search_all()
    for case, visits, value in zip(cases("mcts"), found[::2], found[1::2], strict=True):
        assert visits.tolist() == case["expected"]["visit_counts"]
        expected = pytest.approx(case["expected"]["root_value"], rel=tolerance, abs=tolerance)
        assert value.item() == expected


@pytest.mark.parametrize("case", cases("gumbel_mcts"))
def test_gumbel_search_has_the_visits_action_and_policy_of_mctx(case):
    table, expected = case["inputs"], case["expected"]
    most = table["max_considered_actions"]
    model = table_model(table)
    plan = ops.gumbel_search(*model, table["num_simulations"], max_considered_actions=most)
    assert plan.visit_counts[0].tolist() == expected["visit_counts"]
    assert plan.action.item() == expected["action"]
    assert plan.policy[0].tolist() == pytest.approx(expected["action_weights"], abs=1e-6)


def visits_as_in_the_paper(table, num_simulations, bounds):
    """Appendix B of Schrittwieser et al., one node at a time."""

    def node(state, is_legal=True):
        weights = np.exp(table["prior_logits"][state]) * is_legal
        returns = [table["value"][state]]
        return {"state": state, "prior": weights / weights.sum(), "returns": returns, "below": {}}

    def q(parent, action):
        value = np.mean(parent["below"][action]["returns"])
        return table["reward"][parent["state"], action] + table["discount"] * value

    def score(parent, action):
        count, child = len(parent["returns"]), parent["below"].get(action)
        bonus = parent["prior"][action] * math.sqrt(count) * (1.25 + math.log(1 + (count + 1) / 50))
        if child is None:
            return bonus
        value = (q(parent, action) - min(seen)) / (max(seen) - min(seen))
        return value + bonus / (1 + len(child["returns"]))

    def simulate(parent):
        action = max(range(len(parent["prior"])), key=lambda action: score(parent, action))
        if action in parent["below"]:
            value = simulate(parent["below"][action])
        else:
            parent["below"][action] = child = node(table["next_state"][parent["state"], action])
            value = child["returns"][0]
        seen.append(q(parent, action))
        parent["returns"].append(
            table["reward"][parent["state"], action] + table["discount"] * value
        )
        return parent["returns"][-1]

    root, seen = node(0, ~table["invalid_root_actions"]), list(bounds or [table["value"][0]])
    for _ in range(num_simulations):
        simulate(root)
    return [len(root["below"].get(a, {}).get("returns", ())) for a in range(len(root["prior"]))]


@given(st.integers(0, 10**6), st.sampled_from([0.9, -1.0]), st.sampled_from([None, (-3.0, 3.0)]))
def test_normalizing_over_the_tree_matches_a_recursive_search(seed, discount, bounds):
    table = random_table(seed, discount)
    plan = SEARCHES["over_tree"](*table_model(table), 20, pb_c_base=50, known_value_bounds=bounds)
    assert plan.visit_counts[0].tolist() == visits_as_in_the_paper(table, 20, bounds)


@every_search
def test_compiled_search_equals_the_eager_one_and_calls_no_torch_to_walk(search):
    model = table_model(random_table(1, -1.0, 6), roots=range(12))
    program = assert_matches_torch(lambda: list(search(*model, 30)))
    assert not [call for call in program.left_to_torch if call.namespace == "alf_like"]


@every_search
def test_trees_of_a_batch_do_not_meet_and_share_each_call_of_the_model(search):
    table, sizes = random_table(2), []
    root, step = table_model(table, roots=range(12))
    together = search(root, lambda *pair: sizes.append(len(pair[1])) or step(*pair), 15)
    assert sizes == [12] * 15
    alone = [search(*table_model(table, roots=[state]), 15) for state in range(12)]
    torch.testing.assert_close(list(together), [torch.cat(parts) for parts in zip(*alone)])


@given(st.integers(0, 10**6), st.integers(1, 12), st.booleans())
def test_exploration_keeps_to_the_legal_actions(seed, num_simulations, is_gumbel):
    torch.manual_seed(seed)
    table = random_table(seed)
    model, illegal = table_model(table, roots=range(12)), table["invalid_root_actions"]
    if is_gumbel:
        plan = ops.gumbel_search(*model, num_simulations, temperature=5.0)
    else:
        plan = ops.puct_search(*model, num_simulations, temperature=5.0, exploration_fraction=1.0)
    assert not illegal[plan.action].any() and not plan.policy[:, illegal].any()
    assert (plan.visit_counts.sum(1) == num_simulations).all()
    torch.testing.assert_close(plan.policy.sum(1), torch.ones(12, dtype=torch.float64))


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_action_follows_the_visits_at_the_temperature(temperature):
    torch.manual_seed(0)
    model = table_model(cases("mcts")[2]["inputs"], roots=[0] * 4000)
    plan = ops.puct_search(*model, 48, temperature=torch.tensor(temperature))
    weights = np.array([34, 10, 4]) ** (1 / temperature)
    assert plan.action.bincount() / 4000 == pytest.approx(weights / weights.sum(), abs=0.02)


def test_gumbel_search_with_one_simulation_samples_from_the_prior():
    torch.manual_seed(0)
    root, step = table_model(cases("mcts")[2]["inputs"], roots=[0] * 4000)
    shares = ops.gumbel_search(root, step, 1, temperature=1.0).action.bincount() / 4000
    assert shares == pytest.approx(root.logits[0].softmax(0), abs=0.025)


@pytest.mark.parametrize("alpha", [0.03, 0.3, 2.5])
def test_dirichlet_noise_has_beta_marginals_on_the_mask(alpha):
    torch.manual_seed(0)
    noise = ops.dirichlet_noise(alpha, torch.tensor([True, False, True, True]).expand(20_000, 4))
    assert not noise[:, 1].any()
    points = torch.tensor([1e-6, 1e-2, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99])
    found = (noise[:, :1] <= points).double().mean(0)
    assert found == pytest.approx(stats.beta(alpha, 2 * alpha).cdf(points), abs=0.012)


LINES = torch.tensor([[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 4, 8], [2, 4, 6]])
LINES = torch.cat([LINES, LINES[:3].T])


def true_tic_tac_toe(board, action):
    """It knows the rules, and nothing about which positions are good."""
    board = board.scatter(1, action.unsqueeze(1), 1.0)
    wins = (board[:, LINES].sum(-1) == 3).any(1)
    is_over = wins | (board != 0).all(1)
    logits = torch.where((board == 0) | is_over.unsqueeze(1), 0.0, -math.inf)
    return ops.Leaf(-board, torch.zeros(len(board)), logits, wins.float(), is_over.float() - 1)


@every_search
def test_either_side_takes_a_win_and_blocks_a_loss_given_the_true_model(search):
    # X moves where the stones are even. Where one can win, the other threatens to as well.
    positions = {"XX.OO....": 2, "XX.OO...X": 5, "X..OO...X": 5, "XX..O....": 2}
    own = ["XO"[text.count("X") > text.count("O")] for text in positions]
    assert own == ["X", "O", "X", "O"]
    cells = [[(c != ".") * (2.0 * (c == me) - 1) for c in text] for text, me in zip(positions, own)]
    board = torch.tensor(cells)
    root = ops.Root(board, torch.zeros(4), torch.zeros(4, 9), board == 0)
    plan = search(root, true_tic_tac_toe, 200)
    assert plan.action.tolist() == list(positions.values())
    assert (plan.value[:2] > 0.8).all()


@every_search
def test_memory_is_linear_in_batch_times_simulations(search):
    def needed(size, num_simulations):
        model = table_model(random_table(0), roots=[0] * size)
        calls = trace(lambda: list(search(*model, num_simulations))).calls
        return sum(buffer.size for buffer in {view.buffer for c in calls for view in c.writes})

    least = needed(16, 8)  # It counts every temporary, as if none were ever freed.
    assert needed(16, 32) <= 4 * least and needed(64, 8) <= 4 * least
