"""Keeps a trial from saving over the user's work, resuming from it, or reporting to a tracker."""

import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from autotune.training.script.patching import switch_off, wrap

_FOLDER_OPTIONS = ("--output_dir", "--logging_dir", "--project_dir")
_TRACKER_VARIABLES = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
}
_TRACKER_FOLDERS = ("WANDB_DIR", "COMET_OFFLINE_DIRECTORY", "CLEARML_CACHE_DIR", "TRACKIO_DIR")


def with_scratch_folders(arguments: list[str], scratch: Path) -> list[str]:
    """A script's own writes to its output folder then land in `scratch` too."""
    changed = list(arguments)
    for position, word in enumerate(arguments):
        option, equals, _ = word.partition("=")
        if option[:2] + option[2:].replace("-", "_") in _FOLDER_OPTIONS:
            if equals:
                changed[position] = f"{option}={scratch}"
            elif position + 1 < len(arguments):
                changed[position + 1] = str(scratch)
    return changed


def switch_off_saves() -> None:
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
        for owner in ("HfApi.", ""):
            switch_off("huggingface_hub.hf_api", f"{owner}{name}", repository)


def switch_off_trackers(scratch: Path) -> None:
    os.environ.update(_TRACKER_VARIABLES | dict.fromkeys(_TRACKER_FOLDERS, str(scratch)))
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{scratch / 'mlflow.db'}"
    switch_off("mlflow", "set_tracking_uri")
    wrap("wandb", "init", lambda init, _, args, kwargs: init(*args, **kwargs | {"mode": "disabled"}))

    def write_to_scratch(init: Any, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        init(str(scratch), *args[1:], **{name: kwargs[name] for name in kwargs.keys() - {"log_dir", "logdir"}})

    wrap("torch.utils.tensorboard", "SummaryWriter.__init__", write_to_scratch)
    wrap("tensorboardX", "SummaryWriter.__init__", write_to_scratch)
