"""Keeps a trial from saving over the user's work, resuming from it, or reporting to a tracker."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from autotune.training.compat.patching import switch_off, wrap

SCRATCH_VARIABLE = "AUTOTUNE_SCRATCH"  # names a folder that the ranks share, and that is removed after them
_FOLDER_OPTIONS = ("--output_dir", "--output-dir", "--logging_dir", "--logging-dir", "--project_dir", "--project-dir")
_TRACKER_VARIABLES = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "AXOLOTL_DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_TRACKER_FOLDERS = ("WANDB_DIR", "COMET_OFFLINE_DIRECTORY", "CLEARML_CACHE_DIR", "TRACKIO_DIR")


def make_scratch_folder() -> Path:
    """Makes the folder that stands in for the script's output folder. Like that, it is one for all ranks."""
    scratch = Path(os.environ.get(SCRATCH_VARIABLE) or tempfile.mkdtemp(), "output")
    scratch.mkdir(exist_ok=True)
    return scratch


def with_scratch_folders(arguments: list[str], scratch: Path) -> list[str]:
    """Gives the arguments with `scratch` for each output folder, so that the script's own writes land there too."""
    changed = list(arguments)
    for position, word in enumerate(arguments):
        option, equals, _ = word.partition("=")
        if option not in _FOLDER_OPTIONS:
            continue
        if equals:
            changed[position] = f"{option}={scratch}"
        elif position + 1 < len(arguments):
            changed[position + 1] = str(scratch)
    return changed


def switch_off_saves() -> None:
    """Makes the libraries' functions that save, resume and upload do nothing."""
    engine = "deepspeed.runtime.engine"
    switch_off(engine, "DeepSpeedEngine.save_checkpoint", True)
    switch_off(engine, "DeepSpeedEngine.save_16bit_model", True)
    switch_off(engine, "DeepSpeedEngine.load_checkpoint", (None, None))  # as when there is none yet
    switch_off("transformers.modeling_utils", "PreTrainedModel.save_pretrained")
    switch_off("peft.peft_model", "PeftModel.save_pretrained")
    for name in ("save", "save_model", "save_state", "load_state"):
        switch_off("accelerate.accelerator", f"Accelerator.{name}")
    repository = SimpleNamespace(repo_id="trial/trial")
    for name in ("create_repo", "upload_folder", "upload_file"):
        switch_off("huggingface_hub.hf_api", f"HfApi.{name}", repository)
        switch_off("huggingface_hub.hf_api", name, repository)


def switch_off_trackers(scratch: Path) -> None:
    """Switches the known trackers off, or has them write to `scratch`."""
    os.environ.update(_TRACKER_VARIABLES | dict.fromkeys(_TRACKER_FOLDERS, str(scratch)))
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{scratch / 'mlflow.db'}"
    switch_off("mlflow", "set_tracking_uri")

    def start_disabled(init: Callable[..., Any], _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return init(*args, **kwargs | {"mode": "disabled"})

    def write_to_scratch(init: Callable[..., Any], _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # The first argument is the folder.
        others = {name: value for name, value in kwargs.items() if name not in ("log_dir", "logdir")}
        init(str(scratch), *args[1:], **others)

    wrap("wandb", "init", start_disabled)
    wrap("torch.utils.tensorboard", "SummaryWriter.__init__", write_to_scratch)
    wrap("tensorboardX", "SummaryWriter.__init__", write_to_scratch)
