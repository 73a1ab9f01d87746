"""Is imported by a fork server, so that the processes it starts find the slow imports done."""

import contextlib
import importlib

for _module in (
    "autotune.training.preload_deepspeed",
    "autotune.training.probes.base_check",
    "autotune.training.probes.capabilities",
    "autotune.training.probes.factory",
):
    importlib.import_module(_module)

# Not every environment has these.
for _module in (
    "autotune.training.probes.model",
    "autotune.training.workloads.preference",
    "autotune.training.workloads.replay",
    "deepspeed.module_inject.auto_ep_layer",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",  # any model will do: it pulls in what they all share
):
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(_module)
