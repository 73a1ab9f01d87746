import pytest
from support import TINY, TINY_FACTS

from autotune.inputs.fast_kernels import assumed_kernels
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.launch.estimator import Estimator
from autotune.spec.capabilities import Capabilities
from autotune.spec.fast_kernels import CAUSAL_CONV1D, FLA, MAMBA_SSM
from autotune.tuning.local import probe

DELTA = TINY | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
# With so many words, the peak is in the loss, while each layer holds what it has saved.
MAMBA = {"model_type": "mamba", "hidden_size": 64, "num_hidden_layers": 1, "vocab_size": 4096, "state_size": 16}
MAMBA_2 = MAMBA | {"model_type": "mamba2", "num_heads": 8, "head_dim": 16, "n_groups": 1, "chunk_size": 16}
LENGTH = 512


def read(model):
    knobs = {"zero_stage": 0, "optimizer": "adamw_torch"}
    job = {"model": model, "gpu": "A100-80GB", "gpus": 1, "global_batch": 1, "seq_len": LENGTH, "baseline": knobs}
    return Inputs.read(read_job(None, job))


def space_of(workers, model):
    inputs = read(model)
    return inputs.space(inputs.setup(probe(workers, inputs, lambda: None), inputs.job.gpu.hardware(), 1))


@pytest.mark.parametrize(
    ("model", "packages"),
    [
        (DELTA, [FLA, CAUSAL_CONV1D]),
        (DELTA | {"layer_types": ["full_attention"] * 2}, []),
        (MAMBA_2, [CAUSAL_CONV1D, MAMBA_SSM]),
    ],
)
def test_a_named_gpu_has_the_kernels_that_the_models_layers_use(workers, model, packages):
    setup = space_of(workers, model).setup
    assert setup.fast_kernels == packages
    assert all(package in " ".join(setup.modelled.assumed) for package in packages)


def test_a_known_environment_has_what_is_installed():
    facts = TINY_FACTS.model_copy(update={"fast_kernels": [CAUSAL_CONV1D, FLA, "chunk_new_rule"]})
    capabilities = Capabilities(fast_kernels=[CAUSAL_CONV1D, MAMBA_SSM])
    named = read(TINY).job.gpu.hardware()
    at_hand = named.model_copy(update={"versions": {"torch": "2.11.0"}})
    for hardware, is_named in ((named, True), (at_hand, False)):
        packages, modelled = assumed_kernels(facts, hardware, capabilities, is_named)
        assert packages == [CAUSAL_CONV1D]
        assert modelled.notes[0].endswith(f"pip install {FLA}")
        assert "chunk_new_rule" in modelled.left_out[0]
    assert assumed_kernels(facts, at_hand.model_copy(update={"device": "cpu"}), capabilities)[0] == []


@pytest.mark.parametrize("model", [MAMBA, MAMBA_2])
def test_a_fused_mamba_layer_keeps_only_its_input_and_the_scans_output(workers, model):
    def activations(layers):
        space = space_of(workers, model | {"num_hidden_layers": layers})
        return Estimator(workers)(space.setup, space.baseline).made_of["activations"]

    hidden, inner, state = 64, 128, 16
    if model is MAMBA:
        of_the_kernel = 2 * (2 * inner + inner + (hidden // 16 + 2 * state))  # x and z; the output; the step, B and C
        whatever_the_length = 4 * inner * (2 * state + 2 * state)  # one chunk's state; A and the exponential behind it
    else:
        of_the_kernel = 2 * ((2 * inner + 2 * state + 8) + inner) + 4  # z, x, B, C and dt; the output; the norm's scale
        whatever_the_length = 0
    of_the_norm_before_it = (4 + 2 + 2) * hidden + 4  # its input in fp32, its result before and after the weight
    expected = LENGTH * (of_the_kernel + of_the_norm_before_it) + whatever_the_length
    assert activations(2) - activations(1) == pytest.approx(expected, rel=0.02)


def test_the_fallbacks_loop_is_repeated_at_its_own_cost_which_is_more_than_the_kernels(workers):
    space = space_of(workers, DELTA)
    estimate = Estimator(workers)
    without = space.setup.model_copy(update={"fast_kernels": []})
    fast, repeated = estimate(space.setup, space.baseline), estimate(without, space.baseline)
    whole = estimate(without, space.baseline, shortcuts=False)
    assert repeated.peak_bytes == pytest.approx(whole.peak_bytes, rel=0.001)
    assert repeated.step_seconds == pytest.approx(whole.step_seconds, rel=0.1)
    assert fast.made_of["activations"] < 0.7 * whole.made_of["activations"]
    assert fast.step_seconds < whole.step_seconds


def test_a_hybrid_on_cpu_ranks_equals_its_dry_run(bench):
    knobs = {"zero_stage": 3, "checkpointing": True}
    space = bench.space(knobs, model=DELTA)
    assert space.setup.fast_kernels == []
    estimate = bench.estimator(space.setup, space.baseline)
    assert estimate.peak_bytes == pytest.approx(bench.run(knobs, model=DELTA).peak_bytes, rel=0.01)
