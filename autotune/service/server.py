"""`autotune serve`: the folder, the token, the socket, and the app."""

import contextlib
import importlib.metadata
import importlib.resources
import os
import secrets
import socket
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.requests import ClientDisconnect

from autotune.service.admission import Admission, Forbidden
from autotune.service.queue_runner import QueueRunner
from autotune.service.routes import make_router
from autotune.service.state import Full, State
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
        state = State(folder / "service.db")
        given = os.environ.pop("AUTOTUNE_TOKEN", "").strip()  # so that no job inherits it
        token = given or _stored_token(folder / "token")
        (folder / "files").mkdir(exist_ok=True)
        os.chdir(folder / "files")  # where a job's relative paths lead
        host_in_url = f"[{host}]" if ":" in host else host
        address = f"http://{host_in_url}:{listener.getsockname()[1]}"
        say(f"Serving {folder} at {address}")
        say("The token is AUTOTUNE_TOKEN." if given else f"Token: {token}\nOpen {address}/#token={token}")
        runner = QueueRunner(state, folder, admission.own_keys)
        config = uvicorn.Config(
            make_app(state, runner, admission, token), log_level="warning", timeout_graceful_shutdown=5
        )
        with runner.working():
            uvicorn.Server(config).run([listener])


def make_app(state: State, runner: QueueRunner, admission: Admission, token: str) -> FastAPI:
    """Makes the app. Only its page and its health need no token."""
    app = FastAPI(title="deepspeed-autotune", version=importlib.metadata.version("deepspeed-autotune"))
    page = (importlib.resources.files(__package__) / "page.html").read_text()

    async def check_token(
        given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    ) -> None:
        if not given or not secrets.compare_digest(given.credentials.encode(), token.encode()):
            detail = "The token is missing or wrong. Send `Authorization: Bearer TOKEN`, or set AUTOTUNE_TOKEN."
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/", include_in_schema=False)
    async def home() -> HTMLResponse:
        return HTMLResponse(page, headers={"X-Frame-Options": "DENY"})

    def answer(request: Request, error: Exception) -> JSONResponse:
        status = next(status for kind, status in _STATUS_OF_ERRORS.items() if isinstance(error, kind))
        return JSONResponse({"detail": explain(error).encode(errors="replace").decode()}, status)

    app.include_router(make_router(state, runner, admission), dependencies=[Depends(check_token)])
    for kind in _STATUS_OF_ERRORS:
        app.add_exception_handler(kind, answer)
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
        token = path.read_text().strip()
        if token:
            return token
    path.touch(0o600)
    token = secrets.token_urlsafe(24)
    path.write_text(token)
    return token
