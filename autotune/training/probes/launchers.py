"""Takes the launcher off a command, with the launcher's own parser. The tuner starts the ranks itself."""

import argparse
import contextlib
import io
import os
import re
from collections.abc import Callable
from pathlib import Path

from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.workload import NO_LAUNCHER, Command, Launch
from autotune.worker import calls


@calls.READ_LAUNCH.answered_by
def read_launch(command: Command) -> Launch:
    """Finds the script, its arguments and the number of ranks in a command."""
    os.chdir(command.folder)
    environment = dict(command.environment)
    visible_to_cuda = environment.pop("CUDA_VISIBLE_DEVICES", None)
    visible_gpus = environment.pop("HIP_VISIBLE_DEVICES", visible_to_cuda)
    os.environ.update(environment)  # a launcher reads some of its options there
    found = _READERS[command.launcher](command.words)
    found["environment"] = environment | found.get("environment", {})
    found["gpus"] = found.get("gpus") or command.gpus
    found["visible_gpus"] = found.get("visible_gpus") or visible_gpus
    return Launch(**found, folder=command.folder)


def _python(words: list[str]) -> Config:
    is_module = words[0] == "-m"
    target, *arguments = words[1:] if is_module else words
    return {"target": target, "is_module": is_module, "arguments": arguments}


def _torchrun(words: list[str]) -> Config:
    from torch.distributed.run import parse_args

    return _torch_launch(_parsed(parse_args, words))


def _torch_distributed_launch(words: list[str]) -> Config:
    from torch.distributed.launch import parse_args

    options = _parsed(parse_args, words)
    return _torch_launch(options) | {"passes_local_rank": not options.use_env}


def _torch_launch(options: argparse.Namespace) -> Config:
    per_node = str(options.nproc_per_node)  # or a word, such as "auto"
    nodes = str(options.nnodes).rpartition(":")[2]  # of an elastic job's MIN:MAX, the maximum
    gpus = int(per_node) * int(nodes) if per_node.isdecimal() and nodes.isdecimal() else None
    return _target(options, options.training_script, options.training_script_args) | {"gpus": gpus}


def _deepspeed(words: list[str]) -> Config:
    from deepspeed.launcher.runner import parse_args

    options = _parsed(parse_args, words)
    found = _deepspeeds_devices(options) | {"passes_local_rank": not options.no_local_rank}
    return _target(options, options.user_script, options.user_args) | found


def _deepspeeds_devices(options: argparse.Namespace) -> Config:
    """Counts the ranks as DeepSpeed's launcher does. Each of its counts is -1 where it is not given."""
    from deepspeed.launcher.runner import fetch_hostfile, parse_inclusion_exclusion

    try:
        slots = fetch_hostfile(options.hostfile) or {}
        is_local = not slots
        if is_local and (options.include or options.exclude):
            return _local_choice(options)
        hosts = list(parse_inclusion_exclusion(slots, options.include, options.exclude).values())
    except ValueError as error:
        raise BadInput(f"command: deepspeed refuses its hosts ({options.hostfile}): {error}") from None
    if is_local:
        return {"gpus": options.num_gpus * max(1, options.num_nodes) if options.num_gpus > 0 else None}
    if options.num_nodes > 0:
        hosts = hosts[: options.num_nodes]
    return {"gpus": sum(options.num_gpus if options.num_gpus > 0 else len(host) for host in hosts)}


def _local_choice(options: argparse.Namespace) -> Config:
    chosen = re.fullmatch(r"localhost(:(?P<gpus>\d+(,\d+)*))?", options.include)
    if not chosen:
        raise BadInput("command: without a hostfile, name the GPUs to train on like this: --include localhost:0,1")
    return {"gpus": len(chosen["gpus"].split(",")), "visible_gpus": chosen["gpus"]} if chosen["gpus"] else {}


def _accelerate(words: list[str]) -> Config:
    from accelerate.commands import launch

    from autotune.training.compat.accelerate_launch import rehearse_launch

    options = _parsed(launch.launch_command_parser().parse_args, words)
    found = _target(options, options.training_script, options.training_script_args)
    file = Path(options.config_file or launch.default_config_file).absolute()
    has_count = file.is_file() or options.num_processes
    try:
        variables = rehearse_launch(options)
    except (OSError, ValueError, TypeError) as error:
        raise BadInput(f"command: accelerate launch refuses it: {' '.join(str(error).split())}") from None
    if options.use_fsdp or options.use_megatron_lm:
        raise BadInput("command: its Accelerate config is not for DeepSpeed. Set distributed_type: DEEPSPEED.")
    changed = {name: value for name, value in variables.items() if os.environ.get(name) != value}
    environment = {name: value for name, value in changed.items() if name.startswith(("ACCELERATE_", "PARALLELISM_"))}
    return found | {
        "gpus": options.num_processes if has_count else None,
        "visible_gpus": None if options.gpu_ids in (None, "all") else str(options.gpu_ids),
        "environment": environment,
        "accelerate_file": str(file) if file.is_file() else None,
    }


def _parsed(parse: Callable[[list[str]], argparse.Namespace], words: list[str]) -> argparse.Namespace:
    """Runs a launcher's parser, and turns its complaint into ours."""
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            return parse(words)
    except SystemExit:
        cause = complaint.getvalue().rpartition("error: ")[2].strip()
        raise BadInput(f"command: its launcher refuses it: {cause}") from None


def _target(options: argparse.Namespace, target: str, arguments: list[str]) -> Config:
    if options.no_python:
        raise BadInput("command: only a Python script can be tuned. Leave out --no_python, and name the script.")
    return {"target": target, "is_module": bool(options.module), "arguments": arguments}


_READERS: dict[str, Callable[[list[str]], Config]] = {
    NO_LAUNCHER: _python,
    "torchrun": _torchrun,
    "torch.distributed.launch": _torch_distributed_launch,
    "deepspeed": _deepspeed,
    "accelerate": _accelerate,
}
