"""The settings of MuZero's two searches. `ops.search` has the searches themselves."""

from typing import Annotated, Literal

from torch import nn

from alf_like import configurable, ops
from alf_like.core.checks import NonNegative, Positive, PositiveCount, Range
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter, ScheduledFraction, ScheduledWeight
from alf_like.ops.search import Plan, Root, Step

_Simulations = Annotated[int, Range(1, 10_000)]


class Search(nn.Module):
    """`search(root, step, explores)` gives a `Plan`. Unless it explores, it draws nothing."""

    def __init__(
        self, num_simulations: int, num_eval_simulations: int | None, temperature: ScheduledWeight
    ) -> None:
        super().__init__()
        self.visit_temperature = Hyperparameter(temperature)
        self._num_simulations = num_simulations
        self._num_eval_simulations = num_eval_simulations or num_simulations


@configurable
class MCTS(Search):
    """pUCT. `ops.puct_search` explains the settings.

    Args:
        num_eval_simulations: For evaluation and loaded policies, if it is another number.
        value_normalization: What Q values are scaled by: the range within each `'node'`, or over
            the `'tree'` as in the paper.
    """

    def __init__(
        self,
        num_simulations: _Simulations = 25,
        num_eval_simulations: _Simulations | None = None,
        temperature: ScheduledWeight = 1.0,
        root_dirichlet_alpha: Annotated[float, Range(1e-4, 1e4)] = 0.3,
        root_exploration_fraction: ScheduledFraction = 0.25,
        pb_c_init: Positive = 1.25,
        pb_c_base: Positive = 19652.0,
        value_normalization: Literal["node", "tree"] = "node",
        known_value_bounds: tuple[float, float] | None = None,
    ) -> None:
        super().__init__(num_simulations, num_eval_simulations, temperature)
        bounds, name = known_value_bounds, "MCTS.known_value_bounds"
        if bounds is not None and value_normalization != "tree":
            raise ConfigError(f"{name} needs MCTS.value_normalization = 'tree'. Or unset it.", name)
        if bounds is not None and not bounds[0] < bounds[1]:
            raise ConfigError(f"{name} must be (lowest, highest), not {bounds}.", name)
        self.root_exploration_fraction = Hyperparameter(root_exploration_fraction)
        self._alpha, self._c_init, self._c_base = root_dirichlet_alpha, pb_c_init, pb_c_base
        self._over_tree, self._bounds = value_normalization == "tree", bounds

    def forward(self, root: Root, step: Step, explores: bool) -> Plan:
        return ops.puct_search(
            root,
            step,
            self._num_simulations if explores else self._num_eval_simulations,
            temperature=self.visit_temperature.value if explores else 0.0,
            exploration_fraction=self.root_exploration_fraction.value if explores else None,
            dirichlet_alpha=self._alpha,
            pb_c_init=self._c_init,
            pb_c_base=self._c_base,
            normalize_over_tree=self._over_tree,
            known_value_bounds=self._bounds,
        )


@configurable
class GumbelMCTS(Search):
    """Gumbel MuZero's search, for few simulations. `ops.gumbel_search` explains the settings."""

    def __init__(
        self,
        num_simulations: _Simulations = 16,
        num_eval_simulations: _Simulations | None = None,
        temperature: ScheduledWeight = 1.0,
        max_considered_actions: PositiveCount = 16,
        c_visit: NonNegative = 50.0,
        c_scale: Annotated[float, Range(0, 10)] = 0.1,
    ) -> None:
        super().__init__(num_simulations, num_eval_simulations, temperature)
        self._most, self._c_visit, self._c_scale = max_considered_actions, c_visit, c_scale

    def forward(self, root: Root, step: Step, explores: bool) -> Plan:
        return ops.gumbel_search(
            root,
            step,
            self._num_simulations if explores else self._num_eval_simulations,
            temperature=self.visit_temperature.value if explores else 0.0,
            max_considered_actions=self._most,
            c_visit=self._c_visit,
            c_scale=self._c_scale,
        )
