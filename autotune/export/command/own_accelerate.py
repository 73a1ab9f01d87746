"""The user's own Accelerate config, pointed at the tuned DeepSpeed config."""

from pathlib import Path

from autotune.export.command.settings_text import REMOVE
from autotune.export.command.sources import ACCELERATE_LINK
from autotune.export.winner import Winner
from autotune.spec.data import Config

# Accelerate refuses these beside a DeepSpeed config's file, in its own config and on its command line.
IN_THE_DEEPSPEED_CONFIG = (
    "gradient_accumulation_steps",
    "gradient_clipping",
    "mixed_precision",
    "offload_optimizer_device",
    "offload_optimizer_nvme_path",
    "offload_param_device",
    "offload_param_nvme_path",
    "zero3_save_16bit_model",
    "zero_stage",
)


def accelerate_changes(winner: Winner, config: Path, own: Config) -> Config:
    """Gives the changes by dotted key. With no config of the user's own, they are a whole one."""
    changes: Config = {
        "distributed_type": "DEEPSPEED",
        ACCELERATE_LINK: str(config),
        "deepspeed_config.zero3_init_flag": winner.zero_stage == 3,
        "num_processes": winner.setup.dims.ranks,
        "mixed_precision": REMOVE,
    }
    if not own:
        changes |= {"compute_environment": "LOCAL_MACHINE", "num_machines": winner.nodes}
    return changes | {f"deepspeed_config.{name}": REMOVE for name in IN_THE_DEEPSPEED_CONFIG}
