"""`export`: training from what it writes, and what it says where a framework falls short."""

import ast
import importlib.util
import json
import re
import subprocess

import pytest
import yaml
from in_worker import in_worker
from support import CPU, GPU, TINY, TINY_FACTS, autotune, finished_run, make_space

from autotune import BadInput, load
from autotune.export.frameworks import FRAMEWORKS
from autotune.export.recipes import DEFAULT_LORA_TARGETS
from autotune.knobs.kinds import FlagKnob
from autotune.knobs.registry import KNOBS
from autotune.spec.errors import RunFailed
from autotune.spec.outcome import Outcome
from autotune.spec.task import Modelled
from autotune.spec.workload import Launch, Lora, Script, Survey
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


class Frozen(FlagKnob):
    """A knob that no export has heard of, and that only the user can apply."""

    name = "frozen"
    meaning = "Freezes the embeddings."

    def user_steps(self, candidate, config, setup):
        return ["frozen: freeze the embeddings"]


class FrozenByCode(Frozen):
    def model_code(self, value):
        return ["for part in model.parts:", "    part.freeze()"] if value else []


def cautions_about_a_new_knob(folder, monkeypatch, knob, value):
    """Exports a winner that has the knob for every framework, and gives the cautions that name it."""
    finished_run(folder)
    outcome = Outcome.model_validate_json((folder / "result.json").read_text())
    outcome.best.knobs[knob.name] = value
    RunFolder(folder).save_outcome(outcome)
    monkeypatch.setitem(KNOBS, knob.name, knob)
    cautions = {framework: load(folder).export(framework).cautions for framework in FRAMEWORKS}
    return {framework: [text for text in texts if knob.name in text] for framework, texts in cautions.items()}


def tuned_function(folder, name):
    """Gives the code of a function in tuned.py, without importing torch."""
    module = ast.parse((folder / "tuned.py").read_text())
    [function] = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == name]
    return ast.unparse(function)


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
        "per_device_train_batch_size": 2,
        "disable_gradient_checkpointing": False,
        "use_reentrant_gc": False,
        "use_unsloth_gc": True,
        "flash_attn": "fa2",
        "optim": "adamw_torch_fused",
        "finetuning_type": "lora",
        "lora_rank": 4,
    }
    assert content(axolotl, "axolotl.yaml") == shared | {
        "deepspeed": str(axolotl.folder / "ds_config.json"),
        "micro_batch_size": 2,
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": False},
        "activation_offloading": "hidden_states",
        "attn_implementation": "flash_attention_2",
        "optimizer": "adamw_torch_fused",
        "adapter": "lora",
        "lora_r": 4,
    }
    for exported in (factory, axolotl):
        assert all(words in str(exported) for words in ("cannot checkpoint one layer in 2", "FusedAdam", "measured"))
        assert all(words in str(exported) for words in ("proved up to 32 tokens", "rank 4 on q_proj, v_proj"))


def test_a_recipe_gets_the_targets_that_the_job_named(tmp_path):
    result = finished_run(tmp_path, **LORA, lora_targets="k_proj,o_proj")
    assert content(result.export("llama-factory"), "llama_factory.yaml")["lora_target"] == "k_proj,o_proj"
    assert content(result.export("axolotl"), "axolotl.yaml")["lora_target_modules"] == ["k_proj", "o_proj"]


def of_a_script(lora=None, **survey):
    """Gives the changes that make a setup that of a Trainer script."""
    surveyed = Survey(framework="trainer", ds_config={}, facts=TINY_FACTS, lora=lora, **survey)
    return {"script": Script(launch=Launch(target="train.py", folder="."), survey=surveyed), "lora": lora}


@pytest.mark.parametrize("lora", [None, Lora(rank=4, targets=["q_proj"])], ids=["full", "lora"])
def test_a_recipe_has_no_key_about_a_scripts_data_or_adapters(tmp_path, lora):
    result = finished_run(tmp_path, changes=of_a_script(lora))
    keys = [
        *content(result.export("llama-factory"), "llama_factory.yaml"),
        *content(result.export("axolotl"), "axolotl.yaml"),
    ]
    assert [key for key in keys if re.search("_len|lora|adapter|finetuning", key)] == []


def test_tuned_py_makes_a_scripts_adapters_with_all_their_options(workers, tmp_path):
    options = {"lora_alpha": 64, "lora_dropout": 0.1, "use_rslora": True, "target_modules": ".*0.self_attn.q_proj"}
    lora = Lora.model_validate(in_worker(workers, "exported_training:surveyed_adapters", TINY, {"r": 2, **options}))
    exported = finished_run(tmp_path, changes=of_a_script(lora)).export("deepspeed")
    remade = in_worker(workers, "exported_training:remade_adapters", TINY, str(exported.folder))
    assert (remade, exported.cautions) == ({"rank": 2, "targets": ["q_proj"], "options": options}, [])


def test_adapters_whose_options_are_not_known_are_never_guessed_in_silence(tmp_path):
    for name, options in {"model": LORA, "stored by 0.1.0": {"changes": of_a_script(Lora(rank=4))}}.items():
        for framework in ("deepspeed", "trainer", "accelerate", "lightning"):
            assert "Add your lora_alpha" in str(finished_run(tmp_path / name, **options).export(framework))


def test_a_scripts_own_optimizer_is_not_made_anew(tmp_path):
    exported = finished_run(tmp_path, changes=of_a_script(pinned={"optimizer": "its own"})).export("deepspeed")
    assert "tuned.initialize(model, YOUR_OPTIMIZER)" in str(exported)
    assert "make_optimizer" not in (exported.folder / "tuned.py").read_text()


def test_a_tuned_size_does_not_go_back_to_auto(tmp_path):
    changes = {"assumed_keys": ["zero_optimization.reduce_bucket_size", "gradient_clipping"]}
    result = finished_run(tmp_path, {"reduce_bucket_size": 1234}, base=AUTO, changes=changes)
    config = content(result.export("trainer"), "ds_config.json")
    assert (config["zero_optimization"]["reduce_bucket_size"], config["gradient_clipping"]) == (1234, "auto")


def test_the_default_lora_targets_are_pefts(workers):
    theirs = in_worker(workers, "exported_training:default_lora_targets", list(DEFAULT_LORA_TARGETS))
    assert theirs == DEFAULT_LORA_TARGETS


def test_the_users_text_stays_text_in_the_command(tmp_path):
    setting = "a b; echo $HOME"
    exported = finished_run(tmp_path / "it's $(mine)", environment={"PYTORCH_ALLOC_CONF": setting}).export("deepspeed")
    script = f"unset PYTHONPATH; torchrun() {{ printenv PYTORCH_ALLOC_CONF PYTHONPATH; }}; {exported.command}"
    assert subprocess.check_output(["bash", "-c", script], text=True).splitlines() == [setting, str(exported.folder)]


def test_the_users_text_stays_text_in_tuned_py(tmp_path):
    targets = ["it's", 'a "quote"', "{{ braces }}", "two\nlines", "<b>"]
    exported = finished_run(tmp_path, changes={"lora": Lora(rank=4, targets=targets)}).export("deepspeed")
    [lora] = re.findall(r"^LORA = (.*)  #", (exported.folder / "tuned.py").read_text(), re.MULTILINE)
    assert ast.literal_eval(lora) == {"r": 4, "target_modules": targets}


def test_a_new_knobs_code_is_in_tuned_py_and_a_recipe_says_that_it_lacks_it(tmp_path, monkeypatch):
    cautions = cautions_about_a_new_knob(tmp_path, monkeypatch, FrozenByCode(), True)
    for framework in ("deepspeed", "trainer", "accelerate", "lightning"):
        code = tuned_function(tmp_path / "export" / framework, "prepare_model")
        assert code.endswith("    for part in model.parts:\n        part.freeze()\n    return model.train()")
    assert cautions["deepspeed"] == cautions["accelerate"] == cautions["lightning"] == []
    [caution] = cautions["trainer"]
    assert caution.startswith("No Trainer argument sets attention (eager), frozen (true).")
    for framework in ("llama-factory", "axolotl"):
        [caution] = cautions[framework]
        assert "frozen=true" in caution
        assert "may run out of memory" in caution


def test_a_new_knob_without_code_gets_a_caution_in_every_export(tmp_path, monkeypatch):
    cautions = cautions_about_a_new_knob(tmp_path, monkeypatch, Frozen(), True)
    for framework in FRAMEWORKS:
        [caution] = cautions[framework]
        assert "frozen=true" in caution
        assert "freeze the embeddings" in caution


@pytest.mark.parametrize(("key", "value"), [(None, False), ("frozen", True)], ids=["at its default", "in the config"])
def test_a_new_knob_that_needs_nothing_of_the_user_gets_no_caution(tmp_path, monkeypatch, key, value):
    knob = Frozen()
    knob.key = key
    cautions = cautions_about_a_new_knob(tmp_path, monkeypatch, knob, value)
    assert cautions == {framework: [] for framework in FRAMEWORKS}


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


def test_tuned_py_dequantizes_and_trains_the_head_as_the_trials_did(tmp_path):
    facts = TINY_FACTS.model_copy(update={"lora_heads": ["classifier"]})
    changes = {"facts": facts, "modelled": Modelled(dequantized_from="mxfp4")}
    exported = finished_run(tmp_path, changes=changes, lora_rank=4).export("trainer")
    text = (exported.folder / "tuned.py").read_text()
    ast.parse(text)
    assert "transformers.Mxfp4Config(dequantize=True)" in text
    assert "'task_type': None, 'modules_to_save': ['classifier']" in text
    assert "load the weights dequantized" in " ".join(exported.cautions)
