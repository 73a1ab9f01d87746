"""The changes that may give a config room, guessed from its peak. None is advice until it has been dry-run."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from autotune.inputs.command.pins import pinned_for_want_of_code
from autotune.knobs.families.allocator import EXPANDABLE_SEGMENTS
from autotune.knobs.families.batch import MICRO_BATCH
from autotune.knobs.families.offload import OFFLOADS
from autotune.knobs.families.zero import FIRST_STAGE_THAT_SHARDS, ZERO_STAGE
from autotune.knobs.knob import HOST, Knob
from autotune.knobs.quantized_weights import stage_3_shards_the_weights
from autotune.knobs.registry import KNOBS
from autotune.predict import fit
from autotune.search.frontier import MAX_GPUS
from autotune.search.gathered import cures_for_held_experts, gathered_bytes, holds_experts
from autotune.spec.data import Candidate, Config, Value, get_key
from autotune.spec.deepspeed_keys import ZERO
from autotune.spec.estimate import GROW_WITH_THE_BATCH, Estimate
from autotune.spec.setup import Setup
from autotune.spec.units import divisors

USUAL_LORA_RANK = 8  # PEFT's default
_CHANGE_TRAINING = ("global_batch", "seq_len", "lora_rank", "quantize", "freeze")  # keys of a job
_WORTH_A_DRY_RUN = 0.03  # of the memory that is needed
_SHORTEST_SEQUENCE = 128
_GRADIENT_BYTES = 4  # at most
_SAVED_BY_PAGEABLE_MEMORY = 0.25  # pinned memory is rounded up to a power of two
_GATHER_KEY = f"{ZERO}.stage3_gather_16bit_weights_on_model_save"


@dataclass(frozen=True)
class Change:
    """Other values for some knobs, for keys of the job, or for dotted keys of the base config."""

    knobs: Candidate = field(default_factory=dict)
    job: Config = field(default_factory=dict)
    ds_config: Config = field(default_factory=dict)
    promise: float = field(default=0.0, compare=False)  # a guess at the share of the memory that it saves

    def __or__(self, later: "Change") -> "Change":
        return Change(self.knobs | later.knobs, self.job | later.job, self.ds_config | later.ds_config)

    @property
    def changes_training(self) -> bool:
        """Whether another model is learned with it."""
        return any(key in self.job for key in _CHANGE_TRAINING)


def host_lacks_room(estimate: Estimate, setup: Setup) -> bool:
    """Tells whether the host is what advice must relieve. For CPU ranks, it is the ranks' own memory that fills it."""
    return not setup.on_cpu and fit.host_load(estimate, setup) > fit.TIGHT_SHARE


def only_the_host_lacks_room(estimate: Estimate, setup: Setup) -> bool:
    """Tells whether saving on the device would be of no use."""
    device_has_room = fit.least_memory(estimate, setup) <= fit.TIGHT_SHARE * (setup.memory_bytes or float("inf"))
    return device_has_room and host_lacks_room(estimate, setup)


def config_changes(estimate: Estimate, setup: Setup) -> list[Change]:
    """Gives the changes that keep the job as it is, the most promising first."""
    shares = _shares(estimate, setup)
    changes = [change for knob in KNOBS.values() for change in _of_a_knob(knob, shares, estimate, setup)]
    changes += [*expert_changes(estimate, setup), *_for_the_host(estimate, setup)]
    return _worth_trying(changes, setup)


def expert_changes(estimate: Estimate, setup: Setup) -> list[Change]:
    """Gives the changes that free the experts, if stage 3 holds them."""
    if not holds_experts(estimate, setup):
        return []
    share = gathered_bytes(estimate, setup) / estimate.peak_bytes
    return _worth_trying([Change(cure, promise=share) for cure in cures_for_held_experts(estimate, setup)], setup)


def allocator_changes(estimate: Estimate, setup: Setup) -> list[Change]:
    """Gives expandable segments where the allocator loses much. They need no dry run of their own, only a replay."""
    if setup.on_cpu or estimate.is_rough or only_the_host_lacks_room(estimate, setup):
        return []
    if estimate.peak_bytes > (fit.room_for_tensors(setup) or 0):
        return []
    return _allowed([Change({EXPANDABLE_SEGMENTS.name: True})], setup)


def more_gpus(estimate: Estimate, setup: Setup) -> list[Change]:
    """Gives the fewest GPUs that seem to be enough, under stage 3 if it takes that, or else the next count."""
    counts = [2**power for power in range(MAX_GPUS.bit_length()) if 2**power > setup.dims.ranks]
    if host_lacks_room(estimate, setup):  # the ranks of a node share its host, so only more nodes relieve it
        counts = [count for count in counts if count > setup.card.per_node]
    if not counts:
        return []
    own_stage = ZERO_STAGE.of(estimate.knobs)
    may_need_stage_3 = ZERO_STAGE.name not in _pinned(setup) and stage_3_shards_the_weights(setup)
    stages = sorted({own_stage, 3}) if may_need_stage_3 else [own_stage]
    guesses = [(count, stage, _on_more_gpus(estimate, setup, count, stage)) for count in counts for stage in stages]
    roomy = (each for each in guesses if _has_room(each[2], setup))
    count, stage, guess = next(roomy, guesses[0])
    knobs: Candidate = {} if stage == own_stage else {ZERO_STAGE.name: stage}
    promise = 1 - fit.share_of_limit(guess, setup) / fit.share_of_limit(estimate, setup)
    return _worth_trying([replace(_with_gpus(count, knobs, estimate, setup), promise=promise)], setup)


def training_changes(estimate: Estimate, setup: Setup) -> list[Change]:
    """Gives the changes with which another model is learned, the most promising first."""
    shares = _shares(estimate, setup)
    trained = shares.get("gradients", 0) + shares.get("optimizer_state", 0) + shares.get(HOST, 0)
    changes = _shorter_sequence(estimate, setup, sum(shares.get(name, 0) for name in GROW_WITH_THE_BATCH))
    for job in lighter_models(setup):
        promise = 0 if setup.lora else trained
        if "quantize" in job:
            promise += 0.75 * shares.get("parameters", 0) + shares.get(HOST, 0)
        changes.append(Change(job=job, promise=promise))
    return _worth_trying(changes, setup)


def lighter_models(setup: Setup) -> list[Config]:
    """Gives the keys of a job that train less of the model, or hold it in fewer bits. The mildest comes first."""
    if setup.script or not setup.model:
        return []
    task = setup.task
    adapters: Config = {} if setup.lora else {"lora_rank": USUAL_LORA_RANK}
    lighter = [adapters] if adapters else []
    if task and "images" in setup.facts.media and not setup.lora and "vision" not in task.freeze:
        lighter.insert(0, {"freeze": [*task.freeze, "vision"]})
    if task and task.quantize != "4bit" and not setup.model.get("quantization_config"):
        lighter.append(adapters | {"quantize": "4bit"})
    return lighter


def _shares(estimate: Estimate, setup: Setup) -> dict[str, float]:
    """Gives each category's share of the memory that lacks room."""
    shares = {HOST: 1.0} if host_lacks_room(estimate, setup) else {}
    if only_the_host_lacks_room(estimate, setup):
        return shares
    sizes = dict(estimate.made_of)
    if holds_experts(estimate, setup):  # which the usual remedies for parameters do not free
        sizes["parameters"] -= gathered_bytes(estimate, setup)
    return shares | {category: size / estimate.peak_bytes for category, size in sizes.items()}


def _of_a_knob(knob: Knob, shares: dict[str, float], estimate: Estimate, setup: Setup) -> Iterator[Change]:
    promises: dict[Value, float] = {}
    for category, value in knob.remedies(estimate.knobs, setup).items():
        promises[value] = promises.get(value, 0) + knob.usual_saving * shares.get(category, 0)
    for value, promise in promises.items():
        knobs = {knob.name: _smaller_micro_batch(estimate, setup) if knob is MICRO_BATCH else value}
        if ZERO_STAGE.of(estimate.knobs) not in knob.stages:
            if knob.stages[0] == 3 and not stage_3_shards_the_weights(setup):
                continue
            knobs[ZERO_STAGE.name] = knob.stages[0]
            promise /= 2  # the stage alone has its turn first
        replica = setup.dims_of(estimate.knobs | knobs).replica
        change = _with_gpus(replica, knobs, estimate, setup) if replica > setup.dims.ranks else Change(knobs)
        yield replace(change, promise=promise)


def _smaller_micro_batch(estimate: Estimate, setup: Setup) -> int:
    """Gives the largest that seems to leave room, or else 1."""
    own = MICRO_BATCH.of(estimate.knobs)
    sizes = divisors(setup.dims_of(estimate.knobs).replica_batch(setup.global_batch))
    roomy = [size for size in sizes if size < own and _has_room(_with_fewer_tokens(estimate, setup, size / own), setup)]
    return max(roomy, default=1)


def _shorter_sequence(estimate: Estimate, setup: Setup, share: float) -> list[Change]:
    """Halves the sequence until that seems to leave room, or else once."""
    halves = [setup.seq_len >> times for times in range(1, setup.seq_len.bit_length())]
    lengths = [length for length in halves if length >= _SHORTEST_SEQUENCE]
    if not lengths:
        return []
    roomy = (each for each in lengths if _has_room(_with_fewer_tokens(estimate, setup, each / setup.seq_len), setup))
    length = next(roomy, lengths[0])
    return [Change(job={"seq_len": length}, promise=share * (1 - length / setup.seq_len))]


def _for_the_host(estimate: Estimate, setup: Setup) -> Iterator[Change]:
    """Gives the settings that save memory although they are no knobs."""
    host_is_full = host_lacks_room(estimate, setup)
    keys = [f"{ZERO}.{offload.name}.pin_memory" for offload in OFFLOADS if offload.is_on(estimate.knobs)]
    pinned = [key for key in keys if get_key(setup.base, key, setup.capabilities.pins_memory_by_default)]
    if pinned and host_is_full:
        yield Change(ds_config=dict.fromkeys(pinned, False), promise=_SAVED_BY_PAGEABLE_MEMORY)
    saving_fills_the_host = host_is_full and estimate.host_peak_phase == "save"
    if saving_fills_the_host and ZERO_STAGE.of(estimate.knobs) < 3 and setup.dims.shards > 1:
        yield Change({ZERO_STAGE.name: 3}, promise=1 - 1 / setup.ranks_per_node)  # only rank 0 then copies the model
    gathers_to_save = ZERO_STAGE.of(estimate.knobs) == 3 and get_key(setup.base, _GATHER_KEY)
    if gathers_to_save and (saving_fills_the_host or estimate.peak_phase == "save"):
        yield Change(ds_config={_GATHER_KEY: False}, promise=0.5)


def _with_gpus(count: int, knobs: Candidate, estimate: Estimate, setup: Setup) -> Change:
    """Keeps the global batch, by a smaller micro batch if need be. Only where that cannot be does it grow."""
    replicas = max(1, count // setup.dims_of(estimate.knobs | knobs).replica)
    own = MICRO_BATCH.of(estimate.knobs)
    if setup.global_batch % replicas:
        return Change(knobs, {"gpus": count, "global_batch": replicas * own})
    micro_batch = max(size for size in divisors(setup.global_batch // replicas) if size <= own)
    return Change(knobs if micro_batch == own else knobs | {MICRO_BATCH.name: micro_batch}, {"gpus": count})


def _on_more_gpus(estimate: Estimate, setup: Setup, count: int, stage: int) -> Estimate:
    """Guesses that what the stage shards is divided among them, and that the host's share is among the nodes."""
    saved = 0.0
    for category, first_stage in FIRST_STAGE_THAT_SHARDS.items():
        size = estimate.made_of.get(category, 0)
        if category == "parameters":
            size -= gathered_bytes(estimate, setup)
        sharers = setup.dims.ranks if ZERO_STAGE.of(estimate.knobs) >= first_stage else 1
        if category == "gradients" and sharers > 1:  # those that are yet to be reduced are whole
            size = min(size, _GRADIENT_BYTES * setup.trainable_shard)
        if stage >= first_stage:
            saved += size * (1 - sharers / count)
    nodes_before, nodes = (max(1, ranks / setup.card.per_node) for ranks in (setup.dims.ranks, count))
    guess = _with_less(estimate, setup, saved)
    return guess.model_copy(update={"host_peak_bytes": int(estimate.host_peak_bytes * nodes_before / nodes)})


def _with_fewer_tokens(estimate: Estimate, setup: Setup, share: float) -> Estimate:
    growing = sum(estimate.made_of.get(name, 0) for name in GROW_WITH_THE_BATCH)
    return _with_less(estimate, setup, growing * (1 - share))


def _with_less(estimate: Estimate, setup: Setup, saved_bytes: float) -> Estimate:
    """Guesses that the allocator loses as much as before."""
    needed = fit.least_memory(estimate, setup) - int(saved_bytes)
    return estimate.model_copy(update={"least_memory_bytes": needed})


def _has_room(guess: Estimate, setup: Setup) -> bool:
    return fit.share_of_limit(guess, setup) <= fit.TIGHT_SHARE


def _worth_trying(changes: list[Change], setup: Setup) -> list[Change]:
    promising = [change for change in _allowed(changes, setup) if change.promise >= _WORTH_A_DRY_RUN]
    ranked = sorted(promising, key=lambda change: -change.promise)
    return [change for place, change in enumerate(ranked) if change not in ranked[:place]]


def _allowed(changes: list[Change], setup: Setup) -> list[Change]:
    pinned = _pinned(setup)
    return [change for change in changes if pinned.isdisjoint(change.knobs)]


def _pinned(setup: Setup) -> set[str]:
    """Names the knobs that cannot be changed from outside the user's script."""
    return {*setup.script.survey.pinned, *pinned_for_want_of_code(setup.script)} if setup.script else set()
