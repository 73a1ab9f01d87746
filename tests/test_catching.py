"""A command that is neither Python nor a launcher is started once, and stopped at its launch."""

import contextlib
import os
import shlex
import sys
from pathlib import Path

import psutil
import pytest

from autotune import BadInput
from autotune.tuning.catching import catch_command

TORCHRUN = Path(sys.executable).with_name("torchrun")


@pytest.fixture
def catch(tmp_path, monkeypatch):
    """Catches a shell script that has these lines between an earlier and a later one."""
    folder = tmp_path / "my project"
    (folder / "src").mkdir(parents=True)
    monkeypatch.chdir(folder)
    (folder / "src/train.py").write_text("open('trained', 'w')")

    def caught(lines, shell="bash"):
        Path("run.sh").write_text(f"echo once >> earlier\ncd src\n{lines}\ntouch later\n")
        return catch_command([shell, "run.sh"], sys.executable, tmp_path / "command.log", lambda: None)

    yield caught
    assert (folder / "earlier").read_text() == "once\n"
    assert not {"later", "trained"} & {path.name for path in folder.rglob("*")}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            assert process.cwd() != str(folder / "src"), process.cmdline()


@pytest.mark.parametrize("shell", ["bash", "sh"])
def test_the_launch_comes_with_its_words_folder_and_variables(catch, shell):
    lines = """
        trap 'touch later' EXIT
        python -c 'print("prepared")'
        export NCCL_DEBUG=WARN HF_TOKEN=hush TOKENIZERS_PARALLELISM=false PYTHONPATH=lib
        RATE=3e-4
        CUDA_VISIBLE_DEVICES=2,3 torchrun --nproc_per_node 2 train.py --lr $RATE --name "a b" 2>&1 | tee log
    """
    command = catch(lines, shell)
    assert (command.launcher, command.folder) == ("torchrun", str(Path("src").absolute()))
    assert command.words == ["--nproc_per_node", "2", "train.py", "--lr", "3e-4", "--name", "a b"]
    assert Path(command.program).parent == TORCHRUN.parent
    variables = {"NCCL_DEBUG": "WARN", "TOKENIZERS_PARALLELISM": "false", "CUDA_VISIBLE_DEVICES": "2,3"}
    assert command.environment == variables | {"PYTHONPATH": "lib"}
    assert (command.secrets, "hush" in command.model_dump_json()) == ({"HF_TOKEN": "hush"}, False)


def test_a_launch_behind_a_program_of_a_framework(catch):
    Path("src/tool.py").write_text(
        "import os; os.system('python -m torch.distributed.run --nproc_per_node 4 train.py')"
    )
    command = catch("python tool.py train x.yaml")
    assert (command.launcher, command.words) == ("torchrun", ["--nproc_per_node", "4", "train.py"])
    assert command.line[1:] == ["tool.py", "train", "x.yaml"]


def test_a_launch_that_is_left_in_the_background(catch):
    assert catch("nohup deepspeed train.py > log 2>&1 &\nexit").launcher == "deepspeed"


def test_a_launcher_that_is_called_as_a_library(catch):
    Path("src/tool.py").write_text(
        "from torch.distributed.run import main; main('--nproc_per_node 3 train.py'.split())"
    )
    command = catch("python tool.py")
    assert (command.launcher, command.words, command.gpus) == ("python", ["train.py"], 3)


def test_a_command_that_trains_in_its_own_process_after_one_that_only_prepares(catch):
    # What matters is the call, so a DeepSpeed that is quick to import will do.
    Path("src/deepspeed.py").write_text("def initialize(): open('trained', 'w')\ninit_distributed = initialize")
    Path("src/prepare.py").write_text("import deepspeed")
    Path("src/train.py").write_text("import deepspeed; deepspeed.initialize()")
    command = catch("export PYTHONPATH=lib\npython prepare.py\npython -u train.py --lr 1")
    assert (command.launcher, command.words, command.gpus) == ("python", ["train.py", "--lr", "1"], 1)
    assert command.environment["PYTHONPATH"] == "lib"


def test_a_script_that_runs_without_the_hook_is_stopped_as_it_loads_torch(catch):
    Path("src/train.py").write_text("import torch; open('trained', 'w')")
    assert catch("PYTHONPATH=. python train.py").words == ["train.py"]


def test_a_training_that_fails_early_does_not_let_the_later_lines_run(catch):
    Path("src/transformers.py").touch()
    Path("src/train.py").write_text("import sys, transformers; sys.exit('no such model')")
    with pytest.raises(BadInput, match=r"`train.py` failed before it trained.*no such model.*command.log"):
        catch("python train.py")


def test_a_command_that_never_trains(catch):
    with pytest.raises(BadInput, match=r"ended without starting any training. Its last words: all done. See"):
        catch("echo all done; exit")


def test_nothing_is_handed_to_a_scheduler(catch, tmp_path, monkeypatch):
    (tmp_path / "sbatch").write_text("#!/bin/sh\ntouch trained")
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(BadInput, match="hands the training to sbatch"):
        catch("sbatch job.slurm")


def test_a_program_that_is_not_there(tmp_path):
    with pytest.raises(BadInput, match=r"there is no program 'llamafactory-cli'.*--python"):
        catch_command(shlex.split("llamafactory-cli train x.yaml"), None, tmp_path / "log", lambda: None)
