"""The winning candidate, in the terms that every export needs."""

import copy
from collections.abc import Container
from dataclasses import dataclass

from autotune.spec.data import Config, flatten, get_key, set_key
from autotune.spec.optimizer_block import CLIENT_OPTIMIZER
from autotune.spec.outcome import Best
from autotune.spec.setup import Setup

DEEPSPEEDS_CLIPPING = 1.0


@dataclass(frozen=True)
class Winner:
    best: Best
    setup: Setup
    notes: list[str]  # of the run

    @property
    def micro_batch(self) -> int:
        return int(self.best.ds_config["train_micro_batch_size_per_gpu"])

    @property
    def accumulation(self) -> int:
        return int(self.best.ds_config["gradient_accumulation_steps"])

    @property
    def nodes(self) -> int:
        return -(-self.setup.gpus // self.setup.ranks_per_node)

    @property
    def checkpoint_every(self) -> int:
        """0 without checkpointing."""
        return int(self.best.knobs.get("checkpointing", 0))

    @property
    def offloads_activations(self) -> bool:
        return bool(self.checkpoint_every and self.best.knobs.get("offload_activations"))

    @property
    def compiles(self) -> bool:
        return bool(self.best.knobs.get("compile"))

    @property
    def attention(self) -> str | None:
        return str(self.best.knobs["attention"]) if "attention" in self.best.knobs else None

    @property
    def is_hugging_face(self) -> bool:
        return bool(self.setup.model or self.setup.facts.attentions)

    @property
    def has_optimizer_block(self) -> bool:
        return bool(self.best.ds_config.get("optimizer"))

    @property
    def client_optimizer(self) -> str | None:
        """The optimizer that the framework must make. None where DeepSpeed does, or where it is the user's own."""
        is_client = "optimizer" in self.best.knobs and not self.has_optimizer_block
        return str(self.best.knobs["optimizer"]) if is_client else None

    @property
    def client_settings(self) -> Config:
        """Of that optimizer, as far as the user's config stated them."""
        settings = get_key(self.best.ds_config, f"{CLIENT_OPTIMIZER}.params", {})
        return {name: value for name, value in settings.items() if not self._is_assumed(f"optimizer.params.{name}")}

    @property
    def assumed(self) -> Config:
        """The values in the config that are stand-ins for the user's own."""
        return {key: value for key, value in flatten(self.best.ds_config).items() if self._is_assumed(key)}

    def config(self, auto_keys: Container[str] = ()) -> Config:
        """The DeepSpeed config, with "auto" again in those of `auto_keys` that were only assumed."""
        config = copy.deepcopy(self.best.ds_config)
        config.pop(CLIENT_OPTIMIZER, None)
        # Spelt out, because Lightning and earlier DeepSpeeds have other defaults than the one that was measured.
        config.setdefault("gradient_clipping", DEEPSPEEDS_CLIPPING)
        for name in ("offload_optimizer", "offload_param"):
            if get_key(config, f"zero_optimization.{name}.device", "none") != "none":
                config["zero_optimization"][name].setdefault("pin_memory", True)
        for key in self.assumed:
            if key in auto_keys:
                set_key(config, key, "auto")
        return config

    def _is_assumed(self, key: str) -> bool:
        if key in ("optimizer.params.lr", "optimizer.params.weight_decay") and not self._base_has_settings():
            return True
        stock_keys = ("gradient_clipping", "optimizer.params.betas", "optimizer.params.eps")
        return key in self.setup.assumed_keys or (self.setup.base_is_stock and key in stock_keys)

    def _base_has_settings(self) -> bool:
        base = self.setup.base
        return not self.setup.base_is_stock and bool(base.get("optimizer") or base.get(CLIENT_OPTIMIZER))
