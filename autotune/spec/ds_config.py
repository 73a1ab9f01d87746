"""From a DeepSpeed config to knobs, and from knobs to a DeepSpeed config."""

import copy

from autotune.spec.data import Candidate, Config, get_key, set_key
from autotune.spec.knobs import KNOBS, OFFLOADS, in_elements
from autotune.spec.optimizer_block import choose_optimizer, optimizer_is_a_knob, optimizer_of
from autotune.spec.setup import Setup


def knobs_of_base(setup: Setup) -> Candidate:
    """The base config's value for every knob, whether or not it applies."""
    values: Candidate = {}
    for knob in KNOBS.values():
        value = get_key(setup.base, knob.key, knob.default) if knob.key else knob.default
        if value is not None:
            values[knob.name] = in_elements(value, setup)
    values.setdefault("overlap_comm", values["zero_stage"] == 3)
    if setup.facts.attentions:
        values["attention"] = setup.facts.attentions[0]
    if optimizer_is_a_knob(setup.base):
        values["optimizer"] = optimizer_of(setup.base)
    return {name: value for name, value in values.items() if name not in setup.absent_knobs}


def build_config(setup: Setup, candidate: Candidate) -> Config:
    """The base config with the candidate's knobs in it, ready for `deepspeed.initialize`."""
    config = copy.deepcopy(setup.base)
    for name, value in candidate.items():
        if (key := KNOBS[name].key) and name not in OFFLOADS:
            set_key(config, key, value)
    config["train_batch_size"] = setup.global_batch
    config["gradient_accumulation_steps"] = setup.device_batch // int(candidate["micro_batch"])
    zero = config["zero_optimization"]
    for name in OFFLOADS:
        # One left on under a stage that ignores it would still change the optimizer that DeepSpeed picks.
        device = candidate.get(name, "none")
        if device != "none" or zero.get(name):
            set_key(zero, f"{name}.device", device)
        if device == "nvme":
            set_key(zero, f"{name}.nvme_path", setup.nvme_path)
    if candidate["zero_stage"] == 3:
        _prepare_stage_3(zero, setup)
    elif zero.get("offload_optimizer"):
        zero["offload_optimizer"].pop("ratio", None)  # DeepSpeed refuses partial offload in lower stages
    if "optimizer" in candidate:
        choose_optimizer(config, candidate, setup)
    return config


def _prepare_stage_3(zero: Config, setup: Setup) -> None:
    if get_key(setup.base, "zero_optimization.stage") != 3:
        zero["stage3_gather_16bit_weights_on_model_save"] = True  # or saving writes no loadable weights
    if setup.facts.expert_blocks and "leaf_module" not in zero:
        # Ranks that route to different experts would gather different parameters, and hang.
        zero["leaf_module"] = {"classes": setup.facts.expert_blocks}
