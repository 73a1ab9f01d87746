"""Runs `accelerate launch` up to the point at which it would start the ranks."""

import argparse
import contextlib

from accelerate.commands import launch
from accelerate.utils import launch as launch_utils

from autotune.training.compat.patching import replaced

_STARTERS = ("deepspeed_launcher", "multi_gpu_launcher", "simple_launcher")


def rehearse_launch(options: argparse.Namespace) -> dict[str, str]:
    """Gives the variables that the ranks would get. Accelerate also fills in `options` from its config file."""
    variables: dict[str, str] = {}

    def note_variables(filled: argparse.Namespace) -> None:
        if filled.use_deepspeed:
            _, environment = launch.prepare_deepspeed_cmd_env(filled)
            variables.update(environment)
        variables["ACCELERATE_MIXED_PRECISION"] = str(filled.mixed_precision)

    with contextlib.ExitStack() as patches:
        for starter in _STARTERS:
            patches.enter_context(replaced(launch, starter, note_variables))
        # This worker sees no GPU and takes no port, which says nothing about the ranks.
        patches.enter_context(replaced(launch, "is_bf16_available", lambda *_: True))
        patches.enter_context(replaced(launch_utils, "is_port_in_use", lambda *_, **__: False))
        launch.launch_command(options)
    return variables
