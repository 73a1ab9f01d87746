"""Makes the tensors that a processor would make of images. A model's arguments tell in which form it takes them."""

import math
from typing import Any

import torch

from autotune.training.models.kinds import arguments_of
from autotune.training.models.parts import vision_tower

Size = tuple[int, int]  # width and height
Tensors = dict[str, torch.Tensor]

_USUAL_SIDE = 448  # for a tower that has no size of its own
_COLOURS = 3


class ImageFormat:
    """One picture of the tower's own size for each image, as in LLaVA, Gemma 3 and ViT."""

    def __init__(self, model: Any) -> None:
        self._config = model.config
        sections = (getattr(model.config, key, None) for key in ("vision_config", "encoder"))
        self._vision = next((section for section in sections if section is not None), model.config)

    @property
    def own_size(self) -> Size:
        """The size of an image where the job gives none."""
        size = getattr(self._vision, "image_size", None) or _USUAL_SIDE
        return (size, size) if isinstance(size, int) else (size[1], size[0])

    def size_taken(self, size: Size) -> Size:
        """Gives the size to which a processor would bring an image."""
        return self.own_size

    def tensors(self, rows: int, count: int, size: Size, generator: torch.Generator) -> Tensors:
        """Gives the model's arguments for `rows` samples of `count` images each."""
        return {"pixel_values": self._pixels((rows * count,), size, generator)}

    def _pixels(self, shape: tuple[int, ...], size: Size, generator: torch.Generator) -> torch.Tensor:
        width, height = size
        return torch.randn(*shape, self._channels, height, width, generator=generator)

    @property
    def _channels(self) -> int:
        return getattr(self._vision, "num_channels", None) or getattr(self._vision, "in_channels", None) or _COLOURS


class _Frames(ImageFormat):
    """The frames of a clip, for a classifier of videos."""

    def tensors(self, rows: int, count: int, size: Size, generator: torch.Generator) -> Tensors:
        return {"pixel_values": self._pixels((rows, self._vision.num_frames), size, generator)}


class _BySample(ImageFormat):
    """The images of each sample in a dimension of their own, as in Idefics3 and SmolVLM."""

    def tensors(self, rows: int, count: int, size: Size, generator: torch.Generator) -> Tensors:
        return {"pixel_values": self._pixels((rows, count), size, generator)}


class _AnySize(ImageFormat):
    """Whole images of any size that its patches fill, as in Pixtral and Mistral 3."""

    def size_taken(self, size: Size) -> Size:
        step = self._vision.patch_size * self._patches_merged
        width, height = (max(1, round(side / step)) * step for side in size)
        return width, height

    def tensors(self, rows: int, count: int, size: Size, generator: torch.Generator) -> Tensors:
        return super().tensors(rows, count, size, generator) | {"image_sizes": _sizes(rows * count, size)}

    @property
    def _patches_merged(self) -> int:
        """The patches along one side of the square that becomes one token."""
        keys = ("spatial_merge_size", "pooling_kernel_size")
        stated = (getattr(part, key, None) for part in (self._vision, self._config) for key in keys)
        return next(filter(None, stated), 1)

    def _grid(self, size: Size) -> Size:
        return size[0] // self._vision.patch_size, size[1] // self._vision.patch_size


class _PatchesWithGrid(_AnySize):
    """The patches of all images in one list, with each image's grid, as in Qwen2-VL and its successors."""

    def tensors(self, rows: int, count: int, size: Size, generator: torch.Generator) -> Tensors:
        across, down = self._grid(size)
        values = self._channels * getattr(self._vision, "temporal_patch_size", 1) * self._vision.patch_size**2
        return {
            "pixel_values": torch.randn(rows * count * across * down, values, generator=generator),
            "image_grid_thw": torch.tensor([[1, down, across]] * (rows * count)),
        }


class _PatchesWithPositions(_AnySize):
    """The patches of each image, with their places, as in Gemma 4."""

    def tensors(self, rows: int, count: int, size: Size, generator: torch.Generator) -> Tensors:
        across, down = self._grid(size)
        values = self._channels * self._vision.patch_size**2
        places = torch.cartesian_prod(torch.arange(down), torch.arange(across)).flip(-1)
        return {
            "pixel_values": torch.rand(rows * count, across * down, values, generator=generator),
            "image_position_ids": places.repeat(rows * count, 1, 1),
        }


class _Tiles(ImageFormat):
    """An overview of each image and the tiles that cover it, as in LLaVA-NeXT and OneVision."""

    def size_taken(self, size: Size) -> Size:
        return size

    def tensors(self, rows: int, count: int, size: Size, generator: torch.Generator) -> Tensors:
        from transformers.image_processing_utils import select_best_resolution

        covered = select_best_resolution(size[::-1], self._config.image_grid_pinpoints)
        tiles = 1 + math.prod(math.ceil(side / self.own_size[0]) for side in covered)
        return {
            "pixel_values": self._pixels((rows * count, tiles), self.own_size, generator),
            "image_sizes": _sizes(rows * count, size),
        }


class _TilesToAttendTo(ImageFormat):
    """Always the most tiles that an image may have, which the text reaches by cross-attention, as in Mllama."""

    def tensors(self, rows: int, count: int, size: Size, generator: torch.Generator) -> Tensors:
        shape = (rows, count, self._vision.max_num_tiles)
        return {
            "pixel_values": self._pixels(shape, size, generator),
            "aspect_ratio_ids": torch.ones(rows, count, dtype=torch.long),
            "aspect_ratio_mask": torch.ones(shape, dtype=torch.long),
        }


def image_format(model: Any) -> ImageFormat:
    """Gives the form in which a model takes its images."""
    arguments = arguments_of(model)
    tower = vision_tower(model)
    if "image_grid_thw" in arguments:
        return _PatchesWithGrid(model)
    if "image_position_ids" in arguments:
        return _PatchesWithPositions(model)
    if "aspect_ratio_ids" in arguments:
        return _TilesToAttendTo(model)
    if getattr(model.config, "image_grid_pinpoints", None):
        return _Tiles(model)
    if "pixel_attention_mask" in arguments:
        return _BySample(model)
    if tower is not None and "image_sizes" in arguments_of(tower):
        return _AnySize(model)
    if tower is None and hasattr(model.config, "num_frames"):
        return _Frames(model)
    return ImageFormat(model)


def _sizes(images: int, size: Size) -> torch.Tensor:
    width, height = size
    return torch.tensor([[height, width]] * images)
