"""The one table of knobs. Validation, spaces, configs, reports and the manual are made from it."""

import bisect
import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from autotune.spec.data import Candidate, Value
from autotune.spec.errors import BadInput, suggest
from autotune.spec.optimizers import ADAMW_IMPLEMENTATIONS, ALGORITHMS
from autotune.spec.setup import Setup
from autotune.spec.units import parse_count, parse_flag

OPTIMIZERS = (*ADAMW_IMPLEMENTATIONS, *ALGORITHMS)
ATTENTIONS = ("eager", "sdpa", "flash_attention_2")
_MODEL_SIZE = re.compile(r"(\d+\.?\d*)?\s*(layer|model)s?")
OFFLOADS = ("offload_optimizer", "offload_param")
MAIN_KNOBS = ("zero_stage", "micro_batch", "checkpointing")


@dataclass(frozen=True)
class Knob:
    name: str
    meaning: str
    parse: Callable[[object], Value]
    auto: Callable[[Setup], Sequence[Value]]  # the values worth trying for a job
    default: Value | None = None  # None where it depends on the job
    key: str | None = None  # in the DeepSpeed config; None for what is set outside it
    stages: tuple[int, ...] = (0, 1, 2, 3)
    effect: Callable[[int, Setup], int] | None = None  # numbers with the same effect count as one
    inert: bool = False


def _one_of(*choices: str) -> Callable[[object], Value]:
    def parse(value: object) -> Value:
        text = str(value).strip().lower()
        if text not in choices:
            raise BadInput(f"'{value}' is not a valid value. {suggest(text, choices)}")
        return text

    return parse


def _offload(value: object) -> Value:
    return _one_of("none", "cpu", "nvme")("none" if value is False else value)


def _stage(value: object) -> Value:
    if (stage := parse_count(value)) > 3:
        raise BadInput(f"'{value}' is not a ZeRO stage, which goes from 0 to 3. The nearest is 3.")
    return stage


def _checkpointing(value: object) -> Value:
    with contextlib.suppress(BadInput):
        return parse_flag(value)
    try:
        every = parse_count(value)
    except BadInput:
        raise BadInput(f"'{value}' must be true, false, or a whole number n for every n-th layer.") from None
    return every if every > 1 else bool(every)


def _elements(least: int) -> Callable[[object], Value]:
    """A number of parameters, or a share of the model such as '2 layers', which `in_elements` turns into one."""

    def parse(value: object) -> Value:
        text = str(value).strip().lower()
        return text if _MODEL_SIZE.fullmatch(text) else parse_count(value, least)

    return parse


def in_elements(value: Value, setup: Setup) -> Value:
    if not isinstance(value, str) or not (match := _MODEL_SIZE.fullmatch(value)):
        return value
    unit = setup.facts.layer_parameters if match[2] == "layer" else setup.facts.parameters
    return max(1, round(float(match[1] or 1) * unit))


def _sizes(*sizes: Value) -> Callable[[Setup], list[Value]]:
    return lambda setup: [in_elements(size, setup) for size in sizes]


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, int(number**0.5) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def _reduce_buckets(setup: Setup) -> list[Value]:
    # The bucket is allocated in full, so one larger than the gradients, or than DeepSpeed's default, only costs.
    most = min(setup.facts.trainable_parameters, 500_000_000)
    layer = setup.facts.layer_parameters
    return [min(size, most) for size in (max(1, layer // 4), layer, 4 * layer, most)]


def _persistence_thresholds(setup: Setup) -> list[Value]:
    sizes = setup.facts.parameter_sizes
    vectors = [size for size in sizes if size <= 10 * setup.facts.hidden_size]
    in_layers = [size for size in sizes if size <= setup.facts.layer_parameters]
    return [0, max(vectors, default=0), max(in_layers, default=0), sizes[-1]]


def _shard(setup: Setup) -> int:
    return -(-setup.facts.trainable_parameters // setup.gpus)


def _offloads(setup: Setup) -> list[Value]:
    if setup.on_cpu:  # host and device are one, so offload saves nothing
        return ["none"]
    return ["none", "cpu", "nvme"] if setup.nvme_path else ["none", "cpu"]


def _checkpoint_stride(every: int, setup: Setup) -> int:
    return min(int(every), setup.facts.layers)


def _up_to_models(models: int) -> Callable[[int, Setup], int]:
    return lambda size, setup: min(size, models * setup.facts.parameters)


_ZERO = "zero_optimization."
_SHARDED = (1, 2, 3)

# A knob may depend only on those before it.
_TABLE = (
    Knob(
        "zero_stage",
        "What is sharded: nothing (0), optimizer state (1), gradients too (2), parameters too (3).",
        _stage,
        lambda setup: [0, 1, 2, 3],
        default=0,
        key=_ZERO + "stage",
    ),
    Knob(
        "micro_batch",
        "Sequences per device in one forward pass. Accumulation follows, so the global batch stays.",
        lambda value: parse_count(value, 1),
        lambda setup: divisors(setup.device_batch),
        default=1,
        key="train_micro_batch_size_per_gpu",
    ),
    Knob(
        "prefetch_bucket_size",
        "Parameters gathered ahead of their use.",
        _elements(0),
        _sizes(0, "0.5 layers", "layer", "4 layers"),
        default=50_000_000,
        key=_ZERO + "stage3_prefetch_bucket_size",
        stages=(3,),
        effect=_up_to_models(2),
    ),
    Knob(
        "max_live_parameters",
        "Gathered parameters above which prefetching pauses.",
        _elements(0),
        _sizes(0, "2 layers", "model"),
        default=1_000_000_000,
        key=_ZERO + "stage3_max_live_parameters",
        stages=(3,),
        effect=_up_to_models(1),
    ),
    Knob(
        "max_reuse_distance",
        "A gathered parameter is kept if it is needed again within this many parameters.",
        _elements(0),
        _sizes(0, "4 layers", "model", "4 models"),
        default=1_000_000_000,
        key=_ZERO + "stage3_max_reuse_distance",
        stages=(3,),
        # A step visits a parameter up to three times, and a tied one more often.
        effect=_up_to_models(4),
    ),
    Knob(
        "param_persistence_threshold",
        "Parameters up to this size stay gathered on every device.",
        _elements(0),
        _persistence_thresholds,
        default=100_000,
        key=_ZERO + "stage3_param_persistence_threshold",
        stages=(3,),
        effect=lambda size, setup: bisect.bisect_right(setup.facts.parameter_sizes, size),
    ),
    Knob(
        "reduce_bucket_size",
        "Gradient elements reduced at once. The bucket is allocated in full.",
        _elements(1),
        _reduce_buckets,
        default=500_000_000,
        key=_ZERO + "reduce_bucket_size",
        stages=_SHARDED,
    ),
    Knob(
        "allgather_bucket_size",
        "Parameters gathered at once after an update.",
        lambda value: 2 * -(-parse_count(value, 1) // 2),  # DeepSpeed wants it even
        lambda setup: [],
        default=500_000_000,
        key=_ZERO + "allgather_bucket_size",
        stages=(1, 2),
        inert=True,
    ),
    Knob(
        "sub_group_size",
        "Parameters that the optimizer updates at once.",
        _elements(0),
        lambda setup: [max(1, _shard(setup) // parts) for parts in (16, 4, 1)],
        default=1_000_000_000,
        key=_ZERO + "sub_group_size",
        stages=(3,),
        effect=lambda size, setup: min(size, _shard(setup)),
    ),
    Knob(
        "overlap_comm",
        "Reduce gradients while the backward pass goes on. Doubles the bucket in stages 1 and 2.",
        parse_flag,
        lambda setup: [False, True],
        key=_ZERO + "overlap_comm",
        stages=_SHARDED,
    ),
    Knob(
        "offload_optimizer",
        "Where optimizer state lives: `none` (the device), `cpu` or `nvme`.",
        _offload,
        _offloads,
        default="none",
        key=_ZERO + "offload_optimizer.device",
        stages=_SHARDED,
    ),
    Knob(
        "offload_param",
        "Where parameter shards live: `none` (the device), `cpu` or `nvme`.",
        _offload,
        _offloads,
        default="none",
        key=_ZERO + "offload_param.device",
        stages=(3,),
    ),
    Knob(
        "checkpointing",
        "Recompute activations in the backward pass: `false`, `true`, or n for every n-th layer.",
        _checkpointing,
        lambda setup: [False, 2, True],
        default=False,
        effect=_checkpoint_stride,
    ),
    Knob(
        "offload_activations",
        "Keep the checkpoints on the host. Applies with checkpointing.",
        parse_flag,
        lambda setup: [False, True],
        default=False,
    ),
    Knob("compile", "`torch.compile`, through the engine.", parse_flag, lambda setup: [False, True], default=False),
    Knob(
        "attention",
        "The attention implementation: `eager`, `sdpa` or `flash_attention_2`.",
        _one_of(*ATTENTIONS),
        lambda setup: ATTENTIONS,
    ),
    Knob(
        "optimizer",
        "The implementation of Adam: torch's `adamw_torch` and `adamw_torch_fused`, "
        "DeepSpeed's `adamw_fused` and (under offload) `adamw_cpu`. On request [another algorithm](optimizers.md): "
        "`adafactor`, `adam_mini`, `adamw_8bit`, `lion` or `muon`.",
        _one_of(*OPTIMIZERS),
        # DeepSpeed's two take a minute or more each to compile, which a trial on CPU ranks does not repay.
        lambda setup: ADAMW_IMPLEMENTATIONS[:2] if setup.on_cpu else ADAMW_IMPLEMENTATIONS,
    ),
)
KNOBS = {knob.name: knob for knob in _TABLE}


def find_knob(name: object) -> Knob:
    if name not in KNOBS:
        raise BadInput(f"'{name}' is not a knob. {suggest(name, KNOBS)}")
    return KNOBS[str(name)]


def parse_value(name: object, value: object) -> Value:
    knob = find_knob(name)
    try:
        return knob.parse(value)
    except BadInput as error:
        raise BadInput(f"{name}: {error}") from None


def applies(name: str, candidate: Mapping[str, Value]) -> bool:
    if name == "offload_activations":
        return bool(candidate["checkpointing"])
    return name == "zero_stage" or candidate["zero_stage"] in KNOBS[name].stages


def effect_of(name: str, value: Value, setup: Setup) -> Value:
    effect = KNOBS[name].effect
    return effect(int(value), setup) if effect else value


def show_value(value: Value) -> str:
    return str(value).lower()


def describe(candidate: Candidate) -> str:
    return " ".join(f"{name}={show_value(value)}" for name, value in candidate.items())
