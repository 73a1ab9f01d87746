"""`autotune serve`: the folder, the token, the socket, and the app."""

import contextlib
import importlib.metadata
import os
import secrets
import socket
import sqlite3
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.requests import ClientDisconnect

from autotune.service.admission import Admission, Forbidden
from autotune.service.draft_routes import make_draft_router
from autotune.service.page.routes import make_page_router
from autotune.service.queue_runner import QueueRunner
from autotune.service.report_links import ReportLinks
from autotune.service.schedule_routes import make_schedule_router
from autotune.service.state import ADVICE_ON_DAMAGE, Full, State
from autotune.service.stopping import stopped_by_signals
from autotune.service.task_routes import make_task_router
from autotune.service.views import Views
from autotune.spec.errors import BadInput, explain
from autotune.store.stored import locked

_STATUS_OF_ERRORS: dict[type[Exception], int] = {
    ClientDisconnect: 400,
    Forbidden: 403,
    BadInput: 422,
    Full: 429,
    OSError: 507,
    sqlite3.OperationalError: 507,
}


def serve(folder: Path, host: str, port: int, admission: Admission, say: Callable[[str], None]) -> None:
    """Runs the service in `folder`, until it is stopped."""
    folder = folder.resolve()
    with locked(folder, "service"), _listening(host, port) as listener:
        is_queue_lost = not (folder / "service.db").exists() and (folder / "files").exists()
        state = State(folder / "service.db")
        given = os.environ.pop("AUTOTUNE_TOKEN", "").strip()  # so that no job inherits it
        token = given or _stored_token(folder / "token")
        (folder / "files").mkdir(exist_ok=True)
        os.chdir(folder / "files")  # where a job's relative paths lead
        host_in_url = f"[{host}]" if ":" in host else host
        address = f"http://{host_in_url}:{listener.getsockname()[1]}"
        say(f"Serving {folder} at {address}")
        say("The token is AUTOTUNE_TOKEN." if given else f"Token: {token}\nOpen {address}/#token={token}")
        if is_queue_lost:
            say(
                "service.db was missing, so the queue and the schedules start empty. Earlier results are still in "
                "their folders. To list them again, stop the service and restore that file."
            )
        runner = QueueRunner(state, folder, admission.own_keys, admission.max_job_seconds)
        _run(make_app(state, runner, admission, token), listener, runner)


def _run(app: FastAPI, listener: socket.socket, runner: QueueRunner) -> None:
    """Answers requests and works through the queue, until a stop signal comes."""
    server = _Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5))
    with stopped_by_signals() as stop, runner.working():

        def close_when_stopped() -> None:
            stop.wait()
            runner.close()  # at once, for the job must not wait for the last requests
            server.should_exit = True

        threading.Thread(target=close_when_stopped, daemon=True).start()
        server.run([listener])


class _Server(uvicorn.Server):
    """A server that leaves the signals to us, because uvicorn's own list lacks SIGHUP."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def make_app(state: State, runner: QueueRunner, admission: Admission, token: str) -> FastAPI:
    """Makes the app. Only its page and its health need no token."""
    version = importlib.metadata.version("deepspeed-autotune")
    # FastAPI's own pages of docs load their scripts from the internet, which a cluster may not reach.
    app = FastAPI(title="deepspeed-autotune", version=version, docs_url=None, redoc_url=None)
    links = ReportLinks(token)

    async def check_token(
        given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    ) -> None:
        if not given or not secrets.compare_digest(given.credentials.encode(), token.encode()):
            detail = "The token is missing or wrong. Send `Authorization: Bearer TOKEN`, or set AUTOTUNE_TOKEN."
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Tells that the service is up."""
        return {"status": "ok"}

    def answer(request: Request, error: Exception) -> JSONResponse:
        status = next(status for kind, status in _STATUS_OF_ERRORS.items() if isinstance(error, kind))
        return JSONResponse({"detail": explain(error).encode(errors="replace").decode()}, status)

    def answer_for_the_database(request: Request, error: Exception) -> JSONResponse:
        return JSONResponse({"detail": f"The service's service.db is damaged ({error}). {ADVICE_ON_DAMAGE}"}, 503)

    def answer_for_a_bug(request: Request, error: Exception) -> JSONResponse:
        detail = f"The service failed on this request ({type(error).__name__}). Its output has the details."
        return JSONResponse({"detail": detail}, 500)

    app.include_router(make_page_router(state, runner, links))
    for router in (
        make_task_router(state, runner, admission, Views(state, runner, links)),
        make_schedule_router(state, runner, admission),
        make_draft_router(runner, admission),
    ):
        app.include_router(router, dependencies=[Depends(check_token)])
    for kind in _STATUS_OF_ERRORS:
        app.add_exception_handler(kind, answer)
    app.add_exception_handler(sqlite3.DatabaseError, answer_for_the_database)
    app.add_exception_handler(Exception, answer_for_a_bug)
    return app


def _listening(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise BadInput(f"port: cannot listen on {host}:{port} ({cause}). Give another --port or --host.") from None


def _stored_token(path: Path) -> str:
    """Gives a token that outlasts a restart, so that clients who are waiting can go on."""
    with contextlib.suppress(FileNotFoundError):
        token = path.read_text(errors="replace").strip()
        if not token.isascii() or not token.isprintable():
            raise BadInput(f"{path}: is damaged. Delete it, and the service makes a new token.")
        if token:
            return token
    path.touch(0o600)
    token = secrets.token_urlsafe(24)
    path.write_text(token)
    return token
