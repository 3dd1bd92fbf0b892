"""Small tasks for several agents, and for Dict and Tuple actions, whose answers are known."""

import gymnasium
import numpy as np
import pettingzoo
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

import alf_like


class Visit(pettingzoo.ParallelEnv):
    """Two hosts stay for 4 steps, and each earns 1 a step.

    A guest, with other spaces, is there for the second and the third step, and earns 2 on each.
    The environment goes on offering it 100 afterwards, and fails if it is given its action then.
    """

    metadata = {"render_modes": ["rgb_array"]}
    possible_agents = ["host_0", "guest", "host_1"]

    def __init__(self, continuous=False, render_mode=None, cuts_off=False):
        self.continuous, self.render_mode, self.cuts_off = continuous, render_mode, cuts_off
        self.pay = 1.0

    def observation_space(self, agent):
        return Box(0, 1, (5,)) if agent == "guest" else Discrete(5)

    def action_space(self, agent):
        size = 3 if agent == "guest" else 2
        return Box(-2, 2, (size,)) if self.continuous else Discrete(size, start=1)

    def _seen(self, agents):
        return {a: np.eye(5, dtype="f4")[self.time] if a == "guest" else self.time for a in agents}

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["host_0", "host_1"]
        return self._seen(self.agents), {}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        assert all(self.action_space(agent).contains(actions[agent]) for agent in actions)
        self.time += 1
        rewards = {"host_0": self.pay, "host_1": self.pay, "guest": [0, 2, 2, 100][self.time - 1]}
        listed = self.agents + ["guest"] * (self.time == 1)
        ends = {agent: self.time == (3 if agent == "guest" else 4) for agent in listed}
        self.agents = [agent for agent in listed if not ends[agent]]
        flags = [ends, dict.fromkeys(ends, False)][:: -1 if self.cuts_off else 1]
        return self._seen(listed), rewards, *flags, {a: {"time": self.time} for a in listed}

    def render(self):
        return np.full((16, 16, 3), 50 * self.time, np.uint8)


parallel_env = Visit


class TensorVisit(alf_like.TensorEnvironment):
    possible_agents = Visit.possible_agents
    observation_space = Dict({a: Visit().observation_space(a) for a in possible_agents})
    action_space = Dict({a: Visit().action_space(a) for a in possible_agents})

    def reset(self, batch_size):
        return torch.zeros(batch_size, dtype=torch.int64)

    def step(self, time, action):
        guest = torch.tensor([0, 2, 2, 100.0])[time]
        return time + 1, {"host_0": 1, "host_1": 1, "guest": guest}, time == 3, {"time": time + 1}

    def is_present(self, time):
        return {"host_0": True, "host_1": True, "guest": (time >= 1) & (time < 3)}

    def observe(self, time):
        return {"host_0": time, "host_1": time, "guest": torch.eye(5)[time]}


class HiddenCoin(pettingzoo.ParallelEnv):
    """Each agent earns the coin, 1 or -1, which only the global state shows."""

    metadata = {}
    possible_agents = [0, 1]
    state_space = Box(-1, 1, (1,))

    def observation_space(self, agent):
        return Box(0, 1, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def state(self):
        return np.float32([self.coin])

    def _for_all(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.generator = np.random.default_rng(seed)
        self.coin, self.agents = self.generator.choice([-1, 1]), [0, 1]
        return self._for_all(np.float32([0])), self._for_all({})

    def step(self, actions):
        self.agents = []
        return tuple(map(self._for_all, (np.float32([0]), self.coin, True, False, {})))


class Recall(pettingzoo.ParallelEnv):
    """Each agent is shown a cue of its own once, and earns 1 for naming it two steps later.

    The mask comes in `info`. It forbids action 2 on that step, and action 0 before.
    """

    metadata = {}
    possible_agents = ["agent_0", "agent_1"]

    def observation_space(self, agent):
        return Discrete(4)

    def action_space(self, agent):
        return Discrete(3)

    def _shown(self):
        self.mask = np.int8([1, 1, 0] if self.time == 2 else [0, 1, 1])
        seen = {a: [cue, 2, 3, 2][self.time] for a, cue in self.cues.items()}
        return seen, {agent: {"action_mask": self.mask} for agent in self.cues}

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.generator = np.random.default_rng(seed)
        self.time, self.agents = 0, list(self.possible_agents)
        self.cues = {agent: int(self.generator.integers(2)) for agent in self.agents}
        return self._shown()

    def step(self, actions):
        assert all(self.mask[action] for action in actions.values())
        self.time += 1
        ends = dict.fromkeys(self.agents, self.time == 3)
        rewards = {a: float(ends[a] and actions[a] == self.cues[a]) for a in self.agents}
        self.agents = [] if self.time == 3 else self.agents
        seen, infos = self._shown()
        return seen, rewards, ends, dict.fromkeys(ends, False), infos


_MASK = Box(0, 1, (3,), np.int8)


class Hybrid(gymnasium.Env):
    """Choose a tool, and how hard to use it. Tool 3 would be best, and is forbidden on side 1.

    So the best is (3, 4) on side 0, and (2, -2) on side 1.
    """

    TARGETS, PAY = {1: 0.0, 2: -2.0, 3: 4.0}, {1: -2.0, 2: 1.0, 3: 3.0}

    def __init__(self, kind="dict", is_opaque=False):
        self.kind, self.handle = kind, object() if is_opaque else None
        tool, force = Discrete(3, start=1), Box(-6, 6, (1,))
        is_dict = kind == "dict"
        self.action_space = Dict(tool=tool, force=force) if is_dict else Tuple([force, tool])
        self.observation_space = Dict(
            side=Discrete(2), action_mask=Dict(tool=_MASK) if is_dict else _MASK
        )

    def seen(self, side):
        self.side, mask = side, np.int8([1, 1, 1 - side])
        return {"side": side, "action_mask": {"tool": mask} if self.kind == "dict" else mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.seen(int(self.np_random.integers(2))), {}

    def parts(self, action):
        return (
            (action["tool"], action["force"][0])
            if self.kind == "dict"
            else (action[1], action[0][0])
        )

    def step(self, action):
        assert self.action_space.contains(action)
        tool, force = self.parts(action)
        assert (tool, self.side) != (3, 1)
        self.time += 1
        reward = self.PAY[tool] - 0.1 * abs(force - self.TARGETS[tool])
        return self.seen(int(self.np_random.integers(2))), reward, self.time == 3, False, {}


class TensorHybrid(alf_like.TensorEnvironment):
    observation_space = Box(-np.inf, np.inf, (4,))
    action_space = Dict(gears=MultiDiscrete([2, 3], start=[1, 0]), more=Tuple([Box(0, 4, (2,))]))
    max_episode_steps = 5

    def reset(self, batch_size):
        return torch.zeros(batch_size, 4)

    def step(self, state, action):
        return torch.cat([action["gears"], action["more"][0]], 1), action["more"][0].sum(1), False


class Pairs(gymnasium.Env):
    observation_space = Discrete(3)

    def __init__(self, is_box=False):
        self.action_space = Box(-1, 1, (2,)) if is_box else Tuple([Discrete(4), Discrete(4)])

    def reset(self, *, seed=None, options=None):
        return 0, {}


class MaskedInInfo(Visit):
    """Its actions have parts, and only `info` says which are legal."""

    def __init__(self, is_late=False):
        super().__init__()
        self.is_late = is_late

    def action_space(self, agent):
        return Dict(a=MultiDiscrete([2, 2]), b=Box(0, 1, (1,))) if agent == "guest" else Discrete(2)

    def _infos(self):
        own = {"a": (np.int8([0, 1]), np.int8([1, 0])), "b": None}
        return {a: {"action_mask": own if a == "guest" else [0, 1]} for a in self.agents}

    def reset(self, seed=None, options=None):
        return super().reset()[0], {} if self.is_late else self._infos()

    def step(self, actions):
        assert actions["host_0"] == 1 or self.is_late
        assert "guest" not in actions or actions["guest"]["a"].tolist() == [1, 0]
        return *super().step(actions)[:4], self._infos()
