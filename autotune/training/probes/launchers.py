"""Takes the launcher off a command, with the launcher's own parser. The tuner starts the ranks itself."""

import argparse
import contextlib
import io
import os
from collections.abc import Callable
from pathlib import Path

from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.workload import Launch
from autotune.worker import calls


@calls.READ_LAUNCH.answered_by
def read_launch(request: calls.LaunchRequest) -> Launch:
    """Finds the script, its arguments and the number of ranks in a command."""
    os.chdir(request.folder)
    command = request.command
    found = _READERS[command.launcher](command.words)
    found["environment"] = command.environment | found.get("environment", {})
    return Launch(**found, folder=request.folder)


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
    if options.include or options.exclude:
        raise BadInput(
            "command: trials get their GPUs from the tuner. Leave out --include and --exclude, "
            "and put CUDA_VISIBLE_DEVICES before `autotune`."
        )
    # Each count is -1 where it is not given.
    gpus = options.num_gpus * max(1, options.num_nodes) if options.num_gpus > 0 else None
    found = {"gpus": gpus, "passes_local_rank": not options.no_local_rank}
    return _target(options, options.user_script, options.user_args) | found


def _accelerate(words: list[str]) -> Config:
    from accelerate.commands import launch

    from autotune.training.compat.accelerate_launch import rehearse_launch

    options = _parsed(launch.launch_command_parser().parse_args, words)
    found = _target(options, options.training_script, options.training_script_args)
    has_file = options.config_file or Path(launch.default_config_file).is_file()
    has_count = has_file or options.num_processes
    try:
        variables = rehearse_launch(options)
    except (OSError, ValueError, TypeError) as error:
        raise BadInput(f"command: accelerate launch refuses it: {' '.join(str(error).split())}") from None
    if options.use_fsdp or options.use_megatron_lm:
        raise BadInput("command: its Accelerate config is not for DeepSpeed. Set distributed_type: DEEPSPEED.")
    changed = {name: value for name, value in variables.items() if os.environ.get(name) != value}
    environment = {name: value for name, value in changed.items() if name.startswith(("ACCELERATE_", "PARALLELISM_"))}
    return found | {"gpus": options.num_processes if has_count else None, "environment": environment}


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
    "python": _python,
    "torchrun": _torchrun,
    "torch.distributed.launch": _torch_distributed_launch,
    "deepspeed": _deepspeed,
    "accelerate": _accelerate,
}
