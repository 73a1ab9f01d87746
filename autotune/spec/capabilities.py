"""What the libraries in the training environment can do."""

from autotune.spec.data import Data
from autotune.spec.facts import DeviceKind


class Capabilities(Data):
    """These are found by trying the libraries, and never by comparing their versions.

    Each default holds for the only libraries that release 0.1.0 ran on, so it is also right for a run that it stored.
    """

    versions: dict[str, str] = {}  # only for messages

    # DeepSpeed
    default_clipping: float = 1.0  # for a config without gradient_clipping; 0 is off
    pins_memory_by_default: bool = True
    missing_keys: list[str] = []  # dotted; later versions have them, and this one refuses or ignores them
    has_muon: bool = True
    can_schedule_partial_offload: bool = True  # so that its part on the device follows the learning rate
    has_deepcompile: bool = True
    can_recompute_frozen_parameters: bool = True  # in stage 3, with non-reentrant checkpoints

    # transformers
    checkpointing_name: str = "activation_checkpointing"  # the Trainer's argument, and the stem of the model's methods
    can_checkpoint_some_layers: bool = True
    can_offload_checkpoints: bool = True
    can_switch_attention: bool = True  # of a model that is already built
    knows_flash_attention_3: bool = True
    can_choose_liger_kernels: bool = True  # by the Trainer's liger_kernel_config
    dtype_argument: str = "dtype"  # of from_pretrained

    # torch
    can_watch_compiled_code: bool = True  # as the meter of a CPU rank must
    can_dry_run_a_gpu: bool = True

    # Liger
    liger_model_types: list[str] = []  # that it has kernels for; none where it is not installed, or cannot be imported

    fast_kernels: list[str] = []  # the packages for linear attention and Mamba layers that are installed

    def cannot_dry_run(self, device: DeviceKind) -> bool:
        """Tells whether dry runs for this kind of device need other libraries than these."""
        return device == "cuda" and not self.can_dry_run_a_gpu

    def library(self, name: str) -> str:
        """Names a library with its version, for a message."""
        title = "DeepSpeed" if name == "deepspeed" else name
        return f"{title} {self.versions[name]}" if name in self.versions else f"the installed {title}"
