"""What is added to a command's environment so that it can be caught, and how that is taken out again."""

import os
import shlex
import shutil
from pathlib import Path

from autotune.spec.catch import FOLDER_VARIABLE, CatchFiles
from autotune.worker import boot

_HOOK_FOLDER = str(Path(boot.__file__).parents[1] / "training" / "catch" / "site")
# These would start the real training on other machines, where it cannot be stopped.
_SCHEDULERS = ("sbatch", "srun", "qsub", "bsub", "mpirun", "mpiexec", "torchx")
# Many scripts export a PYTHONPATH of their own. Before each command, this has bash put the hook back in front of it.
_KEEP_THE_HOOK = """
_autotune_hook() {{
  case ":${{PYTHONPATH-}}:" in *:{hook}:*) ;; *) export PYTHONPATH={hook}"${{PYTHONPATH:+:$PYTHONPATH}}" ;; esac
}}
trap '_autotune_hook "$_"' DEBUG
"""


def with_traps(environment: dict[str, str], files: CatchFiles) -> dict[str, str]:
    """Gives the environment to start the command in, and writes the files that it names."""
    stand_ins = _stand_ins_folder(files)
    stand_ins.mkdir()
    for name in _SCHEDULERS:
        if shutil.which(name, path=environment.get("PATH")):
            _write_stand_in(stand_ins / name, files)

    start_up = _KEEP_THE_HOOK.format(hook=shlex.quote(_HOOK_FOLDER))
    if environment.get("BASH_ENV"):  # which clusters set, for their `module` command
        start_up += f"source {shlex.quote(environment['BASH_ENV'])}\n"
    start_up_file = files.folder / "start_up.sh"
    start_up_file.write_text(start_up)

    return {
        **environment,
        **boot.lending(),
        FOLDER_VARIABLE: str(files.folder),
        "BASH_ENV": str(start_up_file),
        "PATH": joined_paths(str(stand_ins), environment.get("PATH")),
        "PYTHONPATH": joined_paths(_HOOK_FOLDER, environment.get("PYTHONPATH")),
    }


def without_traps(environment: dict[str, str], files: CatchFiles) -> dict[str, str]:
    """Gives a caught process's environment as it would have been without us."""
    ours = (FOLDER_VARIABLE, boot.LENT_VARIABLE, "BASH_ENV")
    cleaned = {name: value for name, value in environment.items() if name not in ours}
    for name, added in (("PATH", str(_stand_ins_folder(files))), ("PYTHONPATH", _HOOK_FOLDER)):
        paths = [path for path in cleaned.pop(name, "").split(os.pathsep) if path != added]
        if any(paths):
            cleaned[name] = joined_paths(*paths)
    return cleaned


def joined_paths(*paths: str | None) -> str:
    """Makes a variable like PATH of those paths that are there."""
    return os.pathsep.join(filter(None, paths))


def _stand_ins_folder(files: CatchFiles) -> Path:
    return files.folder / "bin"


def _write_stand_in(path: Path, files: CatchFiles) -> None:
    """It leaves its name, and waits to be killed."""
    path.write_text(f"#!/bin/sh\necho {path.name} > {shlex.quote(str(files.scheduler))}\nwhile :; do sleep 1; done\n")
    path.chmod(0o755)
