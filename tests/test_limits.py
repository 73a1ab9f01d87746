"""A job that is past a limit is refused before anything starts, and real ones are far from the limits."""

import pytest
import transformers
from oversized import JOBS
from support import TINY

from autotune import BadInput, tune
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.inputs.model_config import read_model_config
from autotune.inputs.text.document import Document
from autotune.service.admission import Admission
from autotune.spec import limits
from autotune.worker import calls


@pytest.mark.parametrize("name", JOBS)
def test_python_the_service_and_its_sweeps_refuse_an_oversized_job(name):
    job, key = JOBS[name]
    sweep = Document("sweep", {"until": "7am", "jobs": [job | {"name": "a"}]})
    for read in (
        lambda: tune(**job),
        lambda: Admission().job(job),
        lambda: Admission().sweep(sweep),
    ):
        with pytest.raises(BadInput, match=f"{key}: .*past the limit of") as refused:
            read()
        assert len(str(refused.value)) < 300


def test_a_job_at_the_limits_is_read():
    model = TINY | {"num_hidden_layers": limits.MAX_LAYERS, "max_window_layers": 99999}
    job = {"model": model, "gpus": "64k", "seq_len": "32M", "global_batch": limits.MAX_GLOBAL_BATCH}
    inputs = Inputs.read(read_job(None, job))
    assert (inputs.job.gpus, inputs.job.seq_len) == (limits.MAX_GPUS, limits.MAX_SEQ_LEN)


def test_a_models_file_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 513}')
    with pytest.raises(BadInput, match=r"config.json: n_layer: 513 is past the limit of 512 layers"):
        read_model_config(str(tmp_path))


@pytest.mark.parametrize("model_type", ["deepseek_v3", "doge", "gemma3", "gpt_neo", "llama4", "qwen3_next", "t5"])
def test_real_models_pass(model_type):
    config = transformers.AutoConfig.for_model(model_type).to_dict()
    assert read_model_config(config)["model_type"] == model_type


def test_parameters_that_the_config_hides_are_counted_when_the_model_is_built(workers):
    model = read_model_config(TINY | {"head_dim": 2**40})
    with pytest.raises(BadInput, match=r"model: [\d,]+ is past the limit of [\d,]+ parameters"):
        workers.start(calls.PROBE_MODEL, calls.ModelRequest(model=model, lora=None)).answer()
