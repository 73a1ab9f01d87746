"""The routes that a browser follows by itself. They load nothing from outside the service."""

import importlib.resources
from pathlib import PurePath

import jinja2
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import FileResponse, HTMLResponse, PlainTextResponse

from autotune.service.queue_runner import QueueRunner
from autotune.service.report_links import ReportLinks, linked_file
from autotune.service.route_parts import SANDBOX
from autotune.service.state import State

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".log": "text/plain"}
_OWN_FILES_ONLY = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Frame-Options": "DENY",
    "Cache-Control": "no-cache",  # or an upgrade would leave browsers with a mix of two releases
}
_FOR_A_LINKED_FILE = SANDBOX | {"Referrer-Policy": "no-referrer", "Cache-Control": "no-cache"}
_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("autotune.service", "page"), autoescape=True)


def make_page_router(state: State, runner: QueueRunner, links: ReportLinks) -> APIRouter:
    """Makes the routes that need no token."""
    router = APIRouter(include_in_schema=False)
    folder = importlib.resources.files(__package__) / "static"
    own_files = {file.name: file.read_bytes() for file in folder.iterdir()}

    @router.get("/")
    async def home() -> Response:
        return await own_file("index.html")

    @router.get("/static/{name}")
    async def own_file(name: str) -> Response:
        if name not in own_files:
            raise HTTPException(404, "The page has no such file.")
        return Response(own_files[name], media_type=_MEDIA_TYPES[PurePath(name).suffix], headers=_OWN_FILES_ONLY)

    @router.get("/docs")
    @router.get("/redoc")
    def list_routes(request: Request) -> HTMLResponse:
        page = _TEMPLATES.get_template("docs.html").render(api=request.app.openapi())
        return HTMLResponse(page, headers=_OWN_FILES_ONLY)

    @router.get("/reports/{id}/{ticket}/{name:path}")
    def follow_link(id: str, ticket: str, name: str) -> Response:
        task = state.task(id) if links.is_valid(id, ticket) else None
        if not task:
            return PlainTextResponse("This link has expired. Open the report again from the service's page.", 403)
        path = linked_file(runner.folder_of(task), name)
        if not path:
            return PlainTextResponse("This report or log is not in the job's folder.", 404)
        return FileResponse(path, media_type=_MEDIA_TYPES[PurePath(name).suffix], headers=_FOR_A_LINKED_FILE)

    return router
