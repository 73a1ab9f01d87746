"""Liger's two knobs without a GPU: where they are offered, their dry runs, and our code round the kernels."""

import importlib.util
import json
import subprocess
import sys

import pytest
from in_worker import in_worker
from support import CPU, GPU, ROOT, TINY, TINY_FACTS, TINY_MOE, TINY_T5, make_space

import autotune
from autotune.knobs.families.liger import LIGER_LAYERS
from autotune.knobs.families.loss import LOSS_KERNEL
from autotune.knobs.space import Space
from autotune.spec.capabilities import Capabilities
from autotune.spec.errors import BadInput
from autotune.spec.units import MIB

needs_liger = pytest.mark.skipif(not importlib.util.find_spec("liger_kernel"), reason="needs liger-kernel and Triton")
WITH_LIGER = Capabilities(liger_model_types=["llama"])
LARGE_VOCABULARY = TINY_FACTS.model_copy(update={"vocabulary": 128_000})
TOKENS, WIDTH, INNER_WIDTH, VOCABULARY = 8192, 512, 2048, 32_768
MODEL = TINY | {
    "hidden_size": WIDTH,
    "intermediate_size": INNER_WIDTH,
    "num_hidden_layers": 2,
    "vocab_size": VOCABULARY,
}


def wide(hardware=GPU, facts=LARGE_VOCABULARY, capabilities=WITH_LIGER, **options):
    space = make_space(hardware, facts, **{"space": "wide", "seq_len": 2048} | options)
    setup = space.setup.model_copy(update={"capabilities": capabilities})
    return Space(setup, space.listing, space.given_baseline, space.given_pins)


def on_cpu(command, argument):
    words = [sys.executable, ROOT / "tests/liger_on_cpu.py", command, json.dumps(argument)]
    return json.loads(subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()[-1])


def test_wide_has_liger_where_it_is_installed_and_is_silent_elsewhere():
    assert wide().values["loss_kernel"] == ["stock", "chunked", "liger"]
    assert wide().values["liger_layers"] == [False, True]
    for space in (wide(capabilities=Capabilities()), wide(CPU)):
        assert space.values["loss_kernel"] == ["stock", "chunked"]
        assert space.values["liger_layers"] == [False]
        assert not [note for note in space.notes if "iger" in note.text]


def test_no_fused_loss_is_drawn_where_the_logits_are_small():
    assert wide(seq_len=32).values["loss_kernel"] == ["stock"]
    assert wide(seq_len=32, set={"loss_kernel": "chunked"}).values["loss_kernel"] == ["chunked"]


@pytest.mark.parametrize("pin", [{"loss_kernel": "liger"}, {"liger_layers": True}], ids=["loss", "layers"])
def test_what_liger_needs_is_said_before_any_trial(pin):
    real_gpu = GPU.model_copy(update={"versions": {"torch": "2.13"}})
    assert "pip install liger-kernel" in wide(real_gpu, capabilities=Capabilities(), set=pin).why_not_installed()
    assert wide(real_gpu, set=pin).why_not_installed() is None
    with pytest.raises(BadInput, match="need a GPU"):
        wide(CPU, set=pin)
    with pytest.raises(BadInput, match="does not know the model type llama"):
        wide(capabilities=Capabilities(liger_model_types=["gemma"]), set=pin)


def test_a_fused_loss_is_refused_where_the_head_may_be_split():
    knobs = {"loss_kernel": "chunked", "tensor_parallel": 2}
    setup = wide(facts=LARGE_VOCABULARY.model_copy(update={"tensor_splits": {"lm_head": "head"}})).setup
    assert LOSS_KERNEL.why_not_with(knobs, setup) is None
    own_splits = setup.model_copy(update={"base": {"tensor_parallel": {"vocab_parallel_lm_head": True}}})
    assert "needs the whole output head" in LOSS_KERNEL.why_not_with(knobs, own_splits)


def test_the_trainers_arguments_switch_on_only_what_was_tuned():
    setup = wide().setup
    both, loss_alone = ({"loss_kernel": "liger", "liger_layers": flag} for flag in (True, False))
    assert LOSS_KERNEL.trainer_arguments(both, {}, setup) == LIGER_LAYERS.trainer_arguments(both, {}, setup)
    options = LOSS_KERNEL.trainer_arguments(loss_alone, {}, setup)["liger_kernel_config"]
    assert [name for name, is_on in options.items() if is_on] == ["fused_linear_cross_entropy"]
    assert {"rope", "rms_norm", "swiglu", "geglu"} <= set(options)
    beside_chunked = LIGER_LAYERS.trainer_arguments(both | {"loss_kernel": "chunked"}, {}, setup)
    assert beside_chunked["liger_kernel_config"] == {"fused_linear_cross_entropy": False, "cross_entropy": False}


def refusals_of(models):
    import torch

    from autotune.training.model_facts import facts_of
    from autotune.training.models.architecture import model_class_and_config

    found = []
    for model in models:
        model_class, config = model_class_and_config(model)
        with torch.device("meta"):
            found.append(facts_of(model_class._from_config(config)).refusals)
    return found


def test_models_that_liger_would_change_are_refused(workers):
    others = [TINY | {"hidden_act": "relu"}, TINY | {"model_type": "granite"}, TINY | {"model_type": "opt"}, TINY_T5]
    llama, experts, relu, granite, opt, t5 = in_worker(workers, "test_liger:refusals_of", [TINY, TINY_MOE, *others])
    for refusals in (llama, experts):
        assert not {"liger_layers", "loss_kernel=liger"} & set(refusals)
    assert "this model's relu" in relu["liger_layers"]
    assert ("liger_layers" in granite, "loss_kernel=liger" in granite) == (False, True)
    assert ("loss_kernel=chunked" in opt, "loss_kernel=liger" in opt, "liger_layers" in opt) == (False, True, True)
    assert {"loss_kernel=chunked", "loss_kernel=liger", "liger_layers"} <= set(t5)


def values_of_a_model_that_has_ligers_methods():
    """Binds methods as Liger does. They are known by the module that they come from."""
    import types

    from autotune.training.models.architecture import model_class_and_config
    from autotune.training.patches.registry import PATCHES

    def forward(self):
        raise NotImplementedError

    forward.__module__ = "liger_kernel.transformers.model.llama"
    model_class, config = model_class_and_config(TINY)
    model = model_class._from_config(config)
    patches = [PATCHES["loss_kernel"], PATCHES["liger_layers"]]
    values = [[patch.read(model) for patch in patches]]
    for module in (model, model.model.norm):
        module.forward = types.MethodType(forward, module)
        values.append([patch.read(model) for patch in patches])
    return values, [patch.why_pinned(model, patch.read(model), TINY_FACTS) for patch in patches]


def test_a_scripts_own_liger_is_read_and_pinned(workers):
    values, reasons = in_worker(workers, "test_liger:values_of_a_model_that_has_ligers_methods")
    assert values == [["stock", False], ["liger", False], ["liger", True]]
    assert all(reasons)


@pytest.fixture
def dry_run(warm):
    def estimate(knobs, **job):
        knobs = {"zero_stage": 1, "micro_batch": 1, "reduce_bucket_size": 10**6} | knobs
        return autotune.estimate(model=MODEL, gpu="H100", gpus=2, seq_len=TOKENS, global_batch=2, set=knobs, **job)

    return estimate


def test_a_dry_run_of_ligers_loss_holds_one_chunk_of_logits_and_does_the_same_arithmetic(dry_run):
    stock, fused = dry_run({}), dry_run({"loss_kernel": "liger"})
    assert stock.made_of["logits"] == 3 * 4 * TOKENS * VOCABULARY
    assert fused.made_of.get("logits", 0) <= 2 * TOKENS * WIDTH
    assert fused.peak_bytes < stock.peak_bytes - 0.9 * stock.made_of["logits"]
    assert fused.work.flops == stock.work.flops
    assert fused.caveat is None


def test_a_dry_run_of_ligers_layers_keeps_no_activation_and_no_copy_for_a_norm(dry_run):
    stock, fused = dry_run({}), dry_run({"liger_layers": True})
    layers, norms = 2, 5
    # A stock norm keeps its input in fp32 and its result before the weight. Liger's keeps its input as it is.
    saved = layers * 2 * TOKENS * INNER_WIDTH + norms * 4 * TOKENS * WIDTH
    assert stock.peak_bytes - fused.peak_bytes == pytest.approx(saved, abs=MIB)
    assert fused.work.bytes_moved < stock.work.bytes_moved


def test_liger_goes_with_tiled_mlps_and_adapters_in_stage_3(dry_run):
    knobs = {"zero_stage": 3, "checkpointing": True, "loss_kernel": "liger", "liger_layers": True}
    whole, tiled = (dry_run(knobs | {"tiled_mlp": flag}, lora_rank=4) for flag in (False, True))
    assert tiled.peak_bytes < whole.peak_bytes


def test_our_code_round_ligers_loss_trains_as_the_stock_loss_does():
    from forked_training import LLAMA, case, distance, plain  # which the workers that import this file lack

    capped = LLAMA | {"model_type": "gemma2", "final_logit_softcapping": 0.5}
    cases = [
        case({"loss_kernel": "liger", "zero_stage": 3}, model=capped, reads_logits=True),
        case({"loss_kernel": "liger", "zero_stage": 3, "checkpointing": True}, lora_rank=4),
    ]
    results = on_cpu("train", [*cases, *map(plain, cases)])
    for result, reference in zip(results[:2], results[2:], strict=True):
        assert "error" not in result, result["error"]
        assert max(distance(result, reference, name) for name in ("losses", "norms")) < 1e-4


@needs_liger
def test_the_stand_ins_are_where_ligers_kernels_are_and_take_the_same_memory():
    for model_type, results in on_cpu("compare", ["llama", "qwen3_moe", "gemma2", "phi3", "olmo2"]).items():
        stock, liger, stand_ins = results.values()
        assert (liger["loss"], liger["norm"]) == pytest.approx((stock["loss"], stock["norm"]), rel=1e-4), model_type
        for name in ("patched", "rotates", "kept_bytes", "peak_bytes"):
            assert stand_ins[name] == liger[name], (model_type, name)
