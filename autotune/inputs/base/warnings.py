"""The keys of a base config that do not do what their writer thinks."""

from collections.abc import Iterator

from autotune.inputs.base.base_config import FILLED_KEYS
from autotune.knobs.families.offload import OFFLOAD_OPTIMIZER, OFFLOAD_PARAM
from autotune.knobs.families.zero import ALLGATHER_BUCKET_SIZE
from autotune.spec.data import Config, flatten, get_key
from autotune.spec.deepspeed_keys import LENIENT, REMOVED, STRICT, ZERO, hint
from autotune.spec.optimizer_config import CLIENT_OPTIMIZER

Finding = tuple[str, str]  # a dotted key, and what to say of it

_REMARKS = ("_", "#", "//", "$", "comment")  # JSON has no comments, so people write them as keys
_STAGE_3_ONLY = ("stage3_", "sub_group_size")
_ALLGATHER_DEFAULTS = {"allgather_bucket_size": ALLGATHER_BUCKET_SIZE.default, "allgather_partitions": True}
# In any other section, "auto" may be a value of DeepSpeed's own.
_SECTIONS_WITHOUT_AUTO = (*STRICT, "optimizer.", "scheduler.", "aio.")
_FORMER_NAMES = {"aio.thread_count": "Its name is now intra_op_parallelism."}


def findings(given: Config, config: Config) -> Iterator[Finding]:
    """Gives the keys that deserve a warning. `config` is `given`, normalized."""
    for key in REMOVED:
        if get_key(given, key) is not None and get_key(config, key) is None:
            yield key, "the newest DeepSpeed refuses this key. It is switched off here, so it is left out."
    yield from _unknown_keys(config)
    yield from _unfilled(config)
    yield from _idle_in_this_stage(config)
    yield from _idle_in_every_stage(config.get(ZERO, {}))
    if config.get("activation_checkpointing"):
        yield (
            "activation_checkpointing",
            "does nothing unless the model calls deepspeed.checkpointing, and Hugging Face models do not. "
            "The checkpointing knob is what switches it on.",
        )


def _unknown_keys(config: Config) -> Iterator[Finding]:
    for section, known in LENIENT.items():
        content = config.get(section, {}) if section else config
        for name in content:
            if name in known or name in (CLIENT_OPTIMIZER, *REMOVED) or name.lower().startswith(_REMARKS):
                continue
            key = f"{section}.{name}".removeprefix(".")
            advice = _FORMER_NAMES.get(key) or hint(section, name) or ""
            yield key, f"DeepSpeed does not know this key, and ignores it. {advice}".strip()


def _unfilled(config: Config) -> Iterator[Finding]:
    for key, value in flatten(config).items():
        if value != "auto" or key in FILLED_KEYS:
            continue
        if key in LENIENT[""] or key.startswith(_SECTIONS_WITHOUT_AUTO):
            yield key, 'the Trainer does not fill "auto" here, so DeepSpeed\'s default holds.'


def _idle_in_this_stage(config: Config) -> Iterator[Finding]:
    stage = get_key(config, f"{ZERO}.stage", 0)
    if stage < 3:
        yield from _needing_stage_3(config.get(ZERO, {}), stage)
    section = f"{ZERO}.{OFFLOAD_OPTIMIZER.name}"
    device = get_key(config, f"{section}.device")
    if stage == 0 and device in ("cpu", "nvme"):
        yield section, "offloads nothing in stage 0. It needs stage 1, 2 or 3."
    if stage in (1, 2) and device == "nvme":
        yield f"{section}.device", f"stage {stage} takes nvme for cpu. Only stage 3 writes to NVMe."


def _needing_stage_3(zero: Config, stage: int) -> Iterator[Finding]:
    """Gives one finding for all such keys, because configs often carry many."""
    idle = [name for name, value in zero.items() if name.startswith(_STAGE_3_ONLY) and value is not False]
    if get_key(zero, f"{OFFLOAD_PARAM.name}.device") in ("cpu", "nvme"):
        idle.insert(0, OFFLOAD_PARAM.name)
    if not idle:
        return
    first, *others = idle
    text = f"does nothing in stage {stage}, only in stage 3."
    if others:
        verb = "does" if len(others) == 1 else "do"
        text += f" Nor {verb} {', '.join(others)}."
    yield f"{ZERO}.{first}", text


def _idle_in_every_stage(zero: Config) -> Iterator[Finding]:
    for name, default in _ALLGATHER_DEFAULTS.items():
        if zero.get(name, default) not in (default, "auto"):
            yield f"{ZERO}.{name}", "does nothing in the installed DeepSpeed."
    if "cpu_offload_use_pin_memory" in zero:
        yield f"{ZERO}.cpu_offload_use_pin_memory", "does nothing now. Set pin_memory in the offload section."
