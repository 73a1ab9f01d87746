"""What holds a dry rank's share of the host, phase by phase. On CPU ranks that is all of its memory."""

from collections import Counter
from collections.abc import Iterable

import numpy
import torch
from deepspeed import DeepSpeedEngine

from autotune.dryrun.ledger import Ledger, held_over_time
from autotune.spec.data import Phase
from autotune.spec.dry_run import HostPeak, Stretch
from autotune.spec.estimate import COPIES_FOR_SAVING, SAVE_STEPS
from autotune.training.hooks import Hooks


class HostWatch(Hooks):
    """Cuts the host's allocations into the phases of training and the steps of a save, and finds each one's peak."""

    def __init__(self, ledger: Ledger, is_on_cpu: bool) -> None:
        self._ledger = ledger
        self._is_on_cpu = is_on_cpu
        self._entries = ledger.on_device if is_on_cpu else ledger.on_host
        self._begun: list[tuple[int, Stretch]] = [(0, "start_up")]  # each with the number of entries before it
        self._only_on_first_rank: list[int] = []  # the times of entries

    def on_attach(self, engine: DeepSpeedEngine) -> None:
        zero = engine.optimizer
        # An offloaded optimizer's gradients hang on its master weights from the start.
        masters = [master for group in engine.basic_optimizer.param_groups for master in group["params"]]
        for master in [*masters, *getattr(zero, "fp32_partitioned_groups_flat", [])]:
            entry = None if master is None or master.grad is None else self._ledger.find(master.grad)
            if entry and not entry.on_device:
                entry.category = "gradients"
        self._ledger.hold_briefly(0, self._is_on_cpu, "other")  # start-up too may have put nothing on the host

    def on_phase(self, phase: Phase) -> None:
        if phase != "save":  # which comes as its steps
            self.begin(phase)

    def begin(self, stretch: Stretch) -> None:
        """Begins a phase, or a step of the save."""
        self._begun.append((len(self._entries), stretch))
        self._ledger.hold_briefly(0, self._is_on_cpu, "other")  # so that it has a moment, even if it allocates nothing

    def note_copies(self, tensors: Iterable[torch.Tensor], only_on_first_rank: bool) -> None:
        """Notes which of these tensors the save's current step has made. Those noted before stay as they are."""
        step_began, _ = self._begun[-1]
        for entry in map(self._ledger.find, tensors):
            is_on_the_host = entry and entry.on_device == self._is_on_cpu
            if entry and is_on_the_host and entry.born >= step_began and entry.category != COPIES_FOR_SAVING:
                entry.category = COPIES_FOR_SAVING
                if only_on_first_rank:
                    self._only_on_first_rank.append(entry.born)

    def note_gathered(self, tensors: Iterable[torch.Tensor]) -> None:
        """Notes the copies that rank 0 keeps of weights which all ranks have gathered, one module at a time."""
        by_size = sorted(tensors, key=lambda tensor: tensor.nbytes)
        if self._is_on_cpu:  # there the others gather on the host too, and are fullest with the largest
            self.note_copies(by_size[-1:], only_on_first_rank=False)
        self.note_copies(by_size, only_on_first_rank=True)

    def hold_while_writing(self, size: int, only_on_first_rank: bool) -> None:
        """Records the copy of a device's storage that is on its way to a file."""
        entry = self._ledger.hold(size, on_device=False, category=COPIES_FOR_SAVING)
        self._ledger.release(entry)
        if only_on_first_rank:
            self._only_on_first_rank.append(entry.born)

    def peaks(self, scale: float) -> dict[Stretch, HostPeak]:
        """Gives the peak of each phase and step, in a model that is `scale` times as large."""
        self._name_the_other_copies()
        sizes = [int(entry.size * scale) for entry in self._entries]
        sizes_on_others = sizes.copy()
        for time in self._only_on_first_rank:
            sizes_on_others[time] = 0
        own = self._fullest_moments(sizes)
        others = self._fullest_moments(sizes_on_others) if self._only_on_first_rank else own
        return {stretch: HostPeak(own=own[stretch], others=others[stretch]) for stretch in own}

    def _name_the_other_copies(self) -> None:
        """All that a save puts on a GPU's host is a copy, such as those of the frozen weights in a checkpoint."""
        if self._is_on_cpu:
            return
        for stretch, start, end in self._stretches():
            if stretch in SAVE_STEPS:
                for entry in self._entries[start:end]:
                    entry.category = COPIES_FOR_SAVING

    def _stretches(self) -> list[tuple[Stretch, int, int]]:
        ends = [time for time, _ in self._begun[1:]] + [len(self._entries)]
        return [(stretch, start, end) for (start, stretch), end in zip(self._begun, ends, strict=True)]

    def _fullest_moments(self, sizes: list[int]) -> dict[Stretch, dict[str, int]]:
        held = held_over_time(self._entries, sizes)
        fullest: dict[Stretch, int] = {}
        for stretch, start, end in self._stretches():
            time = start + int(numpy.argmax(held[start:end]))
            if stretch not in fullest or held[time] > held[fullest[stretch]]:
                fullest[stretch] = time
        return {stretch: self._held_at(time, sizes) for stretch, time in fullest.items()}

    def _held_at(self, time: int, sizes: list[int]) -> dict[str, int]:
        held: Counter[str] = Counter()
        for entry in self._entries[: time + 1]:
            if entry.died is None or entry.died > time:
                held[entry.category] += sizes[entry.born]
        return dict(+held)  # without the categories that hold nothing
