"""From a name to a PettingZoo environment, and from that to a Gymnasium one."""

import dataclasses
import importlib
import pkgutil
import sys
from typing import Any

from alf_like.core.errors import ConfigError, _suggest
from alf_like.environments._agents.adapter import ENV_NAME, Adapter
from alf_like.environments._agents.parallel import Parallel
from alf_like.environments._agents.roster import TeamSettings
from alf_like.environments._agents.turns import Turns


def is_pettingzoo(env: Any) -> bool:
    package: Any = sys.modules.get("pettingzoo")
    return package is not None and isinstance(env, package.ParallelEnv | package.AECEnv)


def adapted(env: Any, settings: TeamSettings) -> Adapter:
    from pettingzoo import ParallelEnv
    from pettingzoo.utils import aec_to_parallel

    if isinstance(env, ParallelEnv):
        return Parallel(env, settings)
    if getattr(env, "metadata", {}).get("is_parallelizable"):
        return Parallel(aec_to_parallel(env), settings)
    return Turns(env)


@dataclasses.dataclass(frozen=True)
class Named:
    """Makes the environment of `module`, of `module:function`, or of `[module:]namespace/id`."""

    __name__: str

    @property
    def module(self) -> str:
        module = self.__name__.partition(":")[0]
        return "pettingzoo" if "/" in module else module

    def __call__(self, **arguments: Any) -> Any:
        name, module = self.__name__.rpartition(":")[2], self._imported()
        if "/" in name:
            return _registered(name, arguments)
        for attribute in [name] if ":" in self.__name__ else ["parallel_env", "env"]:
            if callable(make := getattr(module, attribute, None)):
                return make(**arguments)
        wanted = f"'{name}'" if ":" in self.__name__ else "`parallel_env` or `env`"
        raise ConfigError(
            f"the module '{self.module}' has no {wanted} to make an environment. Name one that "
            "has, such as 'mpe2.simple_spread_v4', or write 'my_module:MyEnv'.",
            ENV_NAME,
        )

    def _imported(self) -> Any:
        try:
            return importlib.import_module(self.module)
        except ModuleNotFoundError as error:
            if error.name != self.module or self.module in ("pettingzoo", "mpe2"):
                raise
        parent = self.module.rpartition(".")[0]
        found = pkgutil.iter_modules(getattr(sys.modules.get(parent), "__path__", []), f"{parent}.")
        raise ConfigError(
            f"there is no module '{self.module}' on PYTHONPATH, in the working folder or beside "
            f"the gin file.{_suggest(self.module, [each.name for each in found])}",
            ENV_NAME,
        )


def _registered(name: str, arguments: dict[str, Any]) -> Any:
    import pettingzoo

    known: Any = {"parallel": pettingzoo.parallel_registry, "aec": pettingzoo.aec_registry}
    for kind in known:
        if name in known[kind]:
            return pettingzoo.make(kind, name, **arguments)
    advice = _suggest(name, known["aec"]) or " For another package's, write 'module:id'."
    raise ConfigError(f"PettingZoo has no environment '{name}'.{advice}", ENV_NAME)
