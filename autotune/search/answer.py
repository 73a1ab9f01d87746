"""From a run's records to its outcome."""

from autotune.search.advisor import Advisor
from autotune.search.confirm import Confirmation, standing_confirmation
from autotune.search.effects import alternatives, front, knob_effects
from autotune.spec import fit
from autotune.spec.data import Config
from autotune.spec.ds_config import build_config
from autotune.spec.optimizers import change_of_algorithm
from autotune.spec.outcome import Best, Closest, Outcome, RunStatus
from autotune.spec.outside_config import outside_config
from autotune.spec.record import Record
from autotune.spec.script_steps import script_steps
from autotune.spec.setup import Setup
from autotune.spec.space import Space


def conclude(
    advisor: Advisor, records: list[Record], reason: str, status: RunStatus | None, advice: list[str]
) -> Outcome:
    """`status` is given where the way that the run ended decides it."""
    space, confirmation = advisor.space, standing_confirmation(advisor.space, records)
    amended = {entrant.found.number: entrant.out for entrant in Confirmation(space, records).entrants.values()}
    searched = [amended.get(record.number) or record for record in records if record.purpose == "search"]
    baselines = [record for record in searched if record.knobs == space.baseline]
    baseline = max(baselines, key=lambda record: record.finished, default=None)
    outcome = Outcome(
        status=status or "failed",
        reason=reason,
        baseline=confirmation.baseline.summary() if confirmation.baseline else baseline,
        trials=searched,
        confirmation=[record for record in records if record.purpose != "search"],
        front=front(searched),
        setup=space.setup,
        notes=space.setup.notes + space.notes + _dry_run_notes(advisor),
    )
    if winner := confirmation.winner():
        record = winner.summary()
        config = build_config(space.setup, record.knobs)
        best = Best(
            **dict(record.model_copy(update={"status": "ok", "reason": None})),
            ds_config=config,
            outside_config=_outside_config(space.setup, record, config),
            confirmed=bool(winner.runs),
            same_model=confirmation.same_model(winner) or "not checked",
        )
        sound = [record for record in searched if record.status != "wrong"]
        effects = knob_effects(advisor, winner.found, sound, confirmation.between_runs()[0])
        changes: Config = {"best": best, "speed_up": confirmation.speed_up(winner), "effects": effects}
        warning = change_of_algorithm(best.knobs.get("optimizer"), space.baseline.get("optimizer"))
        unknown = alternatives(space, best.knobs, sound).keys() - {effect.knob for effect in effects}
        lacking = unknown and f"No trial or dry run shows the effect of {', '.join(sorted(unknown))}."
        changes["notes"] = [note for note in (warning, *outcome.notes, lacking) if note]
        return outcome.model_copy(update=changes | {"status": status or "ok"})
    return outcome.model_copy(update=_without_a_winner(space, outcome, status, advice))


def _without_a_winner(space: Space, outcome: Outcome, status: RunStatus | None, advice: list[str]) -> Config:
    """Fields of the outcome. That nothing fits is said only where memory was the trouble."""
    tried = [record for record in outcome.trials if record.launched and space.obeys_pins(record.knobs)]
    wrong = next((record for record in tried if record.status == "wrong"), None)
    if wrong and not status:
        return {"reason": f"Trial {wrong.number} fits, but does not train properly: {wrong.reason}"}
    if closest := find_closest(space, outcome.trials):
        doubtful = [record for record in tried if record.status in ("timeout", "failed")][:1]
        notes = [f"Trial {r.number} may fit, but ended as {r.status}: {r.reason}" for r in doubtful]
        found = {"closest": closest, "advice": advice, "notes": notes + outcome.notes}
        return found | {"status": status or "nothing_fits"}
    if not status and not tried and any(record.trained for record in outcome.trials):
        return {"reason": f"Only the baseline ran, and --set rules it out: {outcome.reason}. Give more trials or time."}
    return {}


def _outside_config(setup: Setup, record: Record, config: Config) -> list[str]:
    if setup.script and setup.script.survey:
        return script_steps(setup.script.survey, record.knobs, config, record.environment)
    steps = outside_config(record.knobs, config, record.environment)
    if setup.factory:  # its model is built whole, and checkpointed by `initialize`
        kept = [step for step in steps if step.startswith(("optimizer", "environment"))]
        return ["engine: result.initialize(model) sets checkpointing, attention, compile and the optimizer", *kept]
    return steps


def find_closest(space: Space, records: list[Record]) -> Closest | None:
    """Of the trials that ran out of memory, the one that missed by the least."""
    setup, misses = space.setup, []
    for record in records:
        if record.launched and record.out_of_memory:
            estimate = record.estimate
            if record.status == "oom":
                needed = max(record.peak_bytes or 0, estimate.peak_bytes if estimate else 0)
                limit = record.cap_bytes or fit.room_for_tensors(setup) or 0
            else:
                needed = max(record.host_peak_bytes or 0, estimate.host_peak_bytes if estimate else 0)
                limit = setup.host_memory_bytes or needed
            where = "device" if record.status == "oom" else "host"
            fields = {"number": record.number, "knobs": record.knobs, "where": where, "needed_bytes": needed}
            misses.append(Closest.model_validate(fields | {"missed_by_bytes": max(0, needed - limit)}))
    return min(misses, key=lambda miss: (not space.obeys_pins(miss.knobs), miss.missed_by_bytes), default=None)


def _dry_run_notes(advisor: Advisor) -> list[str]:
    reasons = [reason for _, reason in advisor.scout.failed.values()]
    caveats = {estimate.caveat for estimate in advisor.scout.found.values() if estimate.caveat}
    notes = [f"Some candidates could not be dry-run, so only trials judged them: {reason}" for reason in reasons[:1]]
    return notes + [f"Only trials judged some candidates: {caveat.split(', so ')[0]}." for caveat in sorted(caveats)]
