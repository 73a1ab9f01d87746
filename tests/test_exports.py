"""`export`: training from what it writes, and what it says where a framework falls short."""

import importlib.util
import json
import subprocess

import pytest
import yaml
from in_worker import in_worker
from support import CPU, GPU, TINY, autotune, finished_run, make_space

from autotune import BadInput, load
from autotune.report.export.frameworks import FRAMEWORKS
from autotune.report.export.recipes import DEFAULT_LORA_TARGETS
from autotune.spec.errors import RunFailed
from autotune.spec.outcome import Outcome
from autotune.store.run_folder import RunFolder

RATE = 3e-3
AUTO = {
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"),
    },
    "gradient_clipping": "auto",
}
STATED = {
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "betas": [0.8, 0.9], "eps": 1e-6, "weight_decay": 0.1}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_max_lr": RATE, "warmup_num_steps": 0, "total_num_steps": 4},
    },
    "gradient_clipping": 0.5,
}
LIVE = {
    "stage": 3,
    "batch": [2, 2],
    "updates": 4,
    "dtype": "torch.bfloat16",
    "clipping": 1.0,
    "attention": "eager",
    "checkpointed": [True, False, True, False],
    "adapted": [],
    "optimizer": "AdamW fused",
    "rate": RATE,
    "compiled": False,
    "loaded": True,
    "learned": True,
}
OFFLOADED = {"offload_optimizer": "cpu"}
LORA = {"lora_rank": 4}
ADAPTED = {"adapted": ["q_proj", "v_proj"]}


def content(exported, name):
    return (yaml.safe_load if name.endswith(".yaml") else json.loads)((exported.folder / name).read_text())


def trained(workers, exported, *options):
    # The model counts as compiled, and the minutes that compiling takes are saved.
    environment = {"TORCHDYNAMO_DISABLE": "1"}
    arguments = exported.framework, str(exported.folder), TINY, *options
    return in_worker(workers, "exported_training:train", *arguments, environment=environment)


@pytest.mark.parametrize(
    ("framework", "knobs", "options", "live"),
    [
        ("deepspeed", {"compile": True}, LORA, ADAPTED | {"compiled": True}),
        ("trainer", {"compile": True}, {"base": AUTO}, {"compiled": True}),
        ("trainer", OFFLOADED | {"optimizer": "adafactor"}, LORA, ADAPTED | {"optimizer": "Adafactor"}),
        ("accelerate", {"compile": True}, {"base": AUTO}, {"compiled": True}),
        ("lightning", {"compile": True}, {}, {"compiled": True}),
    ],
    ids=["deepspeed", "trainer", "trainer-adafactor", "accelerate", "lightning"],
)
def test_the_framework_trains_with_what_was_tuned(workers, tmp_path, framework, knobs, options, live):
    exported = finished_run(tmp_path / "it's a run", knobs, **options).export(framework)
    assert trained(workers, exported) == LIVE | live


def test_the_trainer_takes_the_printed_flags_and_a_config_that_states_everything(workers, tmp_path):
    exported = finished_run(tmp_path / "it's a run", {"zero_stage": 1}, base=STATED).export("trainer")
    assert trained(workers, exported, exported.steps[-1]) == LIVE | {"stage": 1, "clipping": 0.5}
    assert any("max_steps is 4" in caution for caution in exported.cautions)


@pytest.mark.skipif(not importlib.util.find_spec("adam_mini"), reason="needs the adam-mini extra")
def test_the_trainer_keeps_an_optimizer_that_it_has_no_name_for(workers, tmp_path):
    hardware = CPU.model_copy(update={"versions": {"adam-mini": "1.0.3"}})
    exported = finished_run(tmp_path, {"optimizer": "adam_mini"}, hardware, base=AUTO).export("trainer")
    assert trained(workers, exported) == LIVE | {"optimizer": "Adam_mini"}


def test_a_model_with_no_attention_and_its_own_optimizer(workers, tmp_path):
    facts = make_space().setup.facts.model_copy(update={"attentions": []})
    result = finished_run(tmp_path, changes={"model": {}, "facts": facts, "absent_knobs": ["attention", "optimizer"]})
    exported = {framework: result.export(framework) for framework in FRAMEWORKS}
    assert "tuned.initialize(model, YOUR_OPTIMIZER)" in str(exported["deepspeed"])
    assert "optim" not in content(exported["trainer"], "training_args.json")
    assert "only Hugging Face" in str(exported["axolotl"])
    checkpointed = in_worker(workers, "exported_training:checkpointed_children", str(exported["deepspeed"].folder))
    assert checkpointed == [True, False, True, False]


def test_assumed_values_are_auto_where_the_framework_fills_them_and_named_elsewhere(tmp_path):
    result = finished_run(tmp_path, base=AUTO)
    for framework in ("trainer", "llama-factory", "axolotl"):
        assert content(result.export(framework), "ds_config.json")["scheduler"] == AUTO["scheduler"]
    assert "optimizer.params.betas=[0.9, 0.999]" in result.export("accelerate").cautions[0]
    for framework in ("deepspeed", "lightning"):
        assert "optimizer.params.lr=5e-05" in result.export(framework).cautions[0]
    stock = finished_run(tmp_path / "stock", base=None).export("trainer")
    assert content(stock, "ds_config.json")["optimizer"]["params"]["lr"] == "auto"
    assert "learning_rate" not in content(stock, "training_args.json")


def test_deepspeeds_cpu_adam_is_swapped_in_once_and_only_where_it_was_tuned(tmp_path):
    result = finished_run(tmp_path, OFFLOADED | {"optimizer": "adamw_cpu"}, GPU)
    trainer, accelerate = result.export("trainer"), result.export("accelerate")
    assert content(trainer, "training_args.json")["optim"] == "adamw_torch"
    assert content(trainer, "ds_config.json")["zero_force_ds_cpu_optimizer"] is True
    assert content(accelerate, "ds_config.json")["zero_force_ds_cpu_optimizer"] is False


def test_llama_factory_and_axolotl_get_their_own_keys_and_hear_what_they_lack(tmp_path):
    knobs = {"offload_activations": True, "attention": "flash_attention_2", "optimizer": "adamw_fused"}
    result = finished_run(tmp_path, knobs, GPU, **LORA)
    factory, axolotl = result.export("llama-factory"), result.export("axolotl")
    shared = {"gradient_accumulation_steps": 2, "torch_compile": False, "bf16": True, "fp16": False, "max_grad_norm": 1}
    assert content(factory, "llama_factory.yaml") == shared | {
        "deepspeed": str(factory.folder / "ds_config.json"),
        "cutoff_len": 32,
        "per_device_train_batch_size": 2,
        "disable_gradient_checkpointing": False,
        "use_reentrant_gc": False,
        "use_unsloth_gc": True,
        "flash_attn": "fa2",
        "optim": "adamw_torch_fused",
        "finetuning_type": "lora",
        "lora_rank": 4,
        "lora_target": "q_proj,v_proj",
    }
    assert content(axolotl, "axolotl.yaml") == shared | {
        "deepspeed": str(axolotl.folder / "ds_config.json"),
        "sequence_len": 32,
        "micro_batch_size": 2,
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": False},
        "activation_offloading": "hidden_states",
        "attn_implementation": "flash_attention_2",
        "optimizer": "adamw_torch_fused",
        "adapter": "lora",
        "lora_r": 4,
        "lora_target_linear": False,
        "lora_target_modules": ["q_proj", "v_proj"],
    }
    for exported in (factory, axolotl):
        assert all(words in str(exported) for words in ("cannot checkpoint one layer in 2", "FusedAdam", "measured"))


def test_the_default_lora_targets_are_pefts(workers):
    theirs = in_worker(workers, "exported_training:default_lora_targets", list(DEFAULT_LORA_TARGETS))
    assert theirs == DEFAULT_LORA_TARGETS


def test_the_users_text_stays_text_in_the_command(tmp_path):
    setting = "a b; echo $HOME"
    exported = finished_run(tmp_path / "it's $(mine)", environment={"PYTORCH_ALLOC_CONF": setting}).export("deepspeed")
    script = f"unset PYTHONPATH; torchrun() {{ printenv PYTORCH_ALLOC_CONF PYTHONPATH; }}; {exported.command}"
    assert subprocess.check_output(["bash", "-c", script], text=True).splitlines() == [setting, str(exported.folder)]


def test_only_an_untouched_export_is_replaced(tmp_path):
    result, out = finished_run(tmp_path / "run"), tmp_path / "out"
    result.export("trainer", out)
    files = result.export("axolotl", out).files
    assert set(out.glob("[!.]*")) == set(files)
    (out / "axolotl.yaml").write_text("mine")
    with pytest.raises(BadInput, match=r"axolotl\.yaml was changed"):
        result.export("axolotl", out)
    (tmp_path / "ds_config.json").write_text("mine")
    with pytest.raises(BadInput, match=r"ds_config\.json is not from an earlier export"):
        result.export("trainer", tmp_path)
    assert (out / "axolotl.yaml").read_text() == (tmp_path / "ds_config.json").read_text() == "mine"
    assert not (tmp_path / "tuned.py").exists()


def test_nothing_is_exported_without_a_best_config(tmp_path):
    RunFolder(tmp_path).save_outcome(Outcome(status="nothing_fits", reason="done"))
    with pytest.raises(RunFailed, match="no config that trained: its status is nothing_fits"):
        load(tmp_path).export("trainer")
    assert not (tmp_path / "export").exists()


def test_the_command(tmp_path):
    finished_run(tmp_path / "run")
    done = autotune("export", "run", "--for", "LLaMA-Factory", "--json", cwd=tmp_path)
    assert (done.status, done.json["folder"]) == (0, str(tmp_path / "run/export/llama-factory"))
    assert "Trainer(model" in autotune("export", "run", "--for", "trainer", "--out", "here", cwd=tmp_path).stdout
    wrong = autotune("export", "run", "--for", "lightening", cwd=tmp_path)
    assert (wrong.status, wrong.stdout, "Did you mean 'lightning'" in wrong.stderr) == (2, "", True)
