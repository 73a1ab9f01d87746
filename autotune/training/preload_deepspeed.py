"""All that a fork server may import for a user's script, which must be the first to import transformers."""

import contextlib
import importlib

importlib.import_module("autotune.training.rank")

# Every engine imports it, and with it torch's compiler. An older DeepSpeed has none.
with contextlib.suppress(ModuleNotFoundError):
    importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
