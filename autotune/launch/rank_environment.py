"""The environment variables that ranks start with."""

from collections.abc import Mapping
from dataclasses import dataclass

from autotune.launch import gpus
from autotune.launch.rank_servers import COLD_START
from autotune.launch.sites import Site
from autotune.spec.facts import DeviceKind
from autotune.spec.workload import Launch

# A cluster's nodes have an environment of their own, so only the settings of the training libraries travel there.
_FORWARDED = ("NCCL_", "PYTORCH_", "TORCH_NCCL_", "CUBLAS_", "CUDNN_", "GLOO_", "HF_", "FI_", "TORCH_EXTENSIONS_DIR")


@dataclass(frozen=True)
class RankEnvironment:
    """What the tuner tells a node about its ranks' environment. It may hold tokens, and so is never stored."""

    site: Site
    device: DeviceKind
    threads: int
    python: str | None  # the ranks' interpreter, unless it is the one that Ray runs in
    variables: dict[str, str]
    script: Launch | None = None  # that the ranks are expected to run

    @classmethod
    def of(
        cls,
        site: Site,
        device: DeviceKind,
        threads: int,
        python: str | None,
        users: Mapping[str, str],
        script: Launch | None = None,
    ) -> "RankEnvironment":
        """Takes what may travel from the user's variables. Their own number of threads wins over `threads`."""
        users_threads = users.get("OMP_NUM_THREADS", "")
        if users_threads.isdecimal():
            threads = int(users_threads)
        names = [name for name in users if name not in gpus.OF_THE_NODE]
        if site is Site.CLUSTER:
            names = [name for name in names if name.startswith(_FORWARDED) or name == COLD_START]
        return cls(site, device, threads, python, {name: users[name] for name in names}, script)

    def on_node(self, nodes_own: Mapping[str, str], gpu_ids: list[str]) -> dict[str, str]:
        """Gives the ranks' variables on a node that has these variables, and whose actor Ray gave these GPUs."""
        if self.site is Site.CLUSTER:
            kept = {name: value for name, value in nodes_own.items() if not name.startswith("RAY_")}
        else:  # a private Ray's variables are ours, with another HOME
            kept = {name: value for name, value in nodes_own.items() if name in gpus.OF_THE_NODE}
        if self.python:
            kept.pop("PYTHONPATH", None)  # it leads to libraries for the interpreter that Ray runs in
        ours = {"OMP_NUM_THREADS": str(self.threads), "DS_ACCELERATOR": self.device}
        return kept | self.variables | ours | gpus.showing(gpu_ids)
