"""Every answer starts with what it modelled, and with what it left out."""

import json

import pytest
from support import RECORDED, SHALLOW

import autotune
from autotune.inputs.base.base_config import stock_config
from autotune.predict.gpu_table import GPUS
from autotune.report import summary
from autotune.report.page.plan import plan_page
from autotune.report.page.render import render_top
from autotune.report.page.run import top_of_run
from autotune.report.predictions import estimate_headline, estimate_sections, plan_headline, plan_sections
from autotune.spec.not_modelled import as_modelled, describe_base
from autotune.spec.outcome import Outcome
from autotune.spec.task import Modelled

JOB = {"model": SHALLOW, "gpu": "H100", "seq_len": 32, "global_batch": 4, "gpus": 2, "set": {"zero_stage": 1}}
H100 = GPUS["H100-80GB"].hardware()


def with_left_out(answer, *left_out):
    modelled = answer.setup.modelled + Modelled(assumed=["one image"], left_out=list(left_out))
    return answer.model_copy(update={"setup": answer.setup.model_copy(update={"modelled": modelled})})


def test_an_estimate_is_no_plain_fit_if_something_is_left_out(warm):
    plain = autotune.estimate(**JOB)
    assert (estimate_headline(plain).startswith("Should fit: "), plain.left_out) == (True, [])
    assert estimate_sections(plain)[0].lines == ["LlamaForCausalLM; next-token loss; weights: bf16; frozen: nothing"]
    for answer in (with_left_out(plain, "a tower"), plain.model_copy(update={"caveat": "a tower"})):
        assert estimate_headline(answer).startswith("May fit, but part of the job is not modelled: ")
        assert estimate_headline(answer.model_copy(update={"fits": False})).startswith("Too large as modelled, but")
        assert estimate_sections(answer)[0].lines[-1] == "Not modelled: a tower"
        stored = json.loads(answer.model_dump_json())
        assert (stored["fits"], stored["left_out"]) == (True, ["a tower"])
    assert "the save" in plain.model_copy(update={"save_failure": "it needs data"}).left_out[0]


def test_a_plan_and_its_page_start_with_it_and_names_stay_text(warm):
    job = JOB | {"gpu": "H100,H200", "space": {"knobs": {}}}
    compared = with_left_out(autotune.plan(**job, quiet=True), "<b>key</b>")
    alone = compared.model_copy(update={"comparison": []})
    assert plan_headline(alone).startswith("Configs that may fit, but")
    for answer in (compared, alone):
        assert "part of the job is not modelled" in plan_headline(answer)
        assert plan_sections(answer)[0].lines[1:] == ["Assumed: one image", "Not modelled: <b>key</b>"]
        after_the_headline = render_top(plan_page(answer)).split("</h1>")[1].split('class="quiet"')[0]
        assert "Not modelled: &lt;b&gt;key&lt;/b&gt;" in after_the_headline


def test_a_run_of_the_first_release_starts_with_what_is_known_of_it():
    outcome = Outcome.model_validate_json((RECORDED / "result.json").read_text())
    (line,) = summary.sections(outcome)[0].lines
    assert line.endswith(f"; weights: {outcome.setup.precision}; frozen: nothing")
    assert f"Modelled: {line}" in render_top(top_of_run(outcome))


def test_ordinary_configs_leave_nothing_out():
    config = stock_config() | {
        "activation_checkpointing": {"partition_activations": True, "cpu_checkpointing": True},
        "flops_profiler": {"enabled": True},
        "hybrid_engine": {"enabled": False, "max_out_tokens": 512},
        "amp": {"enabled": False},
        "torch_autocast": {"enabled": False},
        "bf16": {"enabled": True, "bf16_master_weights_and_grads": True},
    }
    config["zero_optimization"] |= {"zero_quantized_weights": False, "mics_shard_size": -1, "zenflow": None}
    assert (describe_base(config, H100), as_modelled(config, H100)) == (Modelled(), config)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"zero_optimization": {"zenflow": {}}}, "zero_optimization.zenflow"),
        ({"zero_optimization": {"offload_optimizer": {"super_offload": True}}}, "super_offload"),
        ({"zero_optimization": {"mics_shard_size": 8}}, "mics_shard_size"),
        ({"quantization": {"torchao": {"fp8": {"enabled": True}}}}, "quantization"),
        ({"optimizer": {"type": "OneBitAdam", "params": {"freeze_step": 400}}}, "OneBitAdam"),
    ],
)
def test_what_is_switched_on_and_not_modelled_is_named(config, key):
    (named,) = describe_base(config, H100).left_out
    assert key in named
    assert describe_base(as_modelled(config, H100), H100) == Modelled()


def test_a_config_that_would_stop_a_dry_run_is_estimated_without_that(warm):
    zero = {"stage": 3, "zero_quantized_weights": True, "zero_quantized_gradients": True}
    answer = autotune.estimate(**JOB | {"set": {}}, base={"bf16": {"enabled": True}, "zero_optimization": zero})
    assert estimate_headline(answer).startswith("May fit, but")
    assert "zero_quantized_gradients" in estimate_sections(answer)[0].lines[-1]
    assert answer.ds_config["zero_optimization"].items() >= zero.items()
