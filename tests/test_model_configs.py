"""What a model's folder may hold: code of its own, another library's format, or keys that have no effect."""

import json
from pathlib import Path

import pytest
from support import SHALLOW, TINY

import autotune
from autotune import BadInput
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import parse_job
from autotune.inputs.model_config import read_model_config
from autotune.inputs.transport import pack_job
from autotune.service.admission import Admission, Forbidden
from autotune.spec.task import Task
from autotune.training.models.config import describe_config, read_config

AUTO_MAP = {
    "AutoConfig": "configuration_own.OwnConfig",
    "AutoModel": "modeling_own.OwnModel",
    "AutoModelForCausalLM": "modeling_own.OwnForCausalLM",
}
OWN = {"model_type": "qwen", "architectures": ["OwnForCausalLM"], "auto_map": AUTO_MAP, "hidden_size": 16, "wide": 24}
OWN_PARAMETERS = 32 * 16 + 2 * 2 * 16 * 24 + 16 * 32
FILES = {
    "configuration_own.py": """
from transformers import PretrainedConfig

class OwnConfig(PretrainedConfig):
    model_type = "qwen"

    def __init__(self, vocab_size=32, hidden_size=8, num_hidden_layers=2, **options):
        self.vocab_size, self.hidden_size, self.num_hidden_layers = vocab_size, hidden_size, num_hidden_layers
        super().__init__(**options)
""",
    "blocks.py": """
from torch import nn

def block(config):
    sizes = (config.hidden_size, config.wide)
    return nn.Sequential(nn.Linear(*sizes, bias=False), nn.GELU(), nn.Linear(*reversed(sizes), bias=False))
""",
    "modeling_own.py": """
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from .blocks import block
from .configuration_own import OwnConfig

class OwnModel(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(block(config) for _ in range(config.num_hidden_layers))

class OwnForCausalLM(OwnModel):
    def __init__(self, config):
        super().__init__(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids, labels=None, **options):
        hidden = self.embed_tokens(input_ids)
        for layer in self.layers:
            hidden = hidden + layer(hidden)
        logits = self.lm_head(hidden)
        return CausalLMOutput(nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits)
""",
}
JOB = {"gpu": "A100-80GB", "gpus": 2, "seq_len": 16}
TRUSTED = {"model": "own", "trust_remote_code": True}


@pytest.fixture
def own(tmp_path, monkeypatch):
    """The folder `own`, of a model with its own code."""
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "own"
    folder.mkdir()
    for name, text in (FILES | {"config.json": json.dumps(OWN)}).items():
        (folder / name).write_text(text)
    return folder


def start_with(path, line):
    path.write_text(f"{line}\n{path.read_text()}")


def test_own_code_is_dry_run(own, warm):
    answer = autotune.estimate(**JOB | TRUSTED)
    assert (answer.parameters, answer.setup.modelled.model_class) == (OWN_PARAMETERS, "OwnForCausalLM")
    assert "the model's own code" in answer.setup.modelled.assumed
    assert not answer.setup.modelled.notes


def test_own_code_trains(own, bench):
    assert bench.run(model=str(own), trust_remote_code=True).status == "ok"


def test_no_code_runs_without_the_option(own, warm):
    start_with(own / "configuration_own.py", f"open({str(own / 'ran')!r}, 'w')")
    with pytest.raises(BadInput, match=r"'qwen' needs its own code.*--trust-remote-code"):
        autotune.estimate(**JOB, model="own")
    (own / "config.json").write_text(json.dumps(SHALLOW | {"auto_map": AUTO_MAP}))
    modelled = autotune.estimate(**JOB, model="own").setup.modelled
    assert modelled.model_class == "LlamaForCausalLM"
    assert "--trust-remote-code takes its own" in " ".join(modelled.notes)
    assert not (own / "ran").exists()


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (None, "has no modeling_own.py"),
        ("import no_such_kernels", "modeling_own.py fails to import.*no_such_kernels.*--python.*-- COMMAND"),
        ("import transformers; transformers.BertModel.from_pretrained('tower')", "the weights of 'tower'"),
    ],
)
def test_code_that_cannot_run_gives_its_reason(own, warm, line, reason):
    if line:
        start_with(own / "modeling_own.py", line)
    else:
        (own / "modeling_own.py").unlink()
    with pytest.raises(BadInput, match=reason):
        autotune.estimate(**JOB | TRUSTED)


def test_a_config_alone_finds_only_code_whose_place_it_names(own, warm):
    with pytest.raises(BadInput, match="Give the model's folder"):
        autotune.estimate(**JOB, model=OWN, trust_remote_code=True)
    elsewhere = {name: f"{own}--{reference}" for name, reference in AUTO_MAP.items()}
    answer = autotune.estimate(**JOB, model=OWN | {"auto_map": elsewhere}, trust_remote_code=True)
    assert answer.parameters == OWN_PARAMETERS


def test_the_code_and_what_it_imports_make_the_job(own):
    first = Inputs.read(parse_job(TRUSTED)).folder()
    (own / "train.py").write_text("pass")
    assert Inputs.read(parse_job(TRUSTED)).folder() == first
    start_with(own / "blocks.py", "WIDER = 2")
    assert Inputs.read(parse_job(TRUSTED)).folder() != first


def test_a_service_must_allow_the_code_and_have_the_same(own):
    sent = pack_job(Inputs.read(parse_job(TRUSTED)))
    for content in (sent, {"model": "own", "Trust-Remote-Code": "yes"}):
        with pytest.raises(Forbidden, match="--allow-code"):
            Admission().job(content)
    assert Admission(allow_code=True).job(sent) == ("own", sent)
    start_with(own / "blocks.py", "WIDER = 2")
    with pytest.raises(BadInput, match="differs from yours"):
        Admission(allow_code=True).job(sent)
    own.rename("moved")
    with pytest.raises(BadInput, match="is not in the service's files folder"):
        Admission(allow_code=True).job(sent)


ADAPTER = {"peft_type": "LORA", "base_model_name_or_path": "some/base", "r": 16, "target_modules": ["v", "q"]}


@pytest.mark.parametrize(
    ("file", "content", "route"),
    [
        ("config.json", {"_class_name": "UNet2DModel"}, "diffusers model.*-- COMMAND"),
        ("model_index.json", {"_diffusers_version": "0.30.0"}, "diffusers model.*-- COMMAND"),
        ("config.json", {"architecture": "resnet18", "pretrained_cfg": {}}, "timm model.*-- COMMAND"),
        ("adapter_config.json", ADAPTER, "--model some/base --lora-rank 16 --lora-targets q,v"),
        ("params.json", {"dim": 4096}, "transformers version"),
        ("model-q4.gguf", {}, "GGUF.*the model that it was made from"),
        ("0_Transformer/config.json", TINY, "a folder that holds one: .*0_Transformer"),
    ],
)
def test_another_format_is_named_with_its_route(tmp_path, file, content, route):
    path = Path(tmp_path, file)
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))
    with pytest.raises(BadInput, match=route) as refused:
        read_model_config(str(tmp_path))
    assert "llama" not in str(refused.value)


@pytest.mark.parametrize(
    ("model", "meant"),
    [
        ({"model_type": "Qwen2-MoE"}, "qwen2_moe"),
        ({"model_type": "mistal", "architectures": ["MistralForCausalLM"]}, "mistral"),
        ({"model_type": "mistal", "architectures": ["MistalForCausalLM"]}, None),
        ({"model_type": "qwen"}, None),
        ({"model_type": "gemma99"}, None),
    ],
)
def test_only_a_slip_is_given_another_model_type(model, meant):
    with pytest.raises(BadInput, match=f"Did you mean '{meant}'" if meant else "--python.*--trust-remote-code"):
        read_config(model, Task())


@pytest.mark.parametrize(
    ("model", "fix"),
    [
        ({"model_type": "llama", "num_layers": 4}, "num_layers: .*num_hidden_layers: 32"),
        ({"model_type": "llama", "n_layer": 4, "transformers_version": "4.40.0"}, "Write num_hidden_layers"),
        (TINY | {"tie_word_embedding": True}, "Write tie_word_embeddings"),
        (TINY | {"num_kv_heads": 2}, "Write num_key_value_heads"),
        ({"model_type": "gemma3", "num_hidden_layers": 2}, "Write text_config.num_hidden_layers"),
        ({"model_type": "llava", "hidden_size": 5120, "transformers_version": "4.31.0"}, "Write text_config.hidden_s"),
        ({"model_type": "llava", "text_config": {"hiden_size": 64}}, "Write text_config.hidden_size"),
        ({"model_type": "qwen2_5_vl", "vision_config": {"num_layers": 2}}, "vision_config.num_layers: .*: 32"),
    ],
)
def test_a_key_that_was_meant_for_an_absent_field_is_refused(model, fix):
    with pytest.raises(BadInput, match=fix):
        describe_config(model, Task())
    assert not describe_config(model, None).notes  # a run of the first release


@pytest.mark.parametrize(
    ("model", "ignored"),
    [
        (TINY | {"num_layers": 9, "flavour": "mild"}, "num_layers, flavour"),
        ({"model_type": "llama", "num_layers": 32}, "num_layers"),
        (TINY | {"rms_norm_epsilon": 0.1, "transformers_version": "4.30.0"}, "rms_norm_epsilon"),
        ({"model_type": "llava", "text_config": TINY, "hidden_size": 9, "transformers_version": "4.40"}, "hidden_size"),
        ({"model_type": "llava", "vision_config": {"flavour": 1}}, "vision_config.flavour"),
        (TINY | {"rope_theta": 5e5, "rope_scaling": None, "torch_dtype": "float16", "_name_or_path": "a"}, None),
        (TINY | {"model_type": "qwen2", "head_dim": 8, "unsloth_fixed": True}, None),  # read, though it is no field
        ({"model_type": "gpt2", "num_hidden_layers": 2, "n_ctx": 1024, "task_specific_params": {}}, None),
        ({"model_type": "qwen2_5_vl", "num_hidden_layers": 2, "vision_token_id": 5}, None),  # as it is published
    ],
)
def test_any_other_key_without_effect_is_one_note(model, ignored):
    notes = describe_config(model, Task()).notes
    assert [note.partition(": ")[2] for note in notes] == ([f"{ignored}."] if ignored else [])


def test_a_head_that_the_auto_map_lacks_is_refused():
    model = TINY | {"architectures": ["LlamaForSequenceClassification"]}
    model["auto_map"] = {"AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    with pytest.raises(BadInput, match="no class with the head of LlamaForSequenceClassification"):
        describe_config(model, Task(code="/nowhere"))
