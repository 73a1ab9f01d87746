"""Expert parallelism, by DeepSpeed's AutoEP."""

from autotune.knobs.families.offload import OFFLOAD_OPTIMIZER, OFFLOAD_PARAM
from autotune.knobs.families.zero import ZERO_STAGE
from autotune.knobs.knob import Knobs
from autotune.knobs.model_split import SAVING_STEP, ModelSplitKnob
from autotune.spec import parallel
from autotune.spec.data import Candidate, Config, Value, get_key
from autotune.spec.deepspeed_keys import ZERO
from autotune.spec.gpu import AMPERE
from autotune.spec.setup import Setup

SECTION = "expert_parallel"
_BLOCKS_INSIDE_A_WRAPPER = r"(.*\.)?layers\.\d+\.mlp"  # the presets look for them only at the top of the model


class ExpertParallel(ModelSplitKnob):
    """Gives each rank of a group some of every layer's experts, and sends tokens to the rank that has theirs."""

    name = parallel.EXPERT_PARALLEL
    meaning = "Ranks among which the experts of a mixture of experts are divided (DeepSpeed's AutoEP)."
    key = f"{SECTION}.autoep_size"
    followers = ()

    def can_matter(self, setup: Setup) -> bool:
        return bool(setup.facts.expert_preset)

    def size_in_base(self, setup: Setup) -> int:
        return super().size_in_base(setup) if get_key(setup.base, f"{SECTION}.enabled") else 1

    def why_not_size(self, size: int, setup: Setup) -> str | None:
        experts = setup.facts.experts
        if not experts:
            return "this model is not known to be a mixture of experts"
        if experts % size:
            return f"it does not divide the model's {experts} experts"
        return None

    def why_not_own(self, knobs: Knobs, setup: Setup) -> str | None:
        if knobs.get("compile") == "deepcompile":
            return "cannot run under DeepCompile. Use compile=true"
        if ZERO_STAGE.of(knobs) == 0 and setup.precision != "fp32":
            return f"in {setup.precision} would clip by a wrong norm without ZeRO. Use zero_stage 1 to 3"
        if setup.script and setup.generate and ZERO_STAGE.of(knobs) < 3:  # only there does transformers wait for all
            return "would hang when one rank of the script ends generating before the others. Use zero_stage=3"
        if ZERO_STAGE.of(knobs) == 3 and setup.lora:
            return "under zero_stage=3 cannot save a checkpoint of frozen experts, as beside adapters. Use stage 1 or 2"
        if setup.dims_of(knobs).tensor > 1 and (reason := _why_not_with_split_tensors(knobs)):
            return reason
        return _why_not_reduction(ZERO_STAGE.of(knobs), setup.base)

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, Value]:
        size = self.next_size({self.name: 1, **candidate}, setup)
        if not size:
            return {}
        categories = ["parameters", "communication_buffers" if ZERO_STAGE.of(candidate) == 3 else "gradients"]
        return dict.fromkeys(categories, size)

    def write_section(self, config: Config, candidate: Candidate, setup: Setup) -> None:
        if self.size_in_base(setup) == 1:
            config[SECTION] = _defaults(setup) | config[SECTION] | {"enabled": True}

    def user_steps(self, candidate: Candidate, config: Config, setup: Setup) -> list[str]:
        if not self.is_on(candidate):
            return []
        steps = [
            f"{self.name}: start with result.initialize(model) or an export's tuned.prepare_model(model), which let "
            f"ZeRO shard the experts. Each rank holds only some of them, so {SAVING_STEP}"
        ]
        if setup.generate:
            steps.append("generation: pass synced_gpus=True, because every rank's experts serve the others")
        return steps

    def model_code(self, value: Value) -> list[str]:
        return ["prepare_to_spread_experts()"] if int(value) > 1 else []

    def portable_modules(self, value: Value) -> list[str]:
        return ["whole_weights", "spread_experts"] if int(value) > 1 else []


def _why_not_with_split_tensors(knobs: Knobs) -> str | None:
    if OFFLOAD_PARAM.is_on(knobs):
        return f"cannot offload parameters beside tensor_parallel. Use {OFFLOAD_PARAM.name}=none"
    is_to_the_host_in_stage_3 = ZERO_STAGE.of(knobs) == 3 and knobs.get(OFFLOAD_OPTIMIZER.name) == "cpu"
    if OFFLOAD_OPTIMIZER.is_on(knobs) and not is_to_the_host_in_stage_3:
        return f"offloads beside tensor_parallel only to cpu, under zero_stage=3. Use {OFFLOAD_OPTIMIZER.name}=none"
    return None


def _why_not_reduction(stage: int, base: Config) -> str | None:
    """Names a key of the base config that chooses a way to reduce gradients which DeepSpeed lacks for experts."""
    needed_by_stage = {
        1: {"reduce_scatter": True},
        2: {"reduce_scatter": True, "contiguous_gradients": True},
        3: {"zero_quantized_gradients": False},
    }
    for name, needed in needed_by_stage.get(stage, {}).items():
        if get_key(base, f"{ZERO}.{name}", needed) != needed:
            return f"under zero_stage={stage} needs {name} to be {str(needed).lower()}. Use that in the base config"
    return None


def _defaults(setup: Setup) -> Config:
    """Gives the keys that a base config's own section may override."""
    # Elsewhere, DeepSpeed must multiply for one expert after another.
    has_grouped_product = not setup.on_cpu and setup.card.capability >= AMPERE and setup.precision == "bf16"
    defaults: Config = {"use_grouped_mm": has_grouped_product}
    if setup.facts.expert_preset:
        defaults["preset_model"] = setup.facts.expert_preset
    if setup.lora:
        defaults["moe_layer_pattern"] = _BLOCKS_INSIDE_A_WRAPPER
    return defaults


EXPERT_PARALLEL = ExpertParallel()
KNOBS = (EXPERT_PARALLEL,)
