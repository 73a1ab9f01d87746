"""Sets the plans of several GPUs side by side, the best first."""

from dataclasses import dataclass

from autotune.inputs.inputs import Inputs
from autotune.report.shortfall import shortfall_of_plan
from autotune.spec.errors import BadInput, RunFailed
from autotune.spec.gpu import GpuSpec
from autotune.spec.notes import Note, NoteKind
from autotune.spec.prediction import ComparedGpu, PlanAnswer, Ranking
from autotune.spec.stop import StopReason
from autotune.spec.units import format_size
from autotune.tuning.plan_saving import with_notes

_STATUS_ORDER = ("ok", "nothing_fits", "cannot_run", "failed", "missing")


@dataclass
class Contestant:
    """One of the GPUs that are compared, and what is known of it so far."""

    inputs: Inputs
    card: GpuSpec
    folder: str  # of its own plan, relative to the comparison's
    plan: PlanAnswer | None = None
    is_kept: bool = False  # its plan is that of an earlier start
    error: BadInput | RunFailed | None = None


def compared(contestants: list[Contestant], stop: StopReason | None) -> PlanAnswer | None:
    """Gives the leading GPU's plan with the comparison in it, or None if no GPU has a plan."""
    plans = [each.plan for each in contestants if each.plan]
    if not plans:
        return None
    ranking = _ranking(contestants, plans[0])
    pairs = [(_row(each, stop), each.plan) for each in contestants]
    pairs.sort(key=lambda pair: _rank(pair[0], pair[1], ranking))
    rows = [row for row, _ in pairs]
    leader = next(plan for _, plan in pairs if plan)
    texts = _on_prices(contestants) + _on_differences(contestants, plans) + _on_gaps(contestants, rows)
    answer = leader.model_copy(update={"comparison": rows, "ranked_by": ranking})
    return with_notes(answer, [Note(NoteKind.COMPARISON, text) for text in texts])


def _row(contestant: Contestant, stop: StopReason | None) -> ComparedGpu:
    job, plan, error = contestant.inputs.job, contestant.plan, contestant.error
    name, price = contestant.card.name, job.one_price
    if plan:
        return ComparedGpu(
            gpu=name,
            gpus=plan.gpus,
            status=plan.status,
            price=price,
            seq_len=plan.seq_len,
            first=plan.shortlist[0] if plan.shortlist else None,
            shortfall=shortfall_of_plan(plan),
            is_cut_short=plan.is_cut_short,
            folder=contestant.folder,
        )
    row = ComparedGpu(gpu=name, gpus=job.gpus, status="missing", price=price)
    if error:
        status = "cannot_run" if isinstance(error, BadInput) else "failed"
        return row.model_copy(update={"status": status, "reason": str(error)})
    reason = f"It was not planned, because {stop.text}." if stop else "The comparison had not come to it yet."
    return row.model_copy(update={"reason": reason})


def _ranking(contestants: list[Contestant], plan: PlanAnswer) -> Ranking:
    if plan.find == "seq_len":  # speeds and costs at different lengths are those of different trainings
        return "seq_len"
    has_prices = contestants[0].inputs.job.price is not None
    return "cost" if has_prices and not _has_one_price_for_all(contestants) else "speed"


def _rank(row: ComparedGpu, plan: PlanAnswer | None, ranking: Ranking) -> tuple[float, ...]:
    """Gives a key by which the best comes first. Where nothing fits, that is the one which misses by the least."""
    status = _STATUS_ORDER.index(row.status)
    if plan and plan.closest:
        needed = plan.closest.peak_bytes + plan.closest.allowance_bytes
        return status, needed / (plan.setup.memory_bytes or needed)
    if not row.first:
        return (status,)
    length = (row.seq_len or 0) if ranking == "seq_len" else 0
    cost = (row.first.cost_per_billion_tokens or 0) if ranking != "speed" else 0
    return status, -length, cost, -row.first.predicted_tokens_per_s


def _has_one_price_for_all(contestants: list[Contestant]) -> bool:
    prices = {each.inputs.job.price for each in contestants}
    cards = {each.card.name for each in contestants}
    return None not in prices and len(prices) == 1 and len(cards) > 1


def _on_prices(contestants: list[Contestant]) -> list[str]:
    if not _has_one_price_for_all(contestants):
        return []
    example = ",".join(f"{name}=PRICE" for name in dict.fromkeys(each.card.name for each in contestants))
    return [
        "All these GPUs have the same price here, which they rarely do, so the costs do not show which is cheapest. "
        f"Give one for each: --price {example}"
    ]


def _on_differences(contestants: list[Contestant], plans: list[PlanAnswer]) -> list[str]:
    """Says what makes the rows less comparable than they look."""
    texts = []
    if len({plan.setup.global_batch for plan in plans}) > 1:
        texts.append("The global batch differs, as it follows the number of GPUs. Give --global-batch to fix it.")
    precisions = sorted({plan.setup.precision for plan in plans})
    if len(precisions) > 1:
        texts.append(f"Each GPU trains in its best precision: {' or '.join(precisions)}. Give --precision to fix it.")
    memory = contestants[0].inputs.job.memory
    if memory:
        texts.append(f"Every GPU has the job's memory limit of {format_size(memory)}, and not its own.")
    return texts


def _on_gaps(contestants: list[Contestant], rows: list[ComparedGpu]) -> list[str]:
    texts = [f"{row.label} has no plan. {row.reason}" for row in rows if row.reason]
    cut_short = ", ".join(row.label for row in rows if row.is_cut_short)
    if cut_short:
        texts.append(f"Cut short, so a full plan may find more: {cut_short}.")
    kept_folders = {each.folder for each in contestants if each.is_kept}
    kept = ", ".join(row.label for row in rows if row.folder in kept_folders)
    if kept:
        texts.append(f"Kept from an earlier start, as this one looked at less: {kept}.")
    return texts
