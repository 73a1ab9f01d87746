"""Direct preference optimization, in the order of TRL's DPOTrainer: the policy, then its reference, then the loss."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import deepspeed
import torch
from deepspeed import DeepSpeedEngine

from autotune.spec.data import Config, set_key
from autotune.spec.deepspeed_keys import ZERO
from autotune.spec.errors import BadInput
from autotune.spec.parallel import EXPERT_PARALLEL, SEQUENCE_PARALLEL, TENSOR_PARALLEL
from autotune.spec.preference import is_dpo
from autotune.spec.task import Modelled, Task
from autotune.training import learning
from autotune.training.compat.patching import replace
from autotune.training.layers import hugging_face_part
from autotune.training.models.kinds import Kind, kind_of
from autotune.training.patches.registry import patches_for
from autotune.training.portable.wrapping import targets_of
from autotune.training.workloads.hugging_face import HuggingFaceWorkload
from autotune.training.workloads.log_probabilities import log_probabilities

Batch = dict[str, torch.Tensor]
_BETA = 0.1  # TRL's default
_KNOBS_OF_THE_REFERENCE = ("loss_kernel", "liger_layers")  # the others are about gradients, or are in the config


def describe_preference(model: Any, task: Task | None) -> Modelled:
    """Names the objective and its reference, or raises `BadInput` if this model cannot have it."""
    if not is_dpo(task):
        return Modelled()
    pretrained = hugging_face_part(model)
    if kind_of(pretrained) is not Kind.CAUSAL:
        raise BadInput(
            f"objective: dpo needs a causal or a vision-language model, and {type(pretrained).__name__} is neither. "
            "Give your training script after --, or leave --objective out."
        )
    reference = "the model with its adapters off" if _has_adapters(model) else "a frozen copy of the model"
    return Modelled(
        objective=f"DPO against {reference}",
        assumed=["a sample is a pair of sequences"],
        notes=[
            "Batch sizes count pairs, and tokens are those of both sequences. With loss_kernel=stock the logits are "
            "kept, as in LLaMA-Factory; with chunked they are not, as in TRL 1.20."
        ],
    )


def preference_refusals(task: Task | None) -> dict[str, str]:
    """Gives, for each knob or value that cannot go with the task's objective, the reason."""
    if not is_dpo(task):
        return {}
    not_split = "DPO's reference model is not split as the policy would be"
    return {
        "loss_kernel=liger": "Liger's fused loss sums over the batch, and DPO needs the log-probability of each row",
        SEQUENCE_PARALLEL: "DPO's loss needs the log-probabilities of whole sequences",
        TENSOR_PARALLEL: not_split,
        EXPERT_PARALLEL: not_split,
    }


class PreferenceWorkload(HuggingFaceWorkload):
    """Trains on pairs of answers, against a reference. A batch has the chosen rows first, and then the rejected."""

    _reference: DeepSpeedEngine | None = None  # None under LoRA

    def batches(self, model: Any, seed: int) -> Iterator[Batch]:
        halves = super().batches(model, seed)
        while True:
            yield _joined(next(halves), next(halves))

    def check_batch(self, model: Any, sample: int) -> Batch:
        return _joined(super().check_batch(model, 2 * sample), super().check_batch(model, 2 * sample + 1))

    def loss(self, engine: DeepSpeedEngine, batch: Batch) -> torch.Tensor:
        loss: torch.Tensor = engine(**batch)
        return loss

    def _start_engine(self, model: torch.nn.Module, config: Config) -> DeepSpeedEngine:
        learning.switch_off_dropout(model)  # as TRL does, or the policy would differ from its reference by chance
        if not _has_adapters(model):
            self._reference = self._start_reference(model, config)
        engine = super()._start_engine(model, config)
        # So the observer takes both passes and the loss for one forward pass.
        replace(engine, "forward", functools.partial(self._preference_loss, model, engine.forward))
        return engine

    def _start_reference(self, policy: torch.nn.Module, config: Config) -> DeepSpeedEngine:
        model = self.build_model(config).requires_grad_(False)
        for own, given in zip(model.parameters(), policy.parameters(), strict=True):
            _shard_of(own).copy_(_shard_of(given))
        if self._trial.has_check:
            self._seed_for_check(model)
        knobs = {name: value for name, value in self._trial.knobs.items() if name in _KNOBS_OF_THE_REFERENCE}
        for patch in patches_for(knobs):
            patch.apply(model, knobs)
        engine, *_ = deepspeed.initialize(model=model, config=_without_training(config, self._trial.zero_stage))
        engine.eval()
        return engine

    def _seed_for_check(self, model: torch.nn.Module) -> None:
        """Adapters start with no effect, or the policy would be too far from its reference for the loss to fall."""
        super()._seed_for_check(model)
        for name, parameter in model.named_parameters():
            if "lora_B" in name or "lora_embedding_A" in name:
                with torch.no_grad(), deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
                    parameter.zero_()

    def _preference_loss(self, model: Any, forward: Callable[..., Any], /, **batch: torch.Tensor) -> torch.Tensor:
        targets = targets_of(batch)
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        of_policy = log_probabilities(model, forward, inputs, targets)
        chosen, rejected = (of_policy - self._of_reference(model, inputs, targets)).chunk(2)
        return -torch.nn.functional.logsigmoid(_BETA * (chosen - rejected)).mean()

    @torch.no_grad()
    def _of_reference(self, policy: Any, inputs: Batch, targets: torch.Tensor) -> torch.Tensor:
        if self._reference is not None:
            return log_probabilities(self._reference.module, self._reference, inputs, targets)
        with _adapters_off(policy):
            return log_probabilities(policy, policy, inputs, targets)


def _has_adapters(model: Any) -> bool:
    return hasattr(model, "disable_adapter")


def _shard_of(parameter: torch.Tensor) -> torch.Tensor:
    return getattr(parameter, "ds_tensor", parameter).data


def _joined(chosen: Batch, rejected: Batch) -> Batch:
    return {name: torch.cat([chosen[name], rejected[name]]) for name in chosen}


def _without_training(config: Config, stage: int) -> Config:
    """Gives the reference's config as TRL makes it: its weights are sharded in stage 3, and else whole."""
    config = copy.deepcopy(config)
    for section in ("optimizer", "scheduler", "compile"):
        config.pop(section, None)
    set_key(config, f"{ZERO}.stage", 3 if stage == 3 else 0)
    config[ZERO].pop("offload_optimizer", None)
    return config


@contextlib.contextmanager
def _adapters_off(model: Any) -> Iterator[None]:
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    with model.disable_adapter():
        yield
    for parameter in frozen:  # PEFT has every adapter train again, also those of a frozen part
        parameter.requires_grad = False
