"""How a job's ranks share the work, and the batch arithmetic that follows from it."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class ParallelDims:
    """The ranks of a trial, and the size of each kind of parallelism among them.

    A replica is a group of ranks that work on the same samples. No knob sets the sequence, tensor or expert size yet,
    so every rank is a replica of its own.
    """

    ranks: int
    sequence: int = 1
    tensor: int = 1
    expert: int = 1  # experts are spread over the replicas, so this size takes nothing from `data`

    @property
    def data(self) -> int:
        """The number of replicas."""
        return self.ranks // (self.sequence * self.tensor)

    @property
    def shards(self) -> int:
        """The number of ranks among which ZeRO divides a parameter."""
        return self.ranks // self.tensor

    def shard_size(self, parameters: int) -> int:
        """Gives how many of `parameters` one rank holds under ZeRO."""
        return math.ceil(parameters / self.shards)

    def replica_batch(self, global_batch: int) -> int:
        """Gives the number of samples that one replica sees in an update."""
        return global_batch // self.data

    def accumulation(self, global_batch: int, micro_batch: int) -> int:
        """Gives the number of micro steps in an update."""
        return self.replica_batch(global_batch) // micro_batch

    def global_batch(self, micro_batch: int, accumulation: int) -> int:
        """Gives the number of samples in an update, over all replicas."""
        return micro_batch * accumulation * self.data

    def tokens_per_update(self, micro_batch: int, accumulation: int, seq_len: int) -> int:
        """Gives the number of tokens in an update, if every sample has the full length."""
        return self.global_batch(micro_batch, accumulation) * seq_len

    def sample_seed(self, seed: int, rank: int) -> int:
        """Gives the seed of a rank's samples. The ranks of one replica share it, and no two replicas do."""
        replica = rank // (self.sequence * self.tensor)
        return (seed * self.data + replica) % 2**64  # which is all that torch takes
