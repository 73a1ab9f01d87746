"""Finds out what the installed libraries can do, by trying them."""

import importlib.util
from typing import Any

from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from deepspeed.runtime.zero.offload_config import DeepSpeedZeroOffloadOptimizerConfig, DeepSpeedZeroOffloadParamConfig

from autotune.spec.capabilities import Capabilities
from autotune.spec.data import Config
from autotune.spec.deepspeed_keys import GLOBAL_BATCH_KEY, LENIENT, STRICT, ZERO
from autotune.spec.fast_kernels import IMPORT_NAMES
from autotune.training.compat import deepcompile, deepspeed_api, torch_api, transformers_api
from autotune.training.probes.hardware import library_versions
from autotune.worker import calls

_CLASSES_OF_SECTIONS = {
    ZERO: DeepSpeedZeroConfig,
    f"{ZERO}.offload_optimizer": DeepSpeedZeroOffloadOptimizerConfig,
    f"{ZERO}.offload_param": DeepSpeedZeroOffloadParamConfig,
}
_READ_BY_INITIALIZE = ("data_parallel_size", "sequence_parallel_size")  # before there is a DeepSpeedConfig


class _WatchedConfig(dict[str, Any]):
    """A config that notes the keys which are looked for in it. At the top level, DeepSpeed keeps no list of them."""

    def __init__(self, content: Config) -> None:
        super().__init__(content)
        self.looked_for: set[object] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.looked_for.add(key)
        return super().get(key, default)

    def __contains__(self, key: object) -> bool:
        self.looked_for.add(key)
        return super().__contains__(key)

    def keys(self) -> Any:
        return self  # so that `key in config.keys()` is noted too


@calls.PROBE_CAPABILITIES.answered_by
def probe_capabilities(_: None) -> Capabilities:
    """Describes the libraries in this worker's environment."""
    found = _of_deepspeed()
    if importlib.util.find_spec("transformers"):
        found |= _of_transformers()
    return Capabilities(
        **found,
        versions=library_versions(),
        can_watch_compiled_code=torch_api.can_watch_compiled_code(),
        can_dry_run_a_gpu=torch_api.can_add_a_device(),
        # They are only looked for, because this worker sees no GPU, and they may need one to be imported.
        fast_kernels=[package for package, name in IMPORT_NAMES.items() if importlib.util.find_spec(name)],
    )


def _of_deepspeed() -> Config:
    config = _WatchedConfig({GLOBAL_BATCH_KEY: 1})
    defaults = DeepSpeedConfig(config)
    missing = [key for key in LENIENT[""] if key not in (*config.looked_for, *_READ_BY_INITIALIZE)]
    for section, section_class in _CLASSES_OF_SECTIONS.items():
        known = {field.alias or name for name, field in section_class.model_fields.items()}
        missing += [f"{section}.{key}" for key in STRICT[section] if key not in known]
    return {
        "default_clipping": defaults.gradient_clipping,
        "pins_memory_by_default": DeepSpeedZeroOffloadOptimizerConfig().pin_memory,
        "missing_keys": missing,
        "can_schedule_partial_offload": deepspeed_api.can_schedule_partial_offload(),
        "has_deepcompile": deepcompile.has_deepcompile(),
        "has_muon": deepspeed_api.has_muon(),
        "can_recompute_frozen_parameters": deepspeed_api.can_recompute_frozen_parameters(),
    }


def _of_transformers() -> Config:
    from transformers import PreTrainedModel, TrainingArguments, utils

    options = transformers_api.checkpointing_options()
    return {
        "checkpointing_name": transformers_api.checkpointing_name(),
        "can_checkpoint_some_layers": "every_n_layers" in options,
        "can_offload_checkpoints": "offload" in options,
        "can_switch_attention": hasattr(PreTrainedModel, "set_attn_implementation"),
        "knows_flash_attention_3": hasattr(utils, "is_flash_attn_3_available"),
        "can_choose_liger_kernels": hasattr(TrainingArguments, "liger_kernel_config"),
        "dtype_argument": transformers_api.dtype_argument(),
        "liger_model_types": _liger_model_types(),
    }


def _liger_model_types() -> list[str]:
    try:
        patches = importlib.import_module("liger_kernel.transformers.monkey_patch")
    except Exception:  # it is missing, or Triton is, or it does not go with this transformers
        return []
    return sorted(patches.MODEL_TYPE_TO_APPLY_LIGER_FN)
