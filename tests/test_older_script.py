"""A user's script in the oldest supported DeepSpeed and transformers, which lack functions that later ones have."""

import shutil

from support import OLDER, ROOT

import autotune


def test_a_trainer_script_is_surveyed_and_dry_run(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "trials/scripts", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    command = "python with_trainer.py --deepspeed ds_config.json --output_dir model --per_device_train_batch_size 1"
    setup = autotune.estimate(command=command.split(), python=str(OLDER), gpus=2).setup
    assert setup.capabilities.versions["deepspeed"] == "0.16.0"
    assert (setup.script.dry_route, setup.global_batch) == ("script", 2)
