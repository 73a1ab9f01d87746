"""`autotune serve`."""

from pathlib import Path
from typing import Annotated

import typer

from autotune.cli import options
from autotune.spec.errors import BadInput
from autotune.spec.units import parse_duration


@options.with_job_options
def serve(
    *,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free port.")] = 8642,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the queue and the results.")] = Path("runs/service"),
    allow_code: Annotated[
        bool, typer.Option("--allow-code", help="Let whoever has the token run scripts and factories as you.")
    ] = False,
    webhook_host: Annotated[
        list[str] | None, typer.Option(metavar="HOST", help="A host that sweeps' webhooks may call. Repeatable.")
    ] = None,
    max_time: Annotated[
        str | None, typer.Option(metavar="DURATION", help="The longest time for any job, like 2h (default: no limit).")
    ] = None,
    job_options: options.JobOptions,
) -> None:
    """Start the tuning service and its web page. Its token is AUTOTUNE_TOKEN, or one that it prints."""
    from autotune.service import server
    from autotune.service.admission import Admission

    nvme_path = job_options.get("nvme_path")
    admission = Admission(
        allow_code=allow_code,
        webhook_hosts=tuple(webhook_host or ()),
        ray_address=job_options.get("ray_address"),
        nvme_path=str(Path(nvme_path).absolute()) if nvme_path else None,
        max_job_seconds=None if max_time is None else _seconds(max_time),
    )
    server.serve(out.expanduser(), host, port, admission, typer.echo)
    raise typer.Exit(options.EXIT_STATUS["interrupted"])


def _seconds(max_time: str) -> float:
    try:
        return parse_duration(max_time)
    except BadInput as error:
        raise BadInput(f"--max-time: {error}") from None
