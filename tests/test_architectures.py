import json

import pytest
from support import ROOT, TINY, TINY_JOB

from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.knobs.build import build_trial
from autotune.knobs.miniature import miniature_of
from autotune.launch.estimator import Estimator
from autotune.spec.errors import BadInput
from autotune.spec.trial import TrialLength
from autotune.tuning.local import in_environment, probe
from autotune.tuning.planner import Planner
from autotune.worker import calls

KINDS = json.loads((ROOT / "benchmarks/kinds/architectures.json").read_text())
ENCODER, REWARD, VIT, WHISPER, QWEN, LLAVA = (
    KINDS[name]["model"] for name in ("encoder with no head", "reward model", "ViT", "Whisper", "Qwen2.5-VL", "LLaVA")
)
ENCODER_LAYER = 4 * (64 * 64 + 64) + 2 * 64 * 128 + 128 + 64 + 4 * 64
ENCODER_PARAMETERS = (512 + 512 + 2) * 64 + 2 * 64 + 2 * ENCODER_LAYER + 64 * 64 + 64
LLAVA_PROJECTOR = 32 * 64 + 64 + 64 * 64 + 64


@pytest.fixture
def facts_of(workers):
    def facts(model, **options):
        return probe(workers, Inputs.read(read_job(None, {"model": model, "seq_len": 64} | options)), lambda: None)

    return facts


def space_on_a_gpu(workers, model, **options):
    inputs = Inputs.read(read_job(None, {"model": model, "gpu": "H100", "gpus": 1, "global_batch": 1} | options))
    inputs = in_environment(inputs, workers, None, lambda: None)
    return Planner(inputs, probe(workers, inputs, lambda: None), inputs.job.gpu.hardware(), None).space()


def test_an_encoder_has_no_head_unless_its_run_is_of_the_first_release(workers, facts_of):
    facts = facts_of(ENCODER)
    assert (facts.modelled.model_class, facts.parameters) == ("XLMRobertaModel", ENCODER_PARAMETERS)
    assert (facts.vocabulary, facts.max_positions) == (None, 510)
    assert {"loss_kernel=chunked", "sequence_parallel", "tensor_parallel"} <= facts.refusals.keys()
    stored = workers.start(calls.PROBE_MODEL, calls.ModelRequest(model=ENCODER)).answer()
    assert stored.modelled.model_class == "XLMRobertaForCausalLM"


def test_an_old_spelling_gives_the_class_of_its_kind(facts_of):
    modelled = facts_of(TINY | {"architectures": ["LLaMAForSequenceClassification"]}).modelled
    assert modelled.model_class == "LlamaForSequenceClassification"
    assert "LLaMAForSequenceClassification" in modelled.assumed[0]
    assert not modelled.left_out


def test_a_class_that_is_replaced_and_its_tower_are_left_out(facts_of):
    model = TINY | {"model_type": "qwen2", "architectures": ["LlavaQwenForCausalLM"], "mm_vision_tower": "siglip"}
    named_class, tower = facts_of(model).modelled.left_out
    assert "LlavaQwenForCausalLM" in named_class
    assert "vision tower" in tower


def test_the_language_part_keeps_the_quantization_of_the_whole(facts_of):
    model = {"model_type": "gemma3", "architectures": ["Gemma3ForCausalLM"], "text_config": {"num_hidden_layers": 1}}
    assert facts_of(model | {"quantization_config": {"quant_method": "mxfp4"}}).modelled.dequantized_from == "mxfp4"


@pytest.mark.parametrize("options", [{}, {"lora_targets": "all-linear"}])
def test_mamba_gets_the_adapters_that_peft_allows(facts_of, options):
    facts = facts_of({"model_type": "mamba2", "num_hidden_layers": 1}, lora_rank=4, **options)
    assert facts.lora_targets == ["in_proj"]
    assert "refuses Mamba's out_proj" in " ".join(facts.modelled.assumed)


def test_the_head_of_an_image_classifier_is_named_for_exports(facts_of):
    assert facts_of(VIT, lora_rank=4, lora_targets="all-linear").lora_heads == ["classifier"]


def test_a_tower_counts_without_architectures_and_without_images(facts_of):
    unnamed = facts_of({key: value for key, value in QWEN.items() if key != "architectures"}, images=0)
    assert (unnamed.parameters, unnamed.images) == (facts_of(QWEN).parameters, None)


@pytest.mark.parametrize(
    ("model", "options", "size_and_tokens"),
    [
        (QWEN, {}, (112, 112, 16)),  # halved until it fits
        (QWEN, {"image_size": "110x60"}, (112, 56, 8)),
        (LLAVA, {"image_size": "640x480"}, (56, 56, 16)),
        (VIT, {"image_size": "112x112"}, (56, 56, 0)),
        ({"model_type": "resnet", "depths": [1] * 4}, {"image_size": "96x64"}, (96, 64, 0)),
        (KINDS["Mistral 3"]["model"], {"image_size": "112x84"}, (112, 84, 12)),
    ],
)
def test_the_tokens_of_an_image(facts_of, model, options, size_and_tokens):
    images = facts_of(model, **options).images
    assert (images.width, images.height, images.tokens) == size_and_tokens


def test_a_default_image_that_does_not_fit_is_named_as_left_out(facts_of):
    facts = facts_of(LLAVA, seq_len=16)
    assert facts.images is None
    assert "seq_len of 18" in facts.modelled.left_out[0]


def test_parts_are_frozen_by_their_common_names(facts_of):
    facts = facts_of(LLAVA, freeze=["vision", "language"])
    assert facts.trainable_parameters == LLAVA_PROJECTOR
    assert facts.modelled.frozen == ["the vision tower", "the language model"]


def test_a_frozen_tower_gets_no_adapters(facts_of):
    facts = facts_of(LLAVA, freeze=["vision"], lora_rank=4, lora_targets="q_proj")
    assert facts.trainable_parameters == 2 * 2 * 4 * 64
    assert facts.parameters - facts.trainable_parameters == facts_of(LLAVA, freeze=["vision", "language"]).parameters


def test_targets_are_chosen_where_peft_has_no_default(facts_of):
    facts = facts_of(WHISPER, lora_rank=4)
    assert facts.lora_targets == ["q_proj", "v_proj"]
    assert facts.trainable_parameters == 6 * 2 * 2 * 4 * 64


def test_a_head_trains_beside_the_adapters(facts_of):
    assert facts_of(REWARD, lora_rank=4, lora_targets="q_proj").trainable_parameters == 2 * 2 * 4 * 64 + 64


def test_what_limits_the_sequence(facts_of):
    assert facts_of(WHISPER).max_positions == 448
    assert facts_of(VIT).batch_length == 1
    assert not facts_of(LLAVA, seq_len=16).positions_are_learned  # although its tower's are


@pytest.mark.parametrize(
    ("model", "options", "complaint"),
    [
        (TINY, {"images": 1}, "images: LlamaForCausalLM takes no images"),
        (LLAVA, {"images": 4}, "images: .* needs a seq_len of 69, and it is 64"),
        (LLAVA, {"freeze": ["vison"]}, "Did you mean 'vision'.* vision, language, projector"),
        (LLAVA, {"freeze": ["vision", "language", "projector"]}, "nothing is left to train"),
        (REWARD, {"generate": 8}, "generate: .* does not generate"),
    ],
)
def test_options_that_do_not_suit_the_model(facts_of, model, options, complaint):
    with pytest.raises(BadInput, match=complaint):
        facts_of(model, **options)


def test_images_take_memory_on_a_gpu_and_a_miniature_has_its_share_of_the_tower(workers):
    model = QWEN | {"text_config": QWEN["text_config"] | {"num_hidden_layers": 1}}
    space = space_on_a_gpu(workers, model, seq_len=1100, image_size="896x896", baseline={"zero_stage": 0})
    estimate = Estimator(workers)(space.setup, space.baseline)
    pixels = 64 * 64 * 3 * 2 * 14 * 14 * 2
    assert estimate.made_of["activations"] > pixels
    deep = {"text_config": model["text_config"] | {"num_hidden_layers": 48}, "vision_config": {"depth": 24}}
    small, _, miniature = miniature_of(space.setup.model_copy(update={"model": model | deep}), space.baseline)
    depths = small.model["text_config"]["num_hidden_layers"], small.model["vision_config"]["depth"]
    assert (miniature.scale, depths) == (12, (4, 2))


@pytest.mark.parametrize(("model", "stage", "options"), [(WHISPER, 2, {"generate": 4}), (QWEN, 2, {"generate": 4})])
def test_the_dry_run_equals_real_ranks(bench, model, stage, options):
    knobs = {"zero_stage": stage, "reduce_bucket_size": 4096}
    space = bench.space(knobs, model=model, global_batch=2, **options)
    estimate = Estimator(bench.workers)(space.setup, space.baseline)
    bench.start(build_trial(space.setup, space.baseline, bench.SHORT))
    assert estimate.peak_bytes == pytest.approx(bench.finish().peak_bytes, rel=0.01)


@pytest.mark.parametrize(("model", "knobs"), [(ENCODER, {}), (LLAVA, {"loss_kernel": "chunked", "tiled_mlp": True})])
def test_a_check_learns_the_same_under_two_configs(bench, model, knobs):
    def check(knobs):
        space = bench.space(knobs | {"reduce_bucket_size": 4096}, **TINY_JOB | {"model": model})
        bench.start(build_trial(space.setup, space.baseline, TrialLength(least_timed=1, most_timed=1), "check"))
        return bench.finish()

    plain, other = check({"zero_stage": 1, "micro_batch": 1}), check({"zero_stage": 2, "micro_batch": 2} | knobs)
    assert plain.losses[-1] < plain.losses[0]
    assert other.losses == pytest.approx(plain.losses, rel=1e-4)
    assert other.gradient_norms == pytest.approx(plain.gradient_norms, rel=1e-3)
