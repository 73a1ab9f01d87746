"""ZeRO's stage, and the sizes of its buffers."""

import bisect
import math
import re
from collections.abc import Sequence

from autotune.knobs.kinds import FlagKnob, SizeKnob
from autotune.knobs.knob import Knob, Knobs
from autotune.spec.data import Candidate, Config, Value, get_key
from autotune.spec.deepspeed_keys import ZERO
from autotune.spec.errors import BadInput, plain_word
from autotune.spec.limits import MAX_PARAMETERS, check_limit
from autotune.spec.setup import Setup
from autotune.spec.units import parse_count

SHARDED_STAGES = (1, 2, 3)
FIRST_STAGE_THAT_SHARDS = {"parameters": 3, "gradients": 2, "optimizer_state": 1}
_DEEPSPEEDS_BUCKET = 500_000_000
_LEAF_KEY = f"{ZERO}.leaf_module"
_STAGE_BY_NAME = re.compile(r"(z|zero|stage|zero_?stage)_?(?P<number>\d+)")  # as in zero2 and ZeRO-3
# The Trainer fills the persistence threshold with this many times the hidden size, which covers norms and biases.
_VECTOR_IN_HIDDEN_SIZES = 10


class ZeroStage(Knob):
    """Chooses what ZeRO shards. It is the first knob, because it decides which of the others apply."""

    name = "zero_stage"
    meaning = "What is sharded: nothing (0), optimizer state (1), gradients too (2), parameters too (3)."
    default = 0
    key = f"{ZERO}.stage"
    is_ordered = False  # a higher stage need be neither slower nor smaller
    shows_in_counted_work = True
    unexplained_speed = 0.2  # each stage runs other code, and half of the published step times are 15% off or more
    followers = ("optimizer", "offload_optimizer")
    usual_saving = 0.8
    is_main = True

    def of(self, candidate: Knobs) -> int:
        """Gives the candidate's stage."""
        return int(candidate[self.name])

    def parse(self, value: object) -> Value:
        named = _STAGE_BY_NAME.fullmatch(plain_word(value))
        stage = parse_count(named["number"] if named else value)
        if stage > 3:
            raise BadInput(f"'{value}' is not a ZeRO stage, which goes from 0 to 3. The nearest is 3.")
        return stage

    def auto_values(self, setup: Setup) -> Sequence[Value]:
        return self.stages

    def applies(self, earlier: Knobs) -> bool:
        return True

    def why_not_with(self, candidate: Candidate, setup: Setup) -> str | None:
        may_hang = setup.facts.expert_blocks and setup.dims.ranks > 1 and not setup.facts.has_leaf_modules
        if self.of(candidate) == 3 and may_hang and _LEAF_KEY in setup.capabilities.missing_keys:
            return (
                f"zero_stage=3 can hang on a mixture of experts, and {setup.capabilities.library('deepspeed')} has no "
                "leaf_module key to prevent that. Use a lower stage, or upgrade it"
            )
        return None

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, Value]:
        stage = self.of(candidate)
        if setup.dims.shards == 1:  # there is nobody to share with
            return {}
        return {category: first for category, first in FIRST_STAGE_THAT_SHARDS.items() if stage < first}

    def write(self, config: Config, candidate: Candidate, setup: Setup) -> None:
        super().write(config, candidate, setup)
        if self.of(candidate) != 3:
            return
        zero = config[ZERO]
        if get_key(setup.base, self.key) != 3:
            zero["stage3_gather_16bit_weights_on_model_save"] = True  # or saving writes no loadable weights
        if setup.facts.expert_blocks and "leaf_module" not in zero and _LEAF_KEY not in setup.capabilities.missing_keys:
            # Ranks that route to different experts would gather different parameters, and hang.
            zero["leaf_module"] = {"classes": setup.facts.expert_blocks}

    def user_steps(self, candidate: Candidate, config: Config, setup: Setup) -> list[str]:
        if self.of(candidate) == 3:
            return ["start-up: hold an HfDeepSpeedConfig(config) while the model loads (the Trainer does)"]
        return []


class PrefetchBucketSize(SizeKnob):
    """Sets how far ahead stage 3 gathers parameters."""

    name = "prefetch_bucket_size"
    meaning = "Parameters gathered ahead of their use."
    default = 50_000_000
    key = f"{ZERO}.stage3_prefetch_bucket_size"
    stages = (3,)
    auto_sizes = (0, "0.5 layers", "layer", "4 layers")
    usual_saving = 0.2
    layers_in_miniature = 1

    def effect(self, value: Value, setup: Setup) -> Value:
        return min(int(value), 2 * setup.facts.parameters)  # it can reach through the forward and the backward pass

    def moderate_value(self, setup: Setup) -> Value:
        return setup.facts.layer_parameters

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, Value]:
        if candidate.get(self.name):
            return dict.fromkeys(("parameters", "communication_buffers"), 0)
        return {}


class MaxLiveParameters(SizeKnob):
    """Caps stage 3's prefetching. It limits nothing else, whatever its name suggests."""

    name = "max_live_parameters"
    meaning = "Gathered parameters above which prefetching pauses."
    default = 1_000_000_000
    key = f"{ZERO}.stage3_max_live_parameters"
    stages = (3,)
    auto_sizes = (0, "2 layers", "model")
    layers_in_miniature = 2

    def effect(self, value: Value, setup: Setup) -> Value:
        return min(int(value), setup.facts.parameters)

    def is_moot(self, earlier: Knobs, setup: Setup) -> bool:
        return earlier[PrefetchBucketSize.name] == 0

    def moderate_value(self, setup: Setup) -> Value:
        # Every module prefetches another bucket, so without this cap the whole model would soon be gathered.
        return 2 * setup.facts.layer_parameters


class MaxReuseDistance(SizeKnob):
    """Sets how long stage 3 keeps a gathered parameter for its next use."""

    name = "max_reuse_distance"
    meaning = "A gathered parameter is kept if it is needed again within this many parameters."
    default = 1_000_000_000
    key = f"{ZERO}.stage3_max_reuse_distance"
    stages = (3,)
    auto_sizes = (0, "4 layers", "model", "4 models")
    layers_in_miniature = 2  # which keeps a layer from its recomputation to its backward pass

    def effect(self, value: Value, setup: Setup) -> Value:
        # A step visits a parameter up to three times, and a tied one more often.
        return min(int(value), 4 * setup.facts.parameters)

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, Value]:
        return {"parameters": 0} if candidate.get(self.name) else {}


class ParamPersistenceThreshold(SizeKnob):
    """Sets which parameters are too small for stage 3 to shard."""

    name = "param_persistence_threshold"
    meaning = "Parameters up to this size stay gathered on every device."
    default = 100_000
    key = f"{ZERO}.stage3_param_persistence_threshold"
    stages = (3,)

    def auto_values(self, setup: Setup) -> Sequence[Value]:
        sizes = setup.facts.parameter_sizes
        vectors = [size for size in sizes if size <= self.moderate_value(setup)]
        in_layers = [size for size in sizes if size <= setup.facts.layer_parameters]
        return [0, max(vectors, default=0), max(in_layers, default=0), sizes[-1]]

    def effect(self, value: Value, setup: Setup) -> Value:
        return bisect.bisect_right(setup.facts.parameter_sizes, int(value))  # how many of the sizes persist

    def moderate_value(self, setup: Setup) -> int:
        return _VECTOR_IN_HIDDEN_SIZES * setup.facts.hidden_size


class ReduceBucketSize(SizeKnob):
    """Sets the size of the buffer in which gradients are reduced."""

    name = "reduce_bucket_size"
    meaning = "Gradient elements reduced at once. The bucket is allocated in full."
    default = _DEEPSPEEDS_BUCKET
    key = f"{ZERO}.reduce_bucket_size"
    stages = SHARDED_STAGES
    min_size = 1
    layers_in_miniature = 1

    def parse(self, value: object) -> Value:
        size = super().parse(value)
        if isinstance(size, int):  # for the other sizes, a huge number only means that there is no limit
            check_limit(size, MAX_PARAMETERS, "parameters")
        return size

    def auto_values(self, setup: Setup) -> Sequence[Value]:
        # The bucket is allocated in full, so one larger than the gradients, or than DeepSpeed's default, only costs.
        largest = min(setup.facts.trainable_parameters, _DEEPSPEEDS_BUCKET)
        layer = setup.facts.layer_parameters
        return [min(size, largest) for size in (max(1, layer // 4), layer, 4 * layer, largest)]

    def moderate_value(self, setup: Setup) -> Value:
        return setup.facts.layer_parameters

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, Value]:
        smallest = min(map(int, self.auto_values(setup)))
        return {"communication_buffers": smallest} if smallest < int(candidate.get(self.name, 0)) else {}


class AllgatherBucketSize(SizeKnob):
    """Is accepted because many configs have it. A test holds that it still does nothing."""

    name = "allgather_bucket_size"
    meaning = "Parameters gathered at once after an update."
    default = _DEEPSPEEDS_BUCKET
    key = f"{ZERO}.allgather_bucket_size"
    stages = (1, 2)
    is_inert = True
    lean_value = None

    def parse(self, value: object) -> Value:
        return 2 * math.ceil(parse_count(value, 1) / 2)  # DeepSpeed wants it even


class SubGroupSize(SizeKnob):
    """Sets how much of a rank's shard stage 3 updates at once, and so the size of the update's temporaries."""

    name = "sub_group_size"
    meaning = "Parameters that the optimizer updates at once."
    default = 1_000_000_000
    key = f"{ZERO}.sub_group_size"
    stages = (3,)
    layers_in_miniature = 0

    def auto_values(self, setup: Setup) -> Sequence[Value]:
        return [max(1, setup.trainable_shard // parts) for parts in (16, 4, 1)]

    def effect(self, value: Value, setup: Setup) -> Value:
        return min(int(value), setup.trainable_shard)

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, Value]:
        smallest = min(map(int, self.auto_values(setup)))
        return {"gradients": smallest} if smallest < int(candidate.get(self.name, 0)) else {}


class OverlapComm(FlagKnob):
    """Lets ZeRO communicate on a stream of its own."""

    name = "overlap_comm"
    meaning = "Reduce gradients while the backward pass goes on. Doubles the bucket in stages 1 and 2."
    default = None  # it follows the stage
    key = f"{ZERO}.overlap_comm"
    stages = SHARDED_STAGES
    off_value = None  # stage 0 has nothing to overlap, so it agrees with either pin
    lean_value = False
    usual_saving = 0.3
    unexplained_speed = 0.04  # no published run confirms how much it gains
    is_notable = False

    def base_value(self, setup: Setup) -> Value | None:
        stated = super().base_value(setup)
        return ZERO_STAGE.base_value(setup) == 3 if stated is None else stated

    def is_moot(self, earlier: Knobs, setup: Setup) -> bool:
        return ZERO_STAGE.of(earlier) == 3 and setup.on_cpu  # a CPU has no streams

    def moderate_value(self, setup: Setup) -> Value:
        return not setup.on_cpu

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, Value]:
        if ZERO_STAGE.of(candidate) < 3 and candidate.get(self.name):
            return {"communication_buffers": False}
        return {}


ZERO_STAGE = ZeroStage()
PREFETCH_BUCKET_SIZE = PrefetchBucketSize()
MAX_LIVE_PARAMETERS = MaxLiveParameters()
REDUCE_BUCKET_SIZE = ReduceBucketSize()
MAX_REUSE_DISTANCE = MaxReuseDistance()
PARAM_PERSISTENCE_THRESHOLD = ParamPersistenceThreshold()
SUB_GROUP_SIZE = SubGroupSize()
ALLGATHER_BUCKET_SIZE = AllgatherBucketSize()
KNOBS = (
    ZERO_STAGE,
    PREFETCH_BUCKET_SIZE,
    MAX_LIVE_PARAMETERS,
    MAX_REUSE_DISTANCE,
    PARAM_PERSISTENCE_THRESHOLD,
    REDUCE_BUCKET_SIZE,
    ALLGATHER_BUCKET_SIZE,
    SUB_GROUP_SIZE,
    OverlapComm(),
)
