"""`--base`: DeepSpeed configs and Accelerate's launch configs, as people write them."""

import json
import re

import pytest
from support import make_space

from autotune import BadInput
from autotune.inputs.base.base_config import filled, stated_precision
from autotune.inputs.base.base_file import MAX_WARNINGS, read_base
from autotune.spec.errors import BadKey

PLAIN = {
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 2e-4, "betas": [0.9, 0.95]}},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu"},
        "stage3_max_live_parameters": 1_000_000_000,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}
WITHOUT_BRACES = """// no braces, no commas, old names
bfloat16: {enabled: "true"}
optimizer: {
  type: AdamW
  params: {lr: "2e-4", betas: ["0.9", .95e0
  ]}
}
zero_optimization: { /* a { in a comment */
\tstage: "3", cpu_offload: true, cpu_offload_param: "false"
\tmax_live_parameters: 1e9  # a comment
\tstage3_gather_fp16_weights_on_model_save: true,
}
"""
AS_YAML = """bf16: {enabled: yes}
optimizer:
  type: AdamW
  params: {lr: 2e-4, betas: [0.9, 0.95]}
zero_optimization:
  stage: 3
  offload_optimizer: {device: cpu}
  stage3_max_live_parameters: 1e9
  gather_16bit_weights_on_model_save: true
"""
LAUNCH = "distributed_type: DEEPSPEED\n"
LINK = LAUNCH + "deepspeed_config:\n  deepspeed_config_file: linked.json\n"


@pytest.fixture
def read(tmp_path):
    def read_text(text, name="ds.json", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_base(str(tmp_path / name))

    return read_text


@pytest.mark.parametrize(
    "text", [json.dumps(PLAIN, indent="\t"), WITHOUT_BRACES, AS_YAML], ids=["json", "hjson", "yaml"]
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_one_config_however_it_is_written_and_saved(read, text, encoding, newline):
    base = read(text.replace("\n", newline), "ds.conf", encoding)
    assert (json.dumps(base.config, sort_keys=True), base.warnings) == (json.dumps(PLAIN, sort_keys=True), [])


def test_zero_as_a_flag_is_stage_1():
    assert read_base({"zero_optimization": True}).config == {"zero_optimization": {"stage": 1}}


def test_names_and_paths_stay_text():
    config = {"tensorboard": {"enabled": True, "job_name": "2024", "output_path": "$HOME"}}
    assert read_base(config).config == config


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{\n"train_batch_size": BATCH_SIZE,\n}', "line 2: train_batch_size: 'BATCH_SIZE' is a template's blank"),
        ('{"zero_optimization": {\n"stage": ${stage}\n}}', "line 2: zero_optimization.stage: '${stage}' is a template"),
        ('{\n"gradient_clipping": "{{ clip }}"}', "line 2: gradient_clipping: '{{ clip }}' is a template's blank"),
        ('{\n{% if half %}\n"fp16": {}\n{% endif %}}', "line 2: '{% if half %}' is a template's blank"),
        ('{"fp16": {\n"enabled": True,\n"loss_scale": 0}}', "line 2: fp16.enabled: JSON spells True as true"),
        ('{"optimizer": {\n"type": AdamW,\n"params": {}}}', "line 2: optimizer.type: 'AdamW,' would be read as one"),
        ("{\n\u201cfp16\u201d: {}}", "line 2: \u201c is a typographic quote"),
        (
            '{\n "optimizer": {\n  "type": "Adam",\n "fp16": {}\n}',
            "line 2: optimizer: its '{' is never closed. Add '}' before line 4",
        ),
        ('{"fp16": {}},\n"bf16": {}}', "line 2: stands after the closing '}'"),
        ('{"fp16": {\n"enabled": true,\n"enabled": false}}', "line 3: 'fp16.enabled' is given twice, first on line 2"),
        ('{"zero_optimization": {\n"overlap_com": true}}', "line 2: zero_optimization.overlap_com: DeepSpeed refuses"),
        ('{"zero_optimization": {\n"gradient_clipping": 1}}', "It belongs at the top level"),
        (
            '{"zero_optimization": {\n"max_live_parameters": 0.5}}',
            "line 2: zero_optimization.stage3_max_live_parameters",
        ),
        (
            '{"zero_optimization": {"offload_optimizer": {"device": "nvme"},\n"cpu_offload": true}}',
            "line 2: zero_optimization.cpu_offload: is another name",
        ),
        ('{"zero_optimization": {\n"stage": "auto"}}', "line 2: zero_optimization.stage"),
        ('{"bf16": {"enabled": true},\n"fp16": {"enabled": "true"}}', "line 2: fp16.enabled: is true, and so is bf16"),
        ('{\n"gradient_clipping": "1,5"}', "line 2: gradient_clipping: '1,5' is not a number"),
        ('{\n"fp16": true}', "line 2: fp16: must be an object"),
        ('{"model_type": "llama", "hidden_size": 64}', "has none of the keys of a DeepSpeed or an Accelerate config"),
        ('{"bf16": true,\n"deepspeed": "ds_z3.json"}', "line 2: deepspeed: this is a training framework's config"),
        ('{\n"optimizer": {"params": {"lr": 1}}}', "line 2: optimizer: has no type"),
        ("// nothing\n", "is empty"),
    ],
)
def test_a_broken_config_is_refused_with_its_line_and_cause(read, text, complaint):
    with pytest.raises(BadInput, match=f"ds.json.*{re.escape(complaint)}"):
        read(text)


@pytest.mark.parametrize(
    ("config", "warning"),
    [
        ({"gradient_cliping": 1.0}, "gradient_cliping: .*ignores it. Did you mean 'gradient_clipping'"),
        ({"overlap_comm": True}, "overlap_comm: .*It belongs in zero_optimization"),
        ({"optimizer": {"type": "Adam", "parms": {}}}, "optimizer.parms: .*Did you mean 'params'"),
        ({"aio": {"thread_count": 2}}, "aio.thread_count: .*intra_op_parallelism"),
        ({"amp": {"enabled": False, "opt_level": "O2"}}, "amp: .*left out"),
        ({"steps_per_print": "auto"}, "steps_per_print: .*default holds"),
        ({"activation_checkpointing": {"partition_activations": True}}, "activation_checkpointing: does nothing"),
        (
            {"zero_optimization": {"stage": 2, "cpu_offload_param": True, "max_reuse_distance": 0}},
            "offload_param: does nothing in stage 2.*Nor does stage3_max_reuse_distance",
        ),
        ({"zero_optimization": {"stage": 0, "cpu_offload": True}}, "offloads nothing in stage 0"),
        ({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "nvme"}}}, "takes nvme for cpu"),
        ({"zero_optimization": {"stage": 2, "allgather_bucket_size": 2e8}}, "allgather_bucket_size: does nothing"),
    ],
)
def test_a_key_that_does_nothing_gets_one_warning(read, config, warning):
    (said,) = read(json.dumps({"train_batch_size": 4} | config, indent=1)).warnings
    assert re.search(rf"ds.json, line \d+: .*{warning}", said)


def test_remarks_and_switched_off_keys_get_no_warning():
    zero = {"stage": 2, "offload_param": {"device": "none"}, "allgather_bucket_size": 5e8, "reduce_bucket_size": "auto"}
    assert read_base({"_comment": "mine", "zero_optimization": zero, "pipeline": {"stages": "auto"}}).warnings == []


def test_only_the_first_warnings_are_shown():
    def warnings_for(count):
        return read_base({"train_batch_size": 4} | {f"unknown_{number}": 1 for number in range(count)}).warnings

    assert len(warnings_for(MAX_WARNINGS)) == MAX_WARNINGS
    assert warnings_for(MAX_WARNINGS + 5)[MAX_WARNINGS:] == [
        "base: has more keys that do nothing. Remove those above to see them."
    ]


def test_warnings_reach_the_notes_and_what_cannot_run_stays_out():
    setup = make_space(base={"gradient_cliping": 1, "sparse_gradients": False, "steps_per_print": "auto"}).setup
    assert setup.base == {"gradient_cliping": 1}
    assert sum(note.startswith("base: ") for note in setup.notes) == 3


def test_accelerates_inline_settings(read):
    text = LAUNCH + "mixed_precision: no\nnum_processes: 8\ndeepspeed_config:\n  zero_stage: '3'\n  zero_stag: 1\n"
    base = read(text + "  offload_param_device: nvme\n  offload_param_nvme_path: /fast\n", "default_config")
    assert base.config["zero_optimization"]["stage"] == 3
    assert base.config["zero_optimization"]["offload_param"] == {"device": "nvme", "nvme_path": "/fast"}
    assert stated_precision(base.config) == "fp32"
    assert re.search("line 3: num_processes: .*--gpus 8.*line 6: .*Did you mean 'zero_stage'", " ".join(base.warnings))


def test_accelerates_link_is_followed_and_errors_name_the_linked_file(read, tmp_path):
    (tmp_path / "linked.json").write_text('{"bf16": {"enabled": "auto"},\n"zero_optimization": {"stage": 1}}')
    base = read(LINK + "mixed_precision: bf16\n", "launch.yaml")
    assert (stated_precision(base.config), base.config["gradient_accumulation_steps"]) == ("bf16", 1)
    assert "Accelerate refuses it together with mixed_precision" in base.warnings[0]
    assert "linked.json, line 2: zero_optimization.stage" in str(base.blamed(BadKey("zero_optimization.stage", "no.")))
    assert str(base.blamed(BadInput("zero_optimization.stage: no."))).endswith(
        "linked.json: zero_optimization.stage: no."
    )
    with pytest.raises(BadInput, match=r"launch.yaml, line 4: .*disagrees with .*linked.json, line 2"):
        read(LINK + "  zero_stage: 3\n", "launch.yaml")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("num_processes: 2\ndistributed_type: FSDP\n", "line 2: distributed_type: is FSDP.*leave --base out"),
        (LINK, "line 3: .*'linked.json' is neither in the working folder nor beside"),
        (LINK.replace("linked.json", "launch.yaml"), "line 3: .*another Accelerate config"),
        (LAUNCH + "mixed_precision: bf61\n", "line 2: mixed_precision: .*'bf16'"),
        (LAUNCH + "deepspeed_config:\n  zero_stage: 4\n", "line 3: zero_optimization.stage: .*nearest is 3"),
    ],
)
def test_a_launch_config_that_cannot_be_used(read, text, complaint):
    with pytest.raises(BadInput, match=f"launch.yaml, {complaint}"):
        read(text, "launch.yaml")


def test_filling_leaves_no_auto_and_does_not_touch_its_input():
    given = {"zero_optimization": {"offload_param": {"buffer_size": "auto"}}, "gradient_clipping": "auto"}
    config, assumed = filled(given, 64, "fp32")
    assert config == {"zero_optimization": {"offload_param": {}}, "gradient_clipping": 1.0}
    assert (assumed, given["gradient_clipping"]) == ({"gradient_clipping": 1.0}, "auto")
