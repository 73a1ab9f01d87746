"""Tensor parallelism, by DeepSpeed's AutoTP."""

import re
from collections.abc import Sequence

from autotune.knobs.families.zero import ZERO_STAGE
from autotune.knobs.knob import Knobs
from autotune.knobs.model_split import SAVING_STEP, ModelSplitKnob
from autotune.knobs.pressure import activations_of_a_sample
from autotune.spec import parallel
from autotune.spec.data import Candidate, Config, Value, get_key
from autotune.spec.deepspeed_keys import ZERO
from autotune.spec.facts import Split
from autotune.spec.setup import Setup

SECTION = "tensor_parallel"
_LOSS_KERNEL = "loss_kernel"
# With one of these, a base config says for itself which modules are split.
_KEYS_OF_OWN_SPLITS = ("partition_config", "preset_model", "vocab_parallel_lm_head")
_RULES: dict[Split, Config] = {
    "column": {"partition_type": "column"},
    "packed": {"partition_type": "column", "shape": [2, -1], "partition_dim": 0},
    "row": {"partition_type": "row"},
    "summed": {"partition_type": "skip", "grad_allreduce": True},
    "head": {"partition_type": "column", "gather_output": True},  # so that every rank has all the logits
}
# The matrix of a LoRA adapter that has the dimension which is split. Its other matrix stays whole.
_ADAPTER_MATRIX: dict[Split, str] = {"column": "lora_B", "packed": "lora_B", "row": "lora_A"}

# For a rough figure of plain data parallelism's memory.
_STATE_BYTES_PER_PARAMETER = 16  # a weight, its gradient, its master and Adam's two moments


class TensorParallel(ModelSplitKnob):
    """Splits the matrices of attention and of the MLP among neighbouring ranks, which get the same samples."""

    name = parallel.TENSOR_PARALLEL
    meaning = "Ranks among which each layer's matrices are split (DeepSpeed's AutoTP)."
    key = f"{SECTION}.autotp_size"

    def auto_values(self, setup: Setup) -> Sequence[Value]:
        """Every layer waits for four all-reduces, which only the links within a node are fast enough for."""
        return [size for size in super().auto_values(setup) if setup.ranks_per_node % int(size) == 0]

    def can_matter(self, setup: Setup) -> bool:
        """Where one sample fits under stage 1 with nothing recomputed, splitting only adds communication."""
        facts = setup.facts
        if not facts.tensor_splits or facts.experts or not setup.memory_bytes:  # it would leave the experts whole
            return False
        weights_and_gradients = setup.value_bytes * (facts.parameters + facts.trainable_parameters)
        state = _STATE_BYTES_PER_PARAMETER * setup.trainable_shard
        return weights_and_gradients + state + activations_of_a_sample(setup) > setup.memory_bytes

    def why_not_size(self, size: int, setup: Setup) -> str | None:
        facts = setup.facts
        if not facts.tensor_splits:
            return "it is not known how this model's layers can be split"
        splits_attention = any(name.startswith("self_attn.") for name in facts.tensor_splits)
        if splits_attention and (facts.key_value_heads or 1) % size:
            return f"it does not divide the model's {facts.key_value_heads} key-value heads"
        return None

    def why_not_own(self, knobs: Knobs, setup: Setup) -> str | None:
        if _needs_whole_head(knobs) and has_own_splits(setup):
            return f"may split the head by the base config's own rules. Use {_LOSS_KERNEL}=stock"
        if setup.script and ZERO_STAGE.of(knobs) == 3 and not self._is_in_base_with_stage_3(setup):
            return "makes from_pretrained raise under zero_stage=3. Use zero_stage 0 to 2"
        if knobs.get("compile") == "deepcompile":
            return "cannot run under DeepCompile. Use compile=true"
        return None

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, Value]:
        size = self.next_size(candidate, setup)
        if not size or size > setup.ranks_per_node or setup.facts.experts:
            return {}
        categories = ["activations"] if ZERO_STAGE.of(candidate) == 3 else ["activations", "parameters"]
        return dict.fromkeys(categories, size)

    def write_section(self, config: Config, candidate: Candidate, setup: Setup) -> None:
        # Whatever the stage, Accelerate and the Trainer save a split model only with this.
        config[ZERO]["stage3_gather_16bit_weights_on_model_save"] = True
        section = config[SECTION]
        if get_key(section, "tp.tp_size"):  # DeepSpeed refuses two sizes that differ
            section["tp"]["tp_size"] = self.of(candidate)
        if not self._keeps_bases_splits(candidate, setup):
            # A script may have a fused loss that we do not see, as TRL has.
            keeps_head_whole = _needs_whole_head(candidate) or setup.script is not None
            section |= _splits_config(setup.facts.tensor_splits, keeps_head_whole)

    def user_steps(self, candidate: Candidate, config: Config, setup: Setup) -> list[str]:
        if not self.is_on(candidate):
            return []
        steps = [
            f"{self.name}: start with result.initialize(model) or an export's tuned.prepare_model(model), which give "
            f"a replica's ranks the same weights and dropout. Each holds a part of the model, so {SAVING_STEP}"
        ]
        if ZERO_STAGE.of(candidate) == 3:
            steps.append(
                f"loading: give HfDeepSpeedConfig a copy of the config without its {SECTION} section, which "
                "from_pretrained refuses in stage 3. An export's tuned.load_model needs no such copy"
            )
        return steps

    def model_code(self, value: Value) -> list[str]:
        return [f"prepare_to_split_tensors(model, {value})"] if int(value) > 1 else []

    def portable_modules(self, value: Value) -> list[str]:
        return ["whole_weights", "split_tensors"] if int(value) > 1 else []

    def _is_in_base_with_stage_3(self, setup: Setup) -> bool:
        return self.size_in_base(setup) > 1 and ZERO_STAGE.base_value(setup) == 3

    def _keeps_bases_splits(self, candidate: Knobs, setup: Setup) -> bool:
        """A base config that names no modules follows transformers' plan, which splits the head and drops adapters."""
        if has_own_splits(setup) or not setup.facts.tensor_splits:
            return True
        return self.size_in_base(setup) > 1 and not setup.lora and not _needs_whole_head(candidate)


def has_own_splits(setup: Setup) -> bool:
    """Tells whether the base config says for itself which modules are split."""
    return any(get_key(setup.base, f"{SECTION}.{key}") for key in _KEYS_OF_OWN_SPLITS)


def _needs_whole_head(candidate: Knobs) -> bool:
    """A fused loss multiplies by the head's weight itself."""
    return candidate.get(_LOSS_KERNEL, "stock") != "stock"


def _splits_config(splits: dict[str, Split], keeps_head_whole: bool) -> Config:
    """Gives the keys that tell AutoTP which modules to split, and how."""
    rules = []
    for split, rule in _RULES.items():
        names = [name for name in splits if splits[name] == split]
        if names and not (split == "head" and keeps_head_whole):
            rules.append({"patterns": [_pattern(name, split) for name in names], **rule})
    config: Config = {"partition_config": {"use_default_specs": False, "layer_specs": rules}}
    if "embedding" in splits.values() and not keeps_head_whole:
        config["vocab_parallel_embedding"] = True
    return config


def _pattern(name: str, split: Split) -> str:
    """Matches the parameters of the modules whose names end in `name`, also inside PEFT's wrappers."""
    inside = rf"(\.base_layer|\.{_ADAPTER_MATRIX[split]}\.\w+)?" if split in _ADAPTER_MATRIX else ""
    return rf"(.*\.)?{re.escape(name)}{inside}\.(weight|bias)$"


TENSOR_PARALLEL = TensorParallel()
KNOBS = (TENSOR_PARALLEL,)
