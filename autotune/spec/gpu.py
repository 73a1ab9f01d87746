"""The rated figures of one kind of GPU."""

from typing import Annotated

from pydantic import ConfigDict, Field

from autotune.spec.data import Data
from autotune.spec.facts import Hardware, Precision

Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
FP8_CAPABILITY = 8.9  # below it, transformers dequantizes an FP8 checkpoint
AMPERE = 8  # the first compute capability with bf16 and flash attention
HOPPER = 9  # which flash attention 3 is written for


def precisions_of(capability: float) -> list[Precision]:
    """Gives the precisions that a GPU of this compute capability trains in, the best first."""
    return ["bf16", "fp16", "fp32"] if capability >= AMPERE else ["fp16", "fp32"]


class GpuSpec(Data):
    """The memory and the rated speeds of a GPU, and of its links to others."""

    model_config = ConfigDict(extra="forbid")

    name: str = "custom GPU"
    memory: int  # bytes that programs can use
    tflops: Rate  # dense, in bf16 or fp16, with sums in fp32
    fp32_tflops: Rate | None = None  # without TF32, which torch leaves off
    memory_gb_per_s: Rate
    link_gb_per_s: Rate = 32  # to the node's other GPUs, one way
    host_gb_per_s: Rate = 32
    network_gb_per_s: Rate = 25  # per GPU, between nodes
    per_node: int = Field(default=8, ge=1)
    capability: Rate = 8.0  # CUDA compute capability
    host_memory_gb_per_s: Rate | None = None  # rated, where each GPU has a host of its own, as in a GH200
    # What is really reached, where that has been measured. Otherwise it follows from the rated figures.
    # A short benchmark of one large product in 16 bits gives this. The time model takes off a share for long training.
    matmul_tflops: Rate | None = None
    collective_gb_per_s: Rate | None = None  # NCCL's bus bandwidth in a large all-gather within a node
    across_nodes_gb_per_s: Rate | None = None  # the same over several nodes, divided by the ranks of one
    host_copy_gb_per_s: Rate | None = None  # by a large copy from pinned memory, while all ranks make one

    def hardware(self) -> Hardware:
        """Describes a machine that has this GPU and all optional software."""
        return Hardware(
            device="cuda",
            name=self.name,
            precisions=precisions_of(self.capability),
            free_bytes=None,
            host_free_bytes=None,
            can_build_device_ops=True,
            can_build_host_ops=True,
            has_async_io=True,
            has_flash_attention=self.capability >= AMPERE,
            has_flash_attention_3=self.capability >= AMPERE,
            capability=self.capability,
        )
