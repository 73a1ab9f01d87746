"""The keys that say how a model is trained: how they are typed, where they travel, and what they go with."""

import json
import runpy
import warnings

import jsonschema
import pytest
import yaml
from in_worker import in_worker
from support import TINY, finished_run, make_space

import autotune
from autotune import BadInput
from autotune.export.frameworks import FRAMEWORKS
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import job_content, parse_job, read_job
from autotune.inputs.job_schema import job_schema
from autotune.inputs.task import task_of
from autotune.inputs.transport import pack_job, unpack_job
from autotune.knobs.task_steps import task_steps
from autotune.spec.task import Modelled, Task
from autotune.tuning.warm_start import earlier_trials, read_warm_start

ALL_SET = {
    "objective": "dpo",
    "quantize": "4bit",
    "images": 0,
    "image_size": "64x32",
    "freeze": "vision",
    "trust_remote_code": True,
}


@pytest.mark.parametrize(
    ("key", "spellings", "value"),
    [
        ("objective", ["dpo", " DPO"], "dpo"),
        ("quantize", [4, "4", "4-bit", "4 Bits", "NF4", "int4"], "4bit"),
        ("quantize", [8, "8BIT", "int8"], "8bit"),
        ("quantize", [False, "none", "Off"], None),
        ("images", [0, "0"], 0),
        ("image_size", ["1024x768", "1024 X 768", "1024\N{MULTIPLICATION SIGN}768 px", [1024, 768]], (1024, 768)),
        ("image_size", [448, "448", "448px", [448], (448, "448")], (448, 448)),
        ("freeze", ["vision,lm_head", ["lm_head", "vision"], ["Vision, lm_head", "vision"]], ["lm_head", "vision"]),
        ("trust_remote_code", [True, "Yes", "on", 1], True),
        ("trust_remote_code", [False, "no", "False"], False),
    ],
)
def test_each_spelling_gives_the_value(key, spellings, value):
    assert [getattr(read_job(None, {key: typed}), key) for typed in spellings] == [value] * len(spellings)


@pytest.mark.parametrize(
    ("key", "typed", "fix"),
    [
        ("objective", "grpo", "-- COMMAND"),
        ("quantize", True, "Write 4bit or 8bit"),
        ("quantize", "2bit", "Write 4bit or 8bit"),
        ("quantize", "GPTQ", "give that checkpoint as the model"),
        ("images", -1, "from 0 up"),
        ("images", "1M", "past the limit"),
        *(("image_size", size, "like 1024x768") for size in ("0x5", "1x2x3", "1,024", "large", [], {}, True, 1.5)),
        ("image_size", "99999x2", "past the limit"),
        ("trust_remote_code", "maybe", "true or false"),
    ],
)
def test_a_bad_value_is_refused_with_the_fix(key, typed, fix):
    with pytest.raises(BadInput, match=f"^{key}: .*{fix}"):
        read_job(None, {key: typed})


def test_the_keys_survive_a_journey_and_fit_the_schema():
    job = parse_job({"model": TINY, "lora_rank": 4, **ALL_SET})
    content = json.loads(json.dumps(job_content(job)))
    jsonschema.validate(content, job_schema())
    assert parse_job(content) == job
    arrived = unpack_job(json.loads(json.dumps(pack_job(Inputs.read(job)))))
    assert task_of(arrived) == Task(objective="dpo", quantize="4bit", images=0, image_size=(64, 32), freeze=["vision"])


def test_each_key_makes_another_job_only_when_it_is_set():
    def folder(**keys):
        return Inputs.read(parse_job({"model": TINY, "lora_rank": 4, **keys})).folder()

    assert folder(objective="SFT", quantize="none", freeze=[], trust_remote_code="no") == folder()
    assert len({folder(), *(folder(**{key: value}) for key, value in ALL_SET.items())}) == len(ALL_SET) + 1


@pytest.mark.parametrize("key", ALL_SET)
def test_a_script_and_a_function_bring_their_own(key):
    for workload, fix in [({"command": ["python", __file__]}, "in the script"), ({"model": print}, "your function")]:
        with pytest.raises(BadInput, match=f"^{key}: .*{fix}"):
            Inputs.read(parse_job(workload | {key: ALL_SET[key]}))


def test_quantized_weights_need_adapters():
    with pytest.raises(BadInput, match=r"^quantize: .*--lora-rank"):
        autotune.estimate(model=TINY, quantize=4)


def test_a_warm_start_from_another_objective_says_so(release, caplog):
    earlier = read_warm_start("runs/finished")
    same = earlier_trials(earlier, earlier.setup.model_copy(update={"task": Task()}))
    assert any(record.estimate for record in same)
    assert not caplog.text
    trials = earlier_trials(earlier, earlier.setup.model_copy(update={"task": Task(objective="dpo")}))
    assert [record.estimate for record in trials] == [None] * len(same)
    assert "differs in objective" in caplog.text


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_export_says_what_was_trained(tmp_path, framework):
    result = finished_run(tmp_path, lora_rank=4, **ALL_SET)
    cautions = " ".join(result.export(framework).cautions)
    assert [words for words in ("DPO", "NF4", "keep vision from training", "64x32") if words not in cautions] == []
    assert task_steps(make_space().setup) == []


@pytest.mark.parametrize(
    ("framework", "file", "keys"),
    [
        ("llama-factory", "llama_factory.yaml", {"stage": "dpo", "quantization_bit": 4, "freeze_vision_tower": True}),
        ("axolotl", "axolotl.yaml", {"rl": "dpo", "load_in_4bit": True, "adapter": "qlora"}),
    ],
)
def test_a_recipe_gets_the_frameworks_own_keys(tmp_path, framework, file, keys):
    exported = finished_run(tmp_path, lora_rank=4, **ALL_SET).export(framework)
    assert yaml.safe_load((exported.folder / file).read_text()).items() >= keys.items()


def loaded_by_tuned_py(folder):
    import transformers

    from autotune.training.user_engine import warn_of_another_model

    config = transformers.LlamaConfig(**TINY)
    transformers.LlamaForSequenceClassification(config).save_pretrained(folder)
    model = runpy.run_path(f"{folder}/tuned.py")["load_model"](transformers.LlamaForSequenceClassification, folder)
    with warnings.catch_warnings(record=True) as caught:
        warn_of_another_model(model, Task(quantize="4bit"), 1)
        warn_of_another_model(transformers.LlamaModel(config), Task(quantize="4bit", freeze=["vision"]), 1)
    projection = model.base_model.model.model.layers[0].mlp.up_proj
    return [
        type(model).__name__,
        type(projection.weight).__name__,
        len([w for w in caught if "tuned" in str(w.message)]),
    ]


def test_tuned_py_loads_the_class_and_the_format_that_were_tuned(tmp_path, workers):
    changes = {"modelled": Modelled(model_class="LlamaForSequenceClassification")}
    exported = finished_run(tmp_path, {"zero_stage": 2}, changes=changes, lora_rank=4, quantize=4).export("trainer")
    assert "load_model(LlamaForSequenceClassification, " in str(exported)
    found = in_worker(workers, "test_task_keys:loaded_by_tuned_py", str(exported.folder))
    assert found == ["PeftModelForSequenceClassification", "Params4bit", 2]
