"""Lets an older DeepSpeed be imported beside a CUDA build of torch, in a process that sees no GPU."""

import os
import sys

import wrapt

from autotune.training.compat.patching import replace


def keep_deepspeed_from_triton_on_a_cpu() -> None:
    """DeepSpeed 0.16 defines its inference kernels whenever Triton is installed, and Triton then asks for a GPU."""

    def forget_triton(_: object) -> None:
        if os.environ.get("DS_ACCELERATOR") == "cpu" and getattr(sys.modules["deepspeed"], "HAS_TRITON", False):
            replace(sys.modules["deepspeed"], "HAS_TRITON", False)

    # This module is the first that DeepSpeed imports after it has looked for Triton.
    wrapt.register_post_import_hook(forget_triton, "deepspeed.ops.adam")
