"""What runs inside one rank."""

from autotune.training.compat.triton import keep_deepspeed_from_triton_on_a_cpu

keep_deepspeed_from_triton_on_a_cpu()  # here, because it must come before any module of ours imports DeepSpeed
