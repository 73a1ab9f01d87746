"""What our own loop assumes about a model's samples, and what it leaves out of them."""

from typing import Any

from autotune.spec.data import Config, flatten
from autotune.spec.errors import BadInput
from autotune.spec.task import Modelled, Task
from autotune.training.models.audio import has_one_length
from autotune.training.models.batches import Batches
from autotune.training.models.kinds import Kind, arguments_of, kind_of
from autotune.training.models.parts import media_of, vision_tower

# Keys that count the layers of multi-token prediction, which checkpoints hold and transformers does not build.
_EXTRA_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules", "num_mtp_layers")
_VISION_TOWERS = ("vision_config", "mm_vision_tower")  # the second is in LLaVA's original format
_BY_KIND = {
    Kind.BARE: Modelled(assumed=["one sequence a sample, so each query and each passage counts as one"]),
    Kind.PAIRED: Modelled(notes=["A micro batch holds the negatives, so its size changes what the model learns."]),
}


def has_images_in_text(model: Any) -> bool:
    """Tells whether a model is a vision-language model, whose images take the place of tokens."""
    return vision_tower(model) is not None and kind_of(model) is not Kind.PAIRED


def check_options(model: Any, task: Task, generate: int | None) -> None:
    """Refuses the options that mean nothing for this model."""
    name = type(model).__name__
    if "images" not in media_of(model) and (task.images or task.image_size):
        key = "images" if task.images else "image_size"
        raise BadInput(f"{key}: {name} takes no images. Leave out --{key.replace('_', '-')}.")
    if "images" in media_of(model) and not has_images_in_text(model) and task.images not in (None, 1):
        raise BadInput(f"images: a sample of {name} is always one image. Leave out --images.")
    if generate and kind_of(model) not in (Kind.CAUSAL, Kind.SEQ2SEQ):
        raise BadInput(f"generate: {name} does not generate text. Leave out --generate.")


def has_no_sequence(model: Any, batches: Batches) -> bool:
    """Tells whether `seq_len` has no effect on a model's samples."""
    has_one_size = batches.main_input == "pixel_values" or has_one_length(model)
    return has_one_size and "decoder_input_ids" not in arguments_of(model)


def describe_samples(model: Any, batches: Batches) -> Modelled:
    """Says what a sample is, apart from its images."""
    account = Modelled()
    kind = kind_of(model)
    if kind is not None and (kind is Kind.PAIRED or batches.main_input == "input_ids"):
        account += _BY_KIND.get(kind, Modelled())
    if batches.main_input == "input_ids":
        # Many train such a model on text and images alone, but one that has only an ear is trained on audio.
        if media_of(model) == ["audio"]:
            account += Modelled(left_out=["audio, which our loop does not give this model"])
        unfed = {"video": "pixel_values_videos" in arguments_of(model), "audio": len(media_of(model)) > 1}
        account += Modelled(assumed=[f"no {medium}" for medium, is_unfed in unfed.items() if is_unfed])
    elif has_one_length(model):
        account += Modelled(assumed=["audio of the one length that the model takes"])
    elif batches.main_input != "pixel_values":
        account += Modelled(assumed=["audio of seq_len frames, with no layer dropped"])
    return account


def describe_unbuilt(config: Config, model: Any) -> Modelled:
    """Names the parts that a config.json describes and its class does not build."""
    notes, left_out = [], []
    has_extra_layers = any(value for key, value in flatten(config).items() if key.endswith(_EXTRA_LAYERS))
    if has_extra_layers and not any("mtp" in name or "nextn" in name for name, _ in model.named_modules()):
        notes.append("transformers does not build the multi-token prediction layers, so they are not counted.")
    if any(map(config.get, _VISION_TOWERS)) and "images" not in media_of(model):
        left_out.append(f"the config's vision tower, which {type(model).__name__} does not have")
    return Modelled(notes=notes, left_out=left_out)
