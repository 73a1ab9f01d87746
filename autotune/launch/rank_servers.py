"""The fork servers from which a node's ranks start, one for each environment that they need."""

from collections.abc import Mapping
from typing import NamedTuple

from autotune.launch.workers import Workers
from autotune.spec.workload import Launch
from autotune.worker.preloading import Preload

COLD_START = "AUTOTUNE_COLD_START"  # with 1, every rank gets a fresh interpreter

_MAX_SERVERS = 3  # each holds torch in host memory; a run needs its own, the allocator knob's, and one for checks
FOR_SCRIPTS = ("autotune.training.preload_torch", "autotune.training.preload_deepspeed")
FOR_OUR_LOOP = (*FOR_SCRIPTS, "autotune.training.preload")
_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE")
# Variables of libraries that a script's server has not imported. Any other may be read as torch or DeepSpeed loads.
_READ_AFTER_THE_FORK = ("ACCELERATE_", "PARALLELISM_", "HF_", "TOKENIZERS_", "TRANSFORMERS_", "WANDB_")


class _Kind(NamedTuple):
    """All that tells one server from another."""

    modules: tuple[str, ...]
    variables: frozenset[tuple[str, str]]


class RankServers:
    """Keeps the servers that were used last. One starts only when a task waits for it, so never beside a trial."""

    def __init__(self, environment: Mapping[str, str], python: str | None) -> None:
        self._environment = {name: value for name, value in environment.items() if name not in _OF_A_RANK}
        self._python = python
        self._servers: dict[_Kind, Workers] = {}  # the one that was used last comes last

    def serving(self, variables: Mapping[str, str], is_script: bool) -> Workers:
        """Gives a live server for ranks that add these variables to the node's."""
        kind = self._kind_for(variables, is_script)
        server = self._servers.pop(kind, None)
        if server and not server.is_alive:
            server.close()
            server = None
        if len(self._servers) == _MAX_SERVERS:
            longest_unused = next(iter(self._servers))
            self._servers.pop(longest_unused).close()
        self._servers[kind] = server or self._start(kind)
        return self._servers[kind]

    def close(self) -> None:
        """Ends all servers, and their workers."""
        while self._servers:
            _, server = self._servers.popitem()
            server.close()

    def _kind_for(self, variables: Mapping[str, str], is_script: bool) -> _Kind:
        if self._environment.get(COLD_START) == "1":
            return _Kind((), frozenset())
        early = {name: value for name, value in variables.items() if name not in _OF_A_RANK}
        if is_script:
            early = {name: value for name, value in early.items() if not name.startswith(_READ_AFTER_THE_FORK)}
        changes = frozenset(early.items() - self._environment.items())
        return _Kind(FOR_SCRIPTS if is_script else FOR_OUR_LOOP, changes)

    def _start(self, kind: _Kind) -> Workers:
        preload = Preload(kind.modules, _OF_A_RANK) if kind.modules else None
        return Workers(self._environment | dict(kind.variables), preload, python=self._python)


def variables_of_the_command(launch: Launch | None) -> dict[str, str]:
    """The allocator and NCCL read theirs before the script starts. Its PYTHONPATH is added only once it does."""
    given = launch.environment | launch.secrets if launch else {}
    return {name: value for name, value in given.items() if name != "PYTHONPATH"}
