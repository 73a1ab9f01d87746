"""The fused loss, tiled MLPs and split sequences train what plain training does, in a loop such as a user writes."""

import copy

import pytest
import torch
from forked_training import EXPERTS, LLAMA, against_plain, case, distance
from same_training import CHUNKED, HARDEST, LORA, PEAK_WITHIN, SAME_WITHIN, SEQUENCE, TENSOR, TILED

from autotune.knobs.build import build_trial
from autotune.training.loss_probe import why_not_chunked
from autotune.training.model_facts import facts_of
from autotune.training.models.architecture import model_class_and_config
from autotune.training.portable.chunked_loss import chunk_the_loss
from autotune.training.portable.tiled_mlp import tile_the_mlps

ALL = CHUNKED | TILED | SEQUENCE
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GEMMA = LLAMA | TOKENS | {"model_type": "gemma3_text", "sliding_window": 5, "final_logit_softcapping": 2.0}
CASES = {
    "all in stage 0": case(ALL | {"zero_stage": 0}),
    "all in stage 3": case(ALL | HARDEST),
    "split with the stock loss": case(SEQUENCE | {"zero_stage": 2}),
    "all with adapters": case(ALL | {"zero_stage": 3}, **LORA),
    "adapters behind frozen layers": case(TILED | {"zero_stage": 3}, lora_rank=4, lora_targets=["up_proj"]),
    "packed, and a loss on the logits": case(ALL | HARDEST, rows="packed", reads_logits=True),
    "left-padded, windowed, capped and tied": case(ALL | HARDEST, model=GEMMA, rows="left-padded"),
    "more ranks than key-value heads": case({"sequence_parallel": 4}, ranks=4),
    "two layouts": case(ALL | TENSOR | {"zero_stage": 2}, ranks=4),
}


@pytest.fixture(scope="module")
def trained():
    return dict(zip(CASES, against_plain(list(CASES.values())), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_losses_and_gradient_norms_are_those_of_plain_training(trained, name):
    result, plain = trained[name]
    assert "error" not in result, result["error"]
    assert distance(result, plain, "losses") < SAME_WITHIN
    assert distance(result, plain, "norms") < SAME_WITHIN


@pytest.mark.parametrize("knobs", [CHUNKED, TILED, SEQUENCE], ids=lambda knobs: next(iter(knobs)))
def test_each_saves_the_memory_that_its_dry_run_says(bench, knobs):
    def space_with(knobs):
        model = LLAMA | {"intermediate_size": 512, "vocab_size": 1024}
        return bench.space(knobs | {"reduce_bucket_size": 20_000}, model=model, seq_len=512)

    space, plain = space_with(knobs), space_with({})
    bench.start(build_trial(space.setup, space.baseline, bench.SHORT))
    record = bench.finish()
    assert record.status == "ok", record.reason
    assert knobs.items() <= record.live.items()
    assert bench.estimator(space.setup, space.baseline).peak_bytes == pytest.approx(record.peak_bytes, rel=PEAK_WITHIN)
    assert record.peak_bytes < 0.85 * bench.estimator(plain.setup, plain.baseline).peak_bytes


def build(config):
    model_class, config = model_class_and_config(config)
    torch.manual_seed(0)
    return model_class._from_config(config).train()


def a_batch():
    tokens = torch.randint(3, 512, (2, 11), generator=torch.Generator().manual_seed(0))
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 3 == 0, -100)}


def assert_same_gradients(model, stock):
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, msg=name, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "config",
    [
        LLAMA | TOKENS | {"model_type": "cohere", "logit_scale": 0.25},
        LLAMA | {"model_type": "granite", "logits_scaling": 4.0},
        LLAMA | {"model_type": "phi"},  # its head has a bias
        GEMMA | {"final_logit_softcapping": 0.1},
        EXPERTS | {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    ],
    ids=lambda config: config["model_type"],
)
def test_the_chunked_loss_is_each_models_own_under_any_factor(config):
    stock, chunked = build(config), build(config)
    assert why_not_chunked(chunked) is None
    chunk_the_loss(chunked)
    expected, output = stock(**a_batch()), chunked(**a_batch())
    for each in (expected, output):
        (7 * each.loss).backward()
    torch.testing.assert_close(output.loss, expected.loss)
    torch.testing.assert_close(output.logits, expected.logits)
    assert_same_gradients(chunked, stock)


def test_the_logits_can_be_read_in_every_way_and_after_the_update():
    model = build(LLAMA)
    expected = model(**a_batch()).logits
    chunk_the_loss(model)
    output = model(**a_batch())
    output.loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert "logits" in output
    assert output[0] is output.loss
    for logits in (output.logits, output["logits"], output.get("logits"), output[1], output.to_tuple()[1]):
        torch.testing.assert_close(logits, expected)
    assert model(a_batch()["input_ids"]).logits.shape == expected.shape  # without labels
    assert dict(model.eval()(**a_batch()))["logits"].shape == expected.shape


def test_a_copy_of_the_model_runs_on_its_own_weights():
    model = build(LLAMA)
    chunk_the_loss(model)
    tile_the_mlps(model)
    before = model(**a_batch()).loss
    reference = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert reference(**a_batch()).loss == before


def test_a_tile_repeats_its_dropout_in_the_backward_pass():
    config = {"model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 512, "resid_pdrop": 0.5}
    model = build(config).double()
    tile_the_mlps(model)

    def mlp_with_the_same_dropout(hidden):
        torch.manual_seed(0)
        return model.transformer.h[0].mlp(hidden)

    hidden = torch.randn(1, 4, 16, dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradcheck(mlp_with_the_same_dropout, hidden, fast_mode=True)


def test_a_model_that_changes_its_logits_in_another_way_is_not_offered_the_chunked_loss():
    model = build(LLAMA | TOKENS | {"model_type": "cohere"})
    model.logit_scale = 3.0  # which is then not the config's
    assert "changes its logits" in facts_of(model).refusal("loss_kernel", "chunked")


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "t5", "num_layers": 1}, "not a causal language model"),
        ({"model_type": "mamba", "num_hidden_layers": 1}, "mixes its tokens in other ways"),
        ({"model_type": "opt", "num_hidden_layers": 1}, "positions from its mask"),
        (LLAMA | {"model_type": "phimoe", "sliding_window": 5}, "window only in its mask"),
        ({"model_type": "bloom"}, "mixes its tokens in other ways"),
        (EXPERTS | {"output_router_logits": True}, "auxiliary loss"),
        (LLAMA | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "changes with the length"),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_a_model_that_would_learn_something_else_from_slices_is_not_split(config, reason):
    with torch.device("meta"):
        assert reason in facts_of(build(config)).refusal("sequence_parallel", 2)
