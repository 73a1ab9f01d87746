"""DeepCompile, flash attention 3 and expandable segments, as far as they can be shown without a GPU."""

import json
import os

import pytest
from in_worker import in_worker
from support import CPU, GPU, TINY, TINY_FACTS, finished_run, make_space

from autotune.knobs.build import build_config
from autotune.knobs.steps import outside_config
from autotune.launch.knob_variables import variables_of_knobs
from autotune.predict.parts import PARTS
from autotune.search.advisor import Advisor
from autotune.search.budget import Budget
from autotune.search.loop import Search
from autotune.search.trials import Trials
from autotune.spec.errors import BadInput
from autotune.spec.estimate import Estimate, Work
from autotune.spec.record import Record
from autotune.spec.units import GIB

HOPPER = GPU.model_copy(update={"capability": 9.0, "has_flash_attention_3": True, "free_bytes": 80 * GIB})
EXPANDABLE = "expandable_segments"
VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
WITH_DEEPCOMPILE = {"zero_optimization": {"stage": 3}, "compile": {"deepcompile": True}}


class Machine:
    """Stands in for a GPU and its dry runs. A micro batch of n takes n GiB, and is the faster the larger it is."""

    slots = free_cores = 1

    def __init__(self, usable, usable_when_expandable):
        self._usable = {False: usable, True: usable_when_expandable}
        self.dry_run_knobs = []

    def estimate(self, setup, knobs):
        self.dry_run_knobs.append(knobs)
        size = knobs["micro_batch"] * GIB
        return Estimate(
            knobs=knobs,
            peak_bytes=size,
            peak_phase="backward",
            phase_peak_bytes={"backward": size},
            made_of={"activations": size},
            host_peak_bytes=0,
            work=Work(operations=knobs["micro_batch"], collectives=knobs["zero_stage"]),
            predicted_seconds=dict.fromkeys(PARTS, 1 / self._speed(knobs)),
        )

    def start(self, number, trial):
        size = trial.micro_batch * GIB
        fields = {"status": "oom"}
        if size <= self._usable[trial.knobs.get(EXPANDABLE, False)]:
            fields = {"status": "ok", "tokens_per_s": self._speed(trial.knobs) * trial.tokens_per_update}
        self._record = Record(number=number, peak_bytes=size, **fields, **trial.record_fields())

    def wait(self, seconds):
        return self._record

    def cancel(self):
        return []

    def skip(self, trial, record):
        pass

    def search(self, knobs, records=(), trials=None):
        """Gives the records of the trials that were launched."""
        space = make_space(HOPPER, space={"knobs": knobs}, global_batch=32, memory="12GiB", baseline={"micro_batch": 1})
        records = list(records)
        ledger = Trials(self, Budget(trials, None, lambda: 0), records, lambda record: None)
        Search(Advisor(space, self.estimate, lambda: 1), ledger).run()
        return [record for record in records if record.launched]

    def _speed(self, knobs):
        return knobs["micro_batch"] * (2 if knobs["zero_stage"] == 0 else 1)


def fastest(records):
    return max(records, key=lambda record: record.speed).knobs


def again(records):
    return [(record.knobs["micro_batch"], record.status) for record in records if record.knobs.get(EXPANDABLE)]


@pytest.mark.parametrize("name", ["default", "low_memory", "quick", "zero3"])
def test_a_released_space_has_no_new_value(name):
    values = make_space(HOPPER, space=name, precision="bf16").values
    assert "deepcompile" not in values["compile"]
    assert "flash_attention_3" not in values["attention"]
    assert not {EXPANDABLE, "liger_layers", "loss_kernel"} & set(values)


def test_wide_has_the_new_values_where_they_run_and_is_silent_elsewhere():
    values = make_space(HOPPER, space="wide", precision="bf16").values
    assert values["compile"] == [False, True, "deepcompile"]
    assert "flash_attention_3" in values["attention"]
    on_cpu = make_space(CPU, space="wide")
    assert on_cpu.values["compile"] == [False, True]
    assert EXPANDABLE not in on_cpu.values
    assert not [note for note in on_cpu.notes if "compile" in note.text or "flash" in note.text]
    ampere = HOPPER.model_copy(update={"capability": 8.0})
    assert "flash_attention_3" not in make_space(ampere, space="wide", precision="bf16").values["attention"]


@pytest.mark.parametrize(
    ("hardware", "options", "words"),
    [
        (CPU, {"set": {"compile": "deepcompile"}}, "needs a GPU"),
        (GPU.model_copy(update={"can_build_device_ops": False}), {"set": {"compile": "DeepCompile"}}, "CUDA toolkit"),
        (GPU, {"set": {"attention": "flash_attention_3"}, "precision": "bf16"}, "flash-attn-3.*Use sdpa"),
        (HOPPER, {"set": {"attention": "flash_attention_3"}}, "bf16 or fp16"),
        (CPU, {"set": {EXPANDABLE: True}}, "GPU's allocator"),
        (
            GPU.model_copy(update={"allocator_settings": "backend:cudaMallocAsync"}),
            {"set": {EXPANDABLE: True}},
            "Async",
        ),
    ],
)
def test_a_value_that_cannot_run_is_refused_by_name(hardware, options, words):
    with pytest.raises(BadInput, match=words):
        make_space(hardware, **options)


def refusal_of_flash_attention_3(model):
    from autotune.training.model_facts import facts_of
    from autotune.training.models.architecture import model_class_and_config

    model_class, config = model_class_and_config(model)
    return facts_of(model_class._from_config(config)).refusal("attention", "flash_attention_3")


def test_flash_attention_3_is_refused_where_it_would_drop_the_dropout(workers):
    function = "test_gpu_knobs:refusal_of_flash_attention_3"
    assert in_worker(workers, function, TINY) is None
    reason = in_worker(workers, function, TINY | {"attention_dropout": 0.1})
    facts = TINY_FACTS.model_copy(update={"refusals": {"attention=flash_attention_3": reason}})
    with pytest.raises(BadInput, match="no dropout"):
        make_space(HOPPER, facts, set={"attention": "flash_attention_3"}, precision="bf16")


def test_deepcompile_never_meets_offload_or_stage_0():
    space = make_space(GPU, space="wide")
    for others in ({"zero_stage": 0}, {"zero_stage": 3, "offload_optimizer": "cpu"}):
        knobs = space.nearest(others | {"compile": "deepcompile"})
        assert knobs["compile"] is True
        assert "compile" not in build_config(space.setup, knobs)
        assert "DeepCompile" in space.why_not(knobs | {"compile": "deepcompile"})
    pinned = make_space(GPU, space="wide", set={"compile": "deepcompile"})
    assert (pinned.values["zero_stage"], pinned.values["offload_optimizer"]) == ([1, 2, 3], ["none"])
    assert build_config(pinned.setup, pinned.nearest({}))["compile"] == {"deepcompile": True}


def test_a_base_config_keeps_its_deepcompile():
    space = make_space(GPU, base=WITH_DEEPCOMPILE)
    assert space.baseline["compile"] == "deepcompile"
    assert space.values["compile"] == [False, "deepcompile"]
    # Under this base config, a record of 0.1.0 with `true` was DeepCompile's.
    assert space.identity(space.baseline | {"compile": True}) == space.identity(space.baseline)
    on_cpu = make_space(CPU, base=WITH_DEEPCOMPILE)
    assert on_cpu.baseline["compile"] is False
    assert any("without its DeepCompile" in note.text for note in on_cpu.notes)


def test_a_stored_answer_with_deepcompile_opens_and_exports(tmp_path):
    result = finished_run(tmp_path / "run", {"compile": "deepcompile"}, hardware=GPU)
    result.export("deepspeed", tmp_path / "export")
    assert json.loads((tmp_path / "export/ds_config.json").read_text())["compile"] == {"deepcompile": True}
    assert "engine.compile()" in (tmp_path / "export/tuned.py").read_text()


def test_each_way_to_compile_gets_one_trial_on_the_fastest_config_that_allows_it():
    knobs = {"zero_stage": [0, 3], "micro_batch": [1, 2], "compile": ["auto", "deepcompile"]}
    records = Machine(12 * GIB, 12 * GIB).search(knobs, trials=30)
    compiled = [(record.knobs["compile"], record.knobs["zero_stage"]) for record in records if record.knobs["compile"]]
    assert compiled == [(True, 0), ("deepcompile", 3)]


def first_update_of_deepcompiles_second_pass():
    import importlib

    from autotune.training.compat import deepcompile

    deepcompile.optimize_within_the_warm_up()
    handle_is_known = hasattr(importlib.import_module("deepspeed.compile.util"), "dc_handle")
    return importlib.import_module("deepspeed.compile.init_z3").WARMUP, handle_is_known, deepcompile.has_started()


def test_deepcompile_has_what_we_read_and_move(workers):
    assert list(in_worker(workers, "test_gpu_knobs:first_update_of_deepcompiles_second_pass")) == [1, True, False]


SIZES = {"micro_batch": [1, 2, 4, 8, 16], EXPANDABLE: "auto"}


def test_what_should_fit_and_runs_out_is_tried_again_with_expandable_segments():
    machine = Machine(7 * GIB, 10 * GIB)
    records = machine.search(SIZES)
    assert again(records) == [(8, "ok")]
    assert (fastest(records)["micro_batch"], fastest(records)[EXPANDABLE]) == (8, True)
    assert not [knobs for knobs in machine.dry_run_knobs if knobs[EXPANDABLE]]


def test_a_resumed_search_still_tries_again():
    records = Machine(7 * GIB, 10 * GIB).search(SIZES, trials=2)
    assert [record.status for record in records] == ["ok", "oom"]
    assert again(Machine(7 * GIB, 10 * GIB).search(SIZES, records, trials=3)) == [(8, "ok")]


def test_expandable_segments_get_no_trial_that_they_cannot_help():
    assert again(Machine(10 * GIB, 10 * GIB).search(SIZES)) == []
    assert again(Machine(7 * GIB, 7 * GIB).search(SIZES | {"zero_stage": [1, 2]})) == [(8, "oom")]
    assert again(Machine(7 * GIB, 10 * GIB).search({"micro_batch": SIZES["micro_batch"]})) == []


def test_a_user_who_has_expandable_segments_keeps_them():
    space = make_space(GPU.model_copy(update={"allocator_settings": "expandable_segments:True"}), space="wide")
    assert (space.baseline[EXPANDABLE], space.values[EXPANDABLE]) == (True, [True])


@pytest.mark.parametrize(
    ("users", "is_on", "settings"),
    [
        ({}, True, "expandable_segments:True"),
        ({}, False, None),
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:True"}, True, None),
        ({"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}, True, "max_split_size_mb:64,expandable_segments:True"),
        ({VARIABLE: "expandable_segments:True, a:[1:2,>:1]"}, False, "a:[1:2,>:1],expandable_segments:False"),
        ({VARIABLE: "a:1", "PYTORCH_ALLOC_CONF": "expandable_segments:True"}, True, "a:1,expandable_segments:True"),
    ],
)
def test_the_users_other_settings_are_kept(users, is_on, settings):
    assert variables_of_knobs({EXPANDABLE: is_on}, users).get(VARIABLE) == settings


def test_the_step_has_the_users_other_settings():
    space = make_space(GPU.model_copy(update={"allocator_settings": "max_split_size_mb:64"}), set={EXPANDABLE: True})
    steps = outside_config(space.setup, space.nearest({}), {}, {})
    assert f"{EXPANDABLE}: start every rank with {VARIABLE}=max_split_size_mb:64,expandable_segments:True" in steps


def test_ranks_start_with_the_variable(bench):
    trial = bench.trial({"zero_stage": 0})
    bench.start(trial.model_copy(update={"knobs": trial.knobs | {EXPANDABLE: True}}))
    assert bench.finish().environment[VARIABLE] == "expandable_segments:True"


def settings_after_the_patch():
    """A CPU build of torch has the allocator's settings too."""
    from autotune.training.compat import torch_api
    from autotune.training.devices import cuda
    from autotune.training.patches.registry import PATCHES

    torch_api.set_allocator_settings("max_split_size_mb:64")
    before = cuda.expands_segments()
    PATCHES[EXPANDABLE].apply(None, {EXPANDABLE: True})
    return before, cuda.expands_segments(), torch_api.live_allocator_settings(), os.environ[VARIABLE]


def test_a_running_process_gets_expandable_segments(workers):
    settings = "max_split_size_mb:64,expandable_segments:True"
    assert list(in_worker(workers, "test_gpu_knobs:settings_after_the_patch")) == [False, True, settings, settings]
