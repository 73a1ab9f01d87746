"""Works out the images of a sample: how many, how large, and how many tokens each becomes."""

import inspect
from typing import Any

import torch

from autotune.spec.errors import SCRIPT_ROUTE, BadInput
from autotune.spec.images import Images
from autotune.spec.task import Modelled, Task
from autotune.spec.units import counted
from autotune.training.models.batches import Batches
from autotune.training.models.images import Size, image_format
from autotune.training.models.kinds import arguments_of
from autotune.training.models.parts import text_part, vision_tower
from autotune.training.models.without_weights import RealInputs, run_equal_layers_once


class _CannotFeed(Exception):
    """The model does not take images in any form that we can make."""


class _ReachedTheText(Exception):
    """The model has merged the images with the text, and all that follows is the same as without them."""


def choose_images(model: Any, task: Task, seq_len: int | None) -> tuple[Images | None, Modelled]:
    """Gives the images of a vision-language model's samples, and their account. It spoils the model, a `meta` one."""
    if task.images == 0:
        return None, Modelled(assumed=["text only"])
    is_asked_for = bool(task.images or task.image_size)
    run_equal_layers_once(model.eval())
    try:
        images = _measured(model, task.images or 1, task.image_size or image_format(model).own_size)
        if not is_asked_for:
            images = _shrunk_to_fit(model, images, seq_len)
    except _CannotFeed as error:
        if is_asked_for:
            raise BadInput(f"images: we cannot make this model's images ({error}). Instead, {SCRIPT_ROUTE}") from None
        note = f"The model failed on the image that we made for it ({error}). To count images, {SCRIPT_ROUTE}"
        return None, Modelled(left_out=["images, which we cannot make for this model"], notes=[note])
    if _fits(images, seq_len):
        return images, _account_of(images, task, model)
    needed = images.shortest_sequence
    if is_asked_for:
        raise BadInput(
            f"images: a sample with {_in_words(images)} needs a seq_len of {needed}, and it is {seq_len}. "
            "Give a longer --seq-len, or fewer or smaller images."
        )
    return None, Modelled(left_out=[f"images, because one needs a seq_len of {needed}"])


def choose_whole_image(model: Any, task: Task) -> tuple[Images, Modelled]:
    """Gives the one image in a sample of a model such as ViT or CLIP, and its account. It spoils the model too."""
    width, height = image_format(model).own_size
    notes = []
    if task.image_size and _takes_size(model, task.image_size):
        width, height = task.image_size
    elif task.image_size:
        notes.append(f"The images are {width}x{height}, because the model does not take the size that was asked for.")
    images = Images(count=1, width=width, height=height, tokens=0)
    return images, Modelled(assumed=[f"images of {width}x{height}"], notes=notes)


def _takes_size(model: Any, size: Size) -> bool:
    run_equal_layers_once(model.eval())
    tower = vision_tower(model) or model
    try:
        with torch.no_grad(), RealInputs():
            tower(**image_format(model).tensors(1, 1, size, torch.Generator()))
    except (ValueError, RuntimeError):
        return False
    return True


def _fits(images: Images, seq_len: int | None) -> bool:
    return seq_len is None or images.shortest_sequence <= seq_len


def _shrunk_to_fit(model: Any, images: Images, seq_len: int | None) -> Images:
    """Halves an image's sides for as long as it does not fit, and that saves tokens."""
    while not _fits(images, seq_len):
        smaller = _measured(model, images.count, (images.width // 2, images.height // 2))
        if smaller.tokens >= images.tokens:
            break
        images = smaller
    return images


def _measured(model: Any, count: int, size: Size) -> Images:
    try:
        width, height = image_format(model).size_taken(size)
        with torch.no_grad(), RealInputs():
            one = Images(count=1, width=width, height=height, tokens=_count_tokens(model, (width, height)))
            _merge_with_text(model, one)
    except Exception as error:  # whatever the model's code makes of inputs that it does not expect
        raise _CannotFeed(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}") from error
    return one.model_copy(update={"count": count})


def _count_tokens(model: Any, size: Size) -> int:
    if "cross_attention_mask" in arguments_of(model):
        return 1  # which only marks the image's place
    tensors = image_format(model).tensors(1, 1, size, torch.Generator())
    if "image_grid_thw" in tensors:  # older versions of these models have no method to ask
        return len(tensors["pixel_values"]) // int(model.config.vision_config.spatial_merge_size) ** 2
    owner = next(module for module in (model.base_model, model) if hasattr(module, "get_image_features"))
    arguments = inspect.signature(owner.get_image_features).parameters
    # Older versions have the caller pass settings that the config holds.
    inputs = {name: getattr(model.config, name) for name in arguments if name.startswith("vision_feature")}
    features = owner.get_image_features(**inputs, **tensors)
    features = getattr(features, "pooler_output", features)
    while isinstance(features, list | tuple):
        features = features[0]
    return int(features.shape[:-1].numel())


def _merge_with_text(model: Any, images: Images) -> None:
    """Shows that the model takes a batch with these images."""

    def stop(*_: object) -> None:
        raise _ReachedTheText

    batch = Batches(model, images.shortest_sequence, images).make(1, torch.Generator())
    with text_part(model).register_forward_pre_hook(stop):
        try:
            model(**batch)
        except _ReachedTheText:
            return


def _account_of(images: Images, task: Task, model: Any) -> Modelled:
    notes = []
    form = image_format(model)
    if task.image_size and task.image_size != (images.width, images.height):
        has_one_size = form.size_taken((1, 1)) == form.own_size
        why = "takes one size only, and each tile that a processor cuts counts as an image"
        notes.append(
            f"The images are {images.width}x{images.height}, because the vision tower "
            f"{why if has_one_size else 'takes whole patches'}."
        )
    return Modelled(assumed=[f"{_in_words(images)} in a sample"], notes=notes)


def _in_words(images: Images) -> str:
    what = counted(images.count, "image")
    tokens = images.count * images.tokens
    return f"{what} of {images.width}x{images.height} ({tokens} token{'s' if tokens > 1 else ''})"
