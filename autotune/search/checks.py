"""Which same-model checks a confirmation needs, and what those that have run show.

A contender is held to the plainest one that learned. Where all have a new knob on, a plain config is run only for that.
If the machine cannot hold that one, the checks are made on shorter sequences.
"""

from autotune.knobs.build import build_trial
from autotune.knobs.space import Space
from autotune.search import same_model
from autotune.search.contender import Contender
from autotune.search.lengths import CHECKED_UPDATES
from autotune.search.same_model import Plainness
from autotune.spec.data import Candidate
from autotune.spec.record import Record
from autotune.spec.setup import Setup
from autotune.spec.trial import CHECK_ACCUMULATION, Trial, TrialLength

_CHECK = TrialLength(
    warm_up=1, least_timed=CHECKED_UPDATES - 1, most_timed=CHECKED_UPDATES - 1, most_accumulation=CHECK_ACCUMULATION
)
_SHORTENING = 8  # each failed attempt costs a trial, so the steps are large
_MAX_REFERENCE_ATTEMPTS = 3
_MIN_CHECK_LENGTH = 512  # below this, it is not the sequence that fills the memory


class Checks:
    """The checks of the contenders that have one update rule. Making this puts out those that fail theirs."""

    def __init__(self, space: Space, peers: list[Contender], attempts: list[Record]) -> None:
        """`attempts` are the checks of plain configs that were run only as a reference."""
        self._space, self._setup = space, space.setup
        self._peers = sorted(peers, key=lambda peer: (self._plainness(peer), not space.is_baseline(peer.found.knobs)))
        self._attempts = attempts
        self._extra_reference = next((attempt for attempt in attempts if attempt.status == "ok"), None)
        self._seq_len = self._setup.seq_len
        if self._extra_reference:
            self._seq_len = self._extra_reference.checked_seq_len or self._seq_len
        self._reference = self._find_reference()
        self._put_out_those_that_disagree()

    def next_trial(self, running: list[Contender]) -> Trial | None:
        """Gives the next check that these contenders need, or None."""
        wanted = [contender for contender in running if contender in self._peers]
        if not wanted or not self._setup.can_check:
            return None
        with_new_knobs = [contender for contender in wanted if self._has_new_knobs(contender.found.knobs)]
        if with_new_knobs and not self._extra_reference and not self._plain_peer_will_do():
            attempt = self._next_attempt(with_new_knobs[0].found.knobs)
            if attempt:
                return attempt
        unchecked = [contender for contender in self._with_a_reference(wanted) if not self._check_of(contender)]
        return check_trial(self._setup, unchecked[0].found.knobs, self._seq_len) if unchecked else None

    def could_ride_along(self, contender: Contender) -> bool:
        """Tells whether the contender's next timed launch should begin with its check."""
        if not self._setup.can_check or self._setup.script or self._seq_len != self._setup.seq_len:
            return False
        has_a_reference = len(self._peers) > 1 or self._has_new_knobs(contender.found.knobs)
        has_failed_so = any(mishap.checked_updates for mishap in contender.mishaps)
        return has_a_reference and not has_failed_so and not self._check_of(contender)

    def evidence(self, contender: Contender) -> str | None:
        """Says why the contender is known to train the same model, or gives None if that was not checked."""
        check, witness = self._passed_check(contender), self._reference
        if not check or not witness:
            return None
        if witness.number == contender.found.number:
            others = (self._passed_check(peer) for peer in self._peers if peer is not contender and not peer.out)
            witness = next(filter(None, others), None)
        if not witness or (self._has_new_knobs(check.knobs) and self._has_new_knobs(witness.knobs)):
            return None  # two configs with new knobs may be wrong in the same way
        text = f"its loss falls as that of trial {witness.number} does, from the same weights"
        if same_model.can_compare_gradients(check, witness):
            text += ", and their gradients have the same norm"
        if self._seq_len != self._setup.seq_len:
            text += f" (on {self._seq_len} tokens, because no plain config fits at the full length)"
        return text

    # What has run

    def _check_of(self, contender: Contender) -> Record | None:
        """Gives its latest check that saw the same samples as the others, under its trial's number in the search."""
        comparable = [check for check in contender.checks if self._is_comparable(check)]
        return comparable[-1].model_copy(update={"number": contender.found.number}) if comparable else None

    def _is_comparable(self, check: Record) -> bool:
        if check.checked_seq_len:
            return check.checked_seq_len == self._seq_len
        # Release 0.1.0 made it, and gave each rank a sample of its own.
        all_checks = [*self._attempts, *(each for peer in self._peers for each in peer.checks)]
        if not any(each.checked_seq_len for each in all_checks):
            return True
        ranks_with_todays_samples = 1 if self._setup.factory else 2
        return self._setup.dims.ranks <= ranks_with_todays_samples and self._seq_len == self._setup.seq_len

    def _passed_check(self, contender: Contender) -> Record | None:
        check = self._check_of(contender)
        return check if check and check.status == "ok" else None

    def _find_reference(self) -> Record | None:
        checks = filter(None, [self._extra_reference, *map(self._check_of, self._peers)])
        return next((check for check in checks if same_model.can_be_reference(check, self._setup.precision)), None)

    def _put_out_those_that_disagree(self) -> None:
        for peer in self._peers:
            check = self._passed_check(peer)
            if check and self._reference:
                reason = same_model.disagreement(check, self._reference, self._setup.precision)
                if reason:
                    peer.put_out([each for each in peer.checks if self._is_comparable(each)][-1], "wrong", reason)

    # What is still to run

    def _with_a_reference(self, wanted: list[Contender]) -> list[Contender]:
        """Gives these, and a reference for them if none of them will do as one. One alone is not checked."""
        if self._extra_reference:
            return wanted
        if len(self._peers) < 2:
            return []
        has_plainer_peer = self._plainness(self._peers[0]) < min(map(self._plainness, wanted))
        may_be_wrong_alike = all(self._has_new_knobs(each.found.knobs) for each in wanted)
        if len(wanted) == 1 or (may_be_wrong_alike and has_plainer_peer):
            return [*wanted, next(peer for peer in self._peers if peer not in wanted)]
        return wanted

    def _plain_peer_will_do(self) -> bool:
        plainest = self._peers[0]
        has_failed = self._check_of(plainest) and not self._passed_check(plainest)
        return not self._has_new_knobs(plainest.found.knobs) and not has_failed

    def _next_attempt(self, knobs: Candidate) -> Trial | None:
        """Gives a check of a plain config that stands for these knobs, unless there is none or it cannot run."""
        # A check's gradient is the same for any global batch, and the job's may be too small for a replica per rank.
        setup = self._setup.model_copy(update={"global_batch": 2 * self._setup.dims.ranks})
        plain = same_model.plain_twin(knobs, self._space, setup)
        seq_len = self._length_to_attempt()
        if not plain or not seq_len:
            return None
        return check_trial(setup, plain, seq_len).model_copy(update={"is_reference": True})

    def _length_to_attempt(self) -> int | None:
        if not self._attempts:
            return self._setup.seq_len
        last = self._attempts[-1]
        # A factory makes its own batches, whose length we cannot change.
        if not last.out_of_memory or self._setup.factory or len(self._attempts) >= _MAX_REFERENCE_ATTEMPTS:
            return None
        shorter = (last.checked_seq_len or 0) // _SHORTENING
        shorter -= shorter % self._setup.dims.ranks  # so that any sequence parallel size divides it
        return shorter if shorter >= _MIN_CHECK_LENGTH else None

    def _has_new_knobs(self, knobs: Candidate) -> bool:
        return bool(same_model.new_knobs(knobs, self._space.baseline))

    def _plainness(self, contender: Contender) -> Plainness:
        return same_model.plainness(contender.found.knobs, self._space.baseline)


def check_trial(setup: Setup, knobs: Candidate, seq_len: int | None = None) -> Trial:
    """Makes a trial of a few updates on the same samples. The fit is not in question here, so it has no limit."""
    trial = build_trial(setup, knobs, _CHECK, purpose="check")
    return trial.model_copy(update={"memory_bytes": None, "seq_len": seq_len or setup.seq_len})
