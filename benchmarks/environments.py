"""Builds the environments that users train in, with uv, and trains in them as a user would."""

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from autotune.worker import boot

ROOT = Path(__file__).resolve().parents[1]
DEFAULT_FOLDER = ROOT / "build/environments"
LIBRARIES = ("python", "torch", "deepspeed", "transformers", "accelerate")


def requirements(text):
    return [*text.split(), "setuptools"]  # torch builds DeepSpeed's ops with it


# Each has its version of Python, and what is installed. torch comes from PyPI, whose builds are for CUDA.
ENVIRONMENTS = {
    "oldest": ("3.10", "torch==2.6.0 deepspeed==0.16.0 transformers==4.51.0 accelerate==1.3.0 peft==0.15.0"),
    "llama-factory": ("3.11", "llamafactory==0.9.5 deepspeed==0.18.4 torch==2.11.0 torchaudio==2.11.0"),
    "gpu-image": ("3.12", "torch==2.11.0 deepspeed transformers==5.17.0 accelerate==1.15.0 peft"),
    "newest": ("3.13", "torch deepspeed transformers accelerate peft"),
    "trl": ("3.13", "trl[deepspeed,peft]==1.20.0"),
    "axolotl": ("3.12", "axolotl[deepspeed]==0.21.0"),
    "swift": ("3.12", "ms-swift==4.6.0 deepspeed==0.18.9 torch==2.11.0"),
}


def uv(*arguments):
    program = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
    subprocess.run([program, "--quiet", *map(str, arguments)], check=True)


def build(name, folder):
    """Gives the environment's folder. One that is there already is taken as it is."""
    path = Path(folder, name).absolute()
    if not (path / "bin/deepspeed").exists():
        python, packages = ENVIRONMENTS[name]
        uv("venv", "--clear", "--python", python, path)
        uv("pip", "install", "--python", path / "bin/python", *requirements(packages))
    return path


def autotune(*arguments, folder):
    """Runs a command of the tuner, from its own environment, and gives its answer."""
    command, *rest = map(str, arguments)
    done = subprocess.run(
        [sys.executable, "-m", "autotune", command, "--json", *rest], cwd=folder, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout)


def activated(environment):
    """Gives the variables of a shell in which the environment is activated."""
    return os.environ | {"PATH": f"{Path(environment, 'bin')}{os.pathsep}{os.environ['PATH']}"}


def train(command, environment, folder):
    """Runs a line for a shell to its end, on CPU ranks, and gives what each rank's engine trained with."""
    with tempfile.TemporaryDirectory() as reports:
        variables = activated(environment) | boot.lending() | {"ENGINE_REPORTS": reports}
        variables |= {"PYTHONPATH": str(Path(__file__).with_name("without_a_gpu")), "DS_ACCELERATOR": "cpu"}
        variables |= {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        with Path(folder, "training.log").open("w") as log:
            subprocess.run(["bash", "-c", command], cwd=folder, env=variables, stdout=log, stderr=log, check=False)
        return [json.loads(path.read_text()) for path in Path(reports).iterdir()]


def check_training(ranks, best):
    """Holds what `train` gave against a run's answer."""
    assert len(ranks) == len(best["devices"]), "it did not train on all ranks: see training.log"
    wanted = {name: best["knobs"][name] for name in ("zero_stage", "micro_batch")}
    wanted["checkpointing"] = bool(best["knobs"]["checkpointing"])
    wanted["global_batch"] = best["ds_config"]["train_batch_size"]
    for rank in ranks:
        assert rank.items() >= wanted.items(), (rank, wanted)
        assert rank["updates"] >= 4, rank
        assert all(map(math.isfinite, rank["losses"])), rank
