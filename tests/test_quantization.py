import copy
import dataclasses
import sys

import peft
import pytest
import torch
import transformers
from support import TINY, TINY_JOB, TINY_MOE, make_space

from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.knobs.build import build_trial
from autotune.knobs.families.checkpointing import CHECKPOINTING
from autotune.knobs.quantized_weights import stage_3_shards_the_weights
from autotune.launch.estimator import Estimator
from autotune.predict.gpu_table import GPUS
from autotune.spec.errors import BadInput
from autotune.spec.task import Task
from autotune.spec.workload import Lora
from autotune.training import learning
from autotune.training.model_facts import facts_of
from autotune.training.models.building import for_training, new_model
from autotune.training.models.quantized.counting import count_unpacked
from autotune.training.models.quantized.gptq import AwqLinear, GptqLinear
from autotune.tuning.local import probe
from autotune.tuning.planner import Planner

SMALL = TINY | {"num_hidden_layers": 1, "attention_bias": True}
WIDE = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 1000}
IN_A_WIDE_LAYER = 4 * 4096**2 + 3 * 4096 * 11008
FOUR_BITS = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_compute_dtype": "bfloat16"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
LORA = Lora(rank=4, targets=["all-linear"])


def build(model=SMALL, quantization=None, task=Task(), **options):  # noqa: B008
    config = transformers.AutoConfig.for_model(**model)
    if quantization:
        config.quantization_config = copy.deepcopy(quantization)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return new_model(model_class, config, task, dtype=torch.bfloat16, **options)


def facts(*arguments, lora=LORA, **options):
    with torch.device("meta"):
        return facts_of(for_training(build(*arguments, has_adapters=bool(lora), **options), None, lora))


def space_of(workers, hardware=None, **job):
    inputs = Inputs.read(read_job(None, TINY_JOB | {"model": SMALL, "precision": "bf16", "lora_rank": 4} | job))
    found = probe(workers, inputs, lambda: None)
    inputs = dataclasses.replace(inputs, has_trials=False)
    return Planner(inputs, found, hardware or inputs.job.gpu.hardware(), None).space()


def layout_of(model):
    tensors = {name: (tensor.shape, tensor.dtype) for name, tensor in model.state_dict().items()}
    marks = ("is_quantized", "quantization_method", "is_loaded_in_4bit", "is_loaded_in_8bit")
    kinds = [type(module) for module in [*model.modules(), model.hf_quantizer]]
    # The text that describes a 4-bit weight has the length of its numbers.
    shapes = {name: layout for name, layout in tensors.items() if "quant_state" not in name}
    return shapes, kinds, [getattr(model, mark, None) for mark in marks]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (SMALL, {"load_in_4bit": True, "bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"}),
        (SMALL | {"tie_word_embeddings": True}, {"load_in_8bit": True}),
        (SMALL, {"load_in_4bit": True, "llm_int8_skip_modules": ["q_proj", "lm_head"]}),
        (TINY_MOE, {"load_in_4bit": True}),
    ],
)
def test_a_model_is_built_as_transformers_loads_it(tmp_path, model, options):
    plain = build(model)
    plain.save_pretrained(tmp_path)
    quantization = transformers.BitsAndBytesConfig(**options)
    loaded = type(plain).from_pretrained(tmp_path, quantization_config=quantization, dtype=torch.bfloat16)
    built = build(model, quantization)
    assert layout_of(built) == layout_of(loaded)
    assert len(list(built.parameters())) == len(list(loaded.parameters()))
    assert count_unpacked(built) == count_unpacked(loaded) == plain.num_parameters()
    assert facts_of(loaded).modelled.weights == facts_of(built).modelled.weights != ""


@pytest.mark.parametrize(
    ("quantization", "weights"),
    [
        (FOUR_BITS, "bitsandbytes 4-bit FP4"),
        ({"load_in_8bit": True}, "bitsandbytes 8-bit"),
        (GPTQ, "GPTQ 4-bit in groups of 128"),
        ({"quant_method": "awq", "bits": 4, "group_size": -1}, "AWQ 4-bit"),
        ({"quant_method": "fp8"}, "FP8"),
        ({"quant_method": "mxfp4"}, "MXFP4, dequantized"),
    ],
)
def test_a_format_is_named_and_changes_no_count(quantization, weights):
    plain, quantized = facts(), facts(SMALL, quantization)
    assert (quantized.parameters, quantized.trainable_parameters) == (plain.parameters, plain.trainable_parameters)
    assert quantized.modelled.weights == weights
    assert not quantized.modelled.left_out


@pytest.mark.parametrize("quantization", [FOUR_BITS, GPTQ])
def test_a_script_can_prepare_it_for_the_trainer(quantization):
    model = peft.prepare_model_for_kbit_training(build(SMALL, quantization))
    with pytest.raises(ValueError, match="purely quantized"):
        transformers.trainer_utils.validate_quantization_for_training(model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).train()
    transformers.trainer_utils.validate_quantization_for_training(model)
    tokens = torch.arange(8)[None]
    model(tokens, labels=tokens).loss.backward()
    gradients = [parameter.grad for name, parameter in model.named_parameters() if "lora_B" in name]
    assert len(gradients) == 7
    assert all(gradient.norm() > 0 for gradient in gradients)


def test_what_is_not_modelled_is_named():
    assert "hqq" in facts(SMALL, {"quant_method": "hqq"}).modelled.left_out[0]
    assert "cannot train" in facts(SMALL, {"quant_method": "fbgemm_fp8"}).modelled.left_out[0]
    lora = Lora(rank=4, targets=["q_proj"])
    assert "196,608 parameters" in facts(TINY_MOE, GPTQ, lora=lora).modelled.left_out[0]
    assert "unquantized experts" in facts(TINY_MOE, FOUR_BITS, lora=lora).modelled.assumed[0]


def test_a_run_of_the_first_release_stays_unquantized():
    assert {parameter.dtype for parameter in build(SMALL, GPTQ, None).parameters()} == {torch.bfloat16}


def test_refusals_name_the_fix(monkeypatch):
    with pytest.raises(BadInput, match="--lora-rank"):
        facts(SMALL, GPTQ, lora=None)
    assert facts(SMALL, {"quant_method": "fp8"}, lora=None).modelled.weights == "FP8, dequantized"
    with pytest.raises(BadInput, match=r"already quantized \(gptq\).*Leave out --quantize"):
        build(SMALL, GPTQ, Task(quantize="4bit"))
    with pytest.raises(BadInput, match="bits: 5 must be"):
        build(SMALL, GPTQ | {"bits": 5})
    assert "quantized" in facts(SMALL, GPTQ).refusal("tensor_parallel", 2)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(BadInput, match="pip install -U bitsandbytes"):
        build(task=Task(quantize="4bit"))


@pytest.mark.parametrize(("layer_class", "bits"), [(GptqLinear, 3), (GptqLinear, 4), (AwqLinear, 4)])
def test_a_stand_in_computes_with_its_packed_weights(layer_class, bits):
    def unpacked(words):
        streams = [sum((word % 2**32) << (32 * i) for i, word in enumerate(row)) for row in words.tolist()]
        codes = range(words.shape[1] * 32 // bits)
        return torch.tensor([[(stream >> (bits * i)) % 2**bits for i in codes] for stream in streams])

    layer = layer_class(64, 32, has_bias=False, bits=bits, group=32, dtype=torch.float32)
    codes = unpacked(layer.qweight.T).T if layer_class is GptqLinear else unpacked(layer.qweight)
    matrix = (codes - unpacked(layer.qzeros).repeat_interleave(32, 0)) * layer.scales.repeat_interleave(32, 0)
    rows = torch.randn(3, 64, requires_grad=True)
    product = layer(rows)
    product.sum().backward()
    torch.testing.assert_close(product, rows @ matrix)
    torch.testing.assert_close(rows.grad[0], matrix.sum(1))


def test_a_check_leaves_the_codes_alone():
    model = build(task=Task(quantize="4bit"))
    codes = model.model.layers[0].mlp.up_proj.weight.data.view(torch.uint8)
    before = codes.clone()
    learning.seed_by_name(model)
    assert torch.equal(codes, before)
    codes.fill_(0xFF)  # in bf16, these read as NaN
    assert learning.sample_weights(model) == learning.sample_weights(model)


@pytest.mark.parametrize(
    ("job", "stage"),
    [({"quantize": "4bit"}, 3), ({"model": SMALL | {"quantization_config": GPTQ}}, 3)],
)
def test_the_cpu_profile_equals_real_ranks(bench, job, stage):
    knobs = {"zero_stage": stage, "reduce_bucket_size": 10_000}
    space = space_of(bench.workers, bench.hardware, baseline=knobs, **job)
    bench.start(build_trial(space.setup, space.baseline))
    estimate = Estimator(bench.workers)(space.setup, space.baseline)
    assert estimate.peak_bytes == pytest.approx(bench.finish().peak_bytes, rel=0.01)


@pytest.mark.parametrize(
    ("quantization", "gpu", "bytes_per_weight"),
    [
        (FOUR_BITS, "H100", 1 / 2 + 4 / 64),  # a scale in fp32 for each block
        ({"load_in_8bit": True}, "H100", 1),
        (GPTQ, "H100", 1 / 2 + (2 + 1 / 2) / 128),  # a scale and a zero for each group
        ({"quant_method": "fp8"}, "H100", 1),
        ({"quant_method": "fp8"}, "A100-80GB", 2),
    ],
)
def test_the_weights_on_a_gpu(workers, quantization, gpu, bytes_per_weight):
    model = WIDE | {"quantization_config": quantization}
    space = space_of(workers, model=model, gpu=gpu, global_batch=2, baseline={"zero_stage": 0})
    estimate = Estimator(workers)(space.setup, space.baseline)
    assert ("dequantized" in space.setup.modelled.weights) == (bytes_per_weight == 2)
    unquantized = 2 * 2 * 1000 * 4096
    assert estimate.made_of["parameters"] == pytest.approx(bytes_per_weight * IN_A_WIDE_LAYER + unquantized, rel=0.005)
    # The first layer's queries, keys and values need no gradient for their input.
    products = 2 * (IN_A_WIDE_LAYER + 1000 * 4096) - 3 * 4096**2
    assert estimate.work.flops == pytest.approx(2 * 32 * products, rel=0.01)


def test_stage_3_shards_four_bits_once_the_whole_model_is_loaded(workers):
    knobs = {"zero_stage": 3, "checkpointing": True, "max_reuse_distance": 0, "prefetch_bucket_size": 0}
    model = WIDE | {"num_hidden_layers": 2, "quantization_config": FOUR_BITS}
    space = space_of(workers, model=model, gpu="H100", gpus=8, global_batch=8, baseline=knobs)
    assert CHECKPOINTING.is_reentrant(space.baseline, space.setup)  # which exports must say too
    peaks = Estimator(workers)(space.setup, space.baseline).phase_peak_bytes
    codes = 2 * IN_A_WIDE_LAYER / 2
    assert peaks["start_up"] > codes
    assert peaks["update"] < codes


def test_what_would_destroy_the_codes_is_refused(workers):
    model = SMALL | {"quantization_config": FOUR_BITS | {"bnb_4bit_quant_storage": "bfloat16"}}
    with pytest.raises(BadInput, match=r"casting them to fp16\. Train in bf16"):
        space_of(workers, model=model, gpu="H100", precision="fp16")
    base = {"zero_optimization": {"stage": 3, "zero_quantized_weights": True}}
    space = space_of(workers, model=model, gpu="H100", base=base)
    assert "zero_quantized_weights" in space.why_not(space.baseline)
    assert not space.why_not(space.nearest({"zero_stage": 2}))


def test_no_trial_loads_the_fp8_kernel_from_the_hub():
    fp8 = facts(SMALL, {"quant_method": "fp8"})
    assert make_space(GPUS["A100-80GB"].hardware(), fp8).setup.modelled.dequantized_from == "fp8"
    with pytest.raises(BadInput, match=r"kernel from the Hub.*run -- COMMAND"):
        make_space(GPUS["H100-80GB"].hardware(), fp8)


@pytest.mark.parametrize("method", ["fp8", "mxfp4", "compressed-tensors", "bitsandbytes", "gptq", "awq"])
def test_advice_knows_what_stage_3_shards(method):
    setup = make_space().setup.model_copy(update={"model": {"quantization_config": {"quant_method": method}}})
    assert stage_3_shards_the_weights(setup) == (method not in ("gptq", "awq"))
