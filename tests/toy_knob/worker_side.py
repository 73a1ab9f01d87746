"""A toy knob's patch, as the one file that it needs in autotune/training/patches."""

import time

from autotune.training.patches.patch import ModelPatch


class Pause(ModelPatch):
    """Makes every forward pass wait."""

    name = "pause_ms"

    def apply(self, model, knobs):
        model.pause_ms = knobs[self.name]
        model.register_forward_pre_hook(lambda module, _: time.sleep(module.pause_ms / 1000))

    def read(self, model):
        return getattr(model, "pause_ms", 0)


PATCHES = (Pause(),)
