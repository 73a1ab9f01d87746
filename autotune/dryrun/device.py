"""The device of a dry run."""

from autotune.dryrun.categories import Categories
from autotune.dryrun.ledger import Ledger
from autotune.dryrun.mode import ShapesOnly
from autotune.dryrun.recorder import Recorder
from autotune.dryrun.tally import Tally
from autotune.spec.dry_run import DryRequest
from autotune.spec.trace import Event
from autotune.training.devices.device import Device


class DryDevice(Device):
    """A device whose tensors have shapes and no values. It records their memory and the work done on them."""

    def __init__(self, request: DryRequest) -> None:
        is_cuda = request.trial.device == "cuda"
        self.request = request
        self.recorder = Recorder()
        self.ledger = Ledger(self.recorder, rounds_like_cuda=is_cuda)
        self.categories = Categories(self.ledger)
        self.tally = Tally(request, self.recorder, self.ledger)
        self.mode = ShapesOnly(is_cuda, self.ledger, self.categories, self.tally)
        self.name = str(self.mode.device)
        self.peak = 0
        self.peak_time = 0  # in the ledger's time

    def take_peak(self) -> int:
        peak, time = self.ledger.take_peak()
        if peak > self.peak:
            self.peak = peak
            self.peak_time = time
        return peak

    def synchronize(self) -> None:
        self.recorder.record(Event.SYNCHRONIZE)

    def highest(self, values: list[float]) -> list[float]:
        return values
