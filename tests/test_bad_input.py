import subprocess
import sys

import pytest
from support import TINY, autotune, make_space, write_job

from autotune import BadInput
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.tuning.local import probe


@pytest.mark.parametrize(
    ("in_file", "arguments", "words"),
    [
        ({"seq_length": 8}, [], ["job.yaml", "seq_length", "'seq_len'"]),
        ({}, ["--set", "zero_stag=2"], ["'zero_stag' is not a knob", "'zero_stage'"]),
        ({}, ["--set", "zero_stage=4"], ["zero_stage", "nearest is 3"]),
        ({}, ["--baseline", "attention=spda"], ["spda", "'sdpa'"]),
        ({}, ["--model", "./nowhere"], ["./nowhere", "config.json"]),
        ({}, ["--model", "nobody/nothing"], ["nobody/nothing", "Hub"]),
        ({}, ["--global-batch", "7"], ["global_batch", "6 or 8"]),
        ({"global_batch": 16}, ["--set", "micro_batch=5"], ["micro_batch=5", "nearest is 4"]),
        ({}, ["--memory", "40"], ["memory", "40GiB"]),
        ({"time": 30}, [], ["job.yaml", "time: ", "30m"]),
        ({}, ["--space", "quik"], ["'quik'", "'quick'"]),
        ({"space": {"knobs": {"microbatch": [1]}}}, [], ["microbatch", "'micro_batch'"]),
        ({"base": {"zero_optimization": {"reduce_bucket_size": 10.5}}}, [], ["reduce_bucket_size", "nearest is 10"]),
        ({}, ["--base", "missing.json"], ["missing.json", "cannot be read"]),
        ({}, ["--sed", "1"], ["--seed"]),
    ],
)
def test_exits_2_before_anything_starts(tmp_path, in_file, arguments, words):
    job = write_job(tmp_path, **in_file)
    done = autotune("run", job, *arguments, "--out", "run", "--json", cwd=tmp_path, environment={"HF_HUB_OFFLINE": "1"})
    assert (done.status, done.stdout) == (2, "")
    assert all(word in done.stderr for word in words), done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"model": TINY | {"model_type": "lama"}}, "model: .*Did you mean 'llama'"),
        ({"model": {"model_type": "vit", "architectures": ["ViTForMaskedImageModeling"]}}, "no loss.*-- COMMAND"),
        ({"model": TINY | {"hidden_size": "wide"}}, "model: transformers cannot build it"),
        ({"base": {"zero_optimization": {"overlap_com": True}}}, "overlap_com.*'overlap_comm'"),
        ({"base": {"amp": {"enabled": True}}}, "base: amp: DeepSpeed refuses it.*AMP"),
    ],
)
def test_what_only_the_libraries_can_judge(workers, options, complaint):
    with pytest.raises(BadInput, match=complaint):
        probe(workers, Inputs.read(read_job(None, {"model": TINY} | options)), lambda: None)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"set": {"attention": "flash_attention_2"}}, "flash-attn.*Use sdpa"),
        ({"set": {"offload_param": "nvme"}}, "--nvme-path"),
        ({"base": {"gradient_clipping": float("inf")}}, "gradient_clipping: inf.*finite"),
        ({"precision": "fp16"}, "CPU cannot train in fp16"),
        ({"space": {"knobs": {"micro_batch": [3, 5]}}}, "micro_batch=3.*nearest is 2"),
        ({"base": {"optimizer": {"type": "Lamb"}}, "set": {"optimizer": "adamw_torch"}}, "trains with Lamb"),
    ],
)
def test_what_this_hardware_or_config_cannot_do(options, complaint):
    with pytest.raises(BadInput, match=complaint):
        make_space(**options)


@pytest.mark.parametrize("code", ["import autotune", "import autotune.cli.main", "from autotune import load, tune"])
def test_heavy_libraries_stay_unloaded(code):
    assert loaded_by(code) & {"torch", "deepspeed", "ray", "optuna", "pandas"} == set()


def test_the_help_needs_no_parser_of_files():
    assert loaded_by("import autotune.cli.main") & {"typer", "yaml", "hjson", "bs4", "psutil"} == {"typer"}


def loaded_by(code):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
