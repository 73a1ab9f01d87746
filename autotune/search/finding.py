"""What a dry run has shown of a change."""

from dataclasses import dataclass, replace

from autotune.predict import fit
from autotune.search.changes import Change
from autotune.spec.estimate import Estimate
from autotune.spec.remedy import Remedy
from autotune.spec.setup import Setup

_AS_FAST = 0.97  # screening can be off by as much


@dataclass(frozen=True)
class Finding:
    """A change with its dry run."""

    change: Change
    setup: Setup
    estimate: Estimate

    @property
    def needed_bytes(self) -> int:
        """The least memory of a device."""
        return fit.least_memory(self.estimate, self.setup)

    @property
    def load(self) -> float:
        """The share of the tighter limit that is taken."""
        return fit.share_of_limit(self.estimate, self.setup)

    @property
    def has_room(self) -> bool:
        """Whether it fits, and is not tight."""
        return self.load <= fit.TIGHT_SHARE

    @property
    def speed(self) -> float:
        """The predicted tokens a second."""
        return self.setup.tokens_per_update / self.estimate.step_seconds

    def is_needless_beside(self, other: "Finding") -> bool:
        """Tells whether a part of this change already fits as well, and is as fast."""
        is_as_good = other.load <= 1 and (other.has_room or not self.has_room) and other.speed >= _AS_FAST * self.speed
        return is_as_good and other.change != self.change and self.change | other.change == self.change

    def corrected(self, screened: Estimate, exact: "Finding") -> "Finding":
        """Takes a rough finding to be off by as much as `screened` is, which is the miniature's estimate of `exact`."""
        estimate = self.estimate
        if not estimate.is_rough:
            return self
        memory_ratio = (exact.needed_bytes - fit.outside_allocator(exact.setup)) / screened.peak_bytes
        retries = exact.estimate.predicted_seconds.get("allocator_retries", 0)
        time_ratio = (exact.estimate.step_seconds - retries) / screened.step_seconds
        figures = {
            "least_memory_bytes": int(estimate.peak_bytes * memory_ratio) + fit.outside_allocator(self.setup),
            "predicted_seconds": {part: seconds * time_ratio for part, seconds in estimate.predicted_seconds.items()},
            "host_peak_bytes": _on_the_host(estimate, screened, exact.estimate),
        }
        return replace(self, estimate=estimate.model_copy(update=figures))

    def remedy_for(self, before: "Finding") -> Remedy:
        """Gives the finding as it is stored."""
        has_limit = self.setup.memory_bytes or self.setup.host_memory_bytes
        return Remedy(
            knobs={
                name: value for name, value in self.change.knobs.items() if before.estimate.knobs.get(name) != value
            },
            job=self.change.job,
            ds_config=self.change.ds_config,
            changes_training=self.change.changes_training,
            least_memory_bytes=self.needed_bytes,
            host_peak_bytes=self.estimate.host_peak_bytes,
            saved_bytes=before.needed_bytes - self.needed_bytes,
            saved_host_bytes=before.estimate.host_peak_bytes - self.estimate.host_peak_bytes,
            fits=self.load <= 1 if has_limit else None,
            tight=fit.is_tight(self.estimate, self.setup),
            speed_ratio=self.speed / before.speed,
            is_rough=self.estimate.is_rough,
            caveat=self.estimate.caveat,
        )


def _on_the_host(rough: Estimate, screened: Estimate, exact: Estimate) -> int:
    """Corrects only a host that shrinks. One that grows holds other things, of which the error tells nothing."""
    if rough.host_peak_bytes > screened.host_peak_bytes or not screened.host_peak_bytes:
        return rough.host_peak_bytes
    return rough.host_peak_bytes * exact.host_peak_bytes // screened.host_peak_bytes
