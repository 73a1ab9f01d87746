"""From a run's records to its outcome."""

from typing import Literal

from autotune.export.command.steps import script_steps
from autotune.knobs.build import build_config
from autotune.knobs.families.compile import COMPILE
from autotune.knobs.space import Space
from autotune.knobs.steps import factory_steps, outside_config
from autotune.predict import fit
from autotune.search.advisor import Advisor
from autotune.search.agreement import disagreement, note_on_disagreement, without_dry_runs
from autotune.search.confirm import Confirmation, standing_confirmation
from autotune.search.contender import Contender
from autotune.search.crashes import Crashes
from autotune.search.earlier_answer import earlier_effects
from autotune.search.effects import alternatives, front, knob_effects
from autotune.search.verdict import notes_on_retries
from autotune.spec.data import Config
from autotune.spec.estimate import Estimate
from autotune.spec.notes import Note, NoteKind, note_fields, notes_of
from autotune.spec.optimizers import change_of_algorithm, optimizer_in
from autotune.spec.outcome import Best, Closest, Effect, Outcome, RunStatus
from autotune.spec.record import Record
from autotune.spec.setup import Setup
from autotune.spec.stop import StopCause, StopReason
from autotune.spec.units import format_size

_COMPILE_LEFT_OUT = (
    "Compile was left out, because it takes minutes, which this run's budget did not have. "
    "To try it, run again with more --trials or --time, or give --set compile=true."
)


def conclude(
    advisor: Advisor,
    records: list[Record],
    reason: StopReason,
    status: RunStatus | None,
    advice: list[str],
    earlier: Outcome | None = None,
) -> Outcome:
    """Gives the run's answer. `status` is given where the way that the run ended decides it.

    `earlier` is the answer of an earlier start, whose dry runs may have shown effects that the advisor's do not.
    """
    space = advisor.space
    notes = _notes_on_crashes(space, records) + space.setup.assumptions + space.notes + _dry_run_notes(advisor)
    if disagreeing := disagreement(records):
        notes.insert(0, note_on_disagreement(disagreeing))
        records, earlier = without_dry_runs(records), None
    confirmation = standing_confirmation(space, records)
    searched = _search_records(space, records)
    outcome = Outcome(
        status=status or "failed",
        baseline=confirmation.baseline.summary() if confirmation.baseline else _baseline_record(space, searched),
        trials=searched,
        confirmation=[record for record in records if record.purpose != "search"],
        front=front(searched),
        setup=space.setup,
        **reason.fields(),
        **note_fields(notes),
    )
    winner = confirmation.winner()
    if not winner:
        return _without_a_winner(space, outcome, status, advice)
    outcome = _with_winner(advisor, confirmation, winner, outcome, earlier_effects(earlier, winner.found))
    return outcome.model_copy(update={"status": status or "ok"})


def _search_records(space: Space, records: list[Record]) -> list[Record]:
    """Gives the search's records. One that a later trial put out says so."""
    contenders = Confirmation(space, records).contenders.values()
    amended = {contender.found.number: contender.out for contender in contenders if contender.out}
    return [amended.get(record.number, record) for record in records if record.purpose == "search"]


def _baseline_record(space: Space, searched: list[Record]) -> Record | None:
    tries = [record for record in searched if space.is_baseline(record.knobs)]
    return max(tries, key=lambda record: record.finished, default=None)


def _with_winner(
    advisor: Advisor, confirmation: Confirmation, winner: Contender, outcome: Outcome, known_effects: list[Effect]
) -> Outcome:
    space, record = advisor.space, winner.summary()
    config = build_config(space.setup, record.knobs)
    best = Best(
        **dict(record.model_copy(update={"status": "ok", "reason": None})),
        ds_config=config,
        outside_config=_steps_for_the_user(space.setup, record, config),
        confirmed=winner.is_confirmed,
        fit_shown_at=winner.fit_shown_at,
        same_model=confirmation.same_model(winner) or "not checked",
    )
    sound = [record for record in outcome.trials if record.status != "wrong"]
    effects = knob_effects(advisor, winner.found, sound, confirmation.ranking.noise.deviation, known_effects)

    notes = notes_of(outcome)
    change = change_of_algorithm(optimizer_in(best.knobs), optimizer_in(space.baseline))
    if change:
        notes.insert(0, change)
    notes += _notes_on_room(winner.found.estimate, space.setup)
    notes += [_note_on_mishap(mishap) for mishap in winner.mishaps if mishap.has_crashed]
    unknown = alternatives(space, best.knobs, sound).keys() - {effect.knob for effect in effects}
    if COMPILE.name in unknown and not _has_compiled(outcome.trials):
        unknown.remove(COMPILE.name)
        notes.append(Note(NoteKind.NOT_SEARCHED, _COMPILE_LEFT_OUT))
    if unknown:
        text = f"No trial or dry run shows the effect of {', '.join(sorted(unknown))}."
        notes.append(Note(NoteKind.NO_EVIDENCE, text))
    return outcome.model_copy(
        update={"best": best, "speed_up": confirmation.speed_up(winner), "effects": effects, **note_fields(notes)}
    )


def _has_compiled(trials: list[Record]) -> bool:
    return any(COMPILE.is_on(record.knobs) for record in trials)


def _note_on_mishap(record: Record) -> Note:
    text = f"The answer's config failed once, in trial {record.number}: {record.reason} (see {record.log})"
    return Note(NoteKind.ASSUMPTION, f"{text}. That was taken for a passing fault.")


def _notes_on_crashes(space: Space, records: list[Record]) -> list[Note]:
    crashes = Crashes(space)
    for record in records:
        if record.purpose == "search" and record.launched:
            crashes.learn(record)
    return crashes.notes()


def _notes_on_room(estimate: Estimate | None, setup: Setup) -> list[Note]:
    """Warns of a winner that ran in its trials, but to which the model of the allocator gives little or no room."""
    if not estimate or estimate.is_rough or estimate.caveat or setup.on_cpu or not setup.memory_bytes:
        return []
    needed = fit.least_memory(estimate, setup)
    if needed <= fit.TIGHT_SHARE * setup.memory_bytes:
        return notes_on_retries(estimate, "The answer")
    text = (
        f"The answer ran, but it is tight: with fragmentation, it should need {format_size(needed)} of "
        f"{format_size(setup.memory_bytes)}. A lower --memory finds a config with more room."
    )
    return [Note(NoteKind.ASSUMPTION, text), *notes_on_retries(estimate, "It")]


def _without_a_winner(space: Space, outcome: Outcome, status: RunStatus | None, advice: list[str]) -> Outcome:
    """That nothing fits is said only where memory was the trouble."""
    tried = [record for record in outcome.trials if record.launched and space.obeys_pins(record.knobs)]
    wrong = next((record for record in tried if record.status == "wrong"), None)
    if wrong and not status:
        return _with_reason(outcome, f"Trial {wrong.number} fits, but does not train properly: {wrong.reason}")
    closest = find_closest(space, outcome.trials)
    if closest:
        notes = notes_of(outcome)
        unclear = next((record for record in tried if record.status in ("timeout", "failed")), None)
        if unclear:
            text = f"Trial {unclear.number} may fit, but ended as {unclear.status}: {unclear.reason}"
            notes.insert(0, Note(NoteKind.NO_EVIDENCE, text))
        return outcome.model_copy(
            update={"status": status or "nothing_fits", "closest": closest, "advice": advice, **note_fields(notes)}
        )
    if not status and not tried and any(record.trained for record in outcome.trials):
        text = f"Only the baseline ran, and --set rules it out: {outcome.reason}. Give more trials or time."
        return _with_reason(outcome, text, *outcome.stop_causes)
    return outcome


def _with_reason(outcome: Outcome, text: str, *earlier_causes: StopCause) -> Outcome:
    return outcome.model_copy(update=StopReason((*earlier_causes, StopCause.NO_WINNER), text).fields())


def _steps_for_the_user(setup: Setup, record: Record, config: Config) -> list[str]:
    if setup.script:
        return script_steps(setup, record.knobs, config, record.environment)
    if setup.factory:
        return factory_steps(setup, record.knobs, config, record.environment)
    return outside_config(setup, record.knobs, config, record.environment)


def find_closest(space: Space, records: list[Record]) -> Closest | None:
    """Gives the trial that missed by the least, of those that ran out of memory."""
    misses = [_miss(record, space.setup) for record in records if record.launched and record.out_of_memory]
    return min(misses, key=lambda miss: (not space.obeys_pins(miss.knobs), miss.missed_by_bytes), default=None)


def _miss(record: Record, setup: Setup) -> Closest:
    """A trial shows only what was needed until it ran out, so its dry run may know of more."""
    estimate = record.estimate and record.estimate.without_save()
    where: Literal["device", "host"]
    if record.status == "oom":
        where = "device"
        needed = max(record.peak_bytes or 0, estimate.peak_bytes if estimate else 0)
        limit = record.cap_bytes or fit.room_for_tensors(setup) or 0
    else:
        where = "host"
        needed = max(record.host_peak_bytes or 0, estimate.host_peak_bytes if estimate else 0)
        limit = setup.host_memory_bytes or needed
    missed_by = max(0, needed - limit)
    return Closest(
        number=record.number, knobs=record.knobs, where=where, needed_bytes=needed, missed_by_bytes=missed_by
    )


def _dry_run_notes(advisor: Advisor) -> list[Note]:
    texts = []
    if advisor.explorer.failed:
        _, reason = next(iter(advisor.explorer.failed.values()))
        texts.append(f"Some configs could not be dry-run, so only trials judged them: {reason}")
    causes = {found.caveat_cause for found in advisor.explorer.found.values() if found.caveat_cause}
    texts += [f"Only trials judged some configs: {cause}." for cause in sorted(causes)]
    return [Note(NoteKind.NO_EVIDENCE, text) for text in texts]
