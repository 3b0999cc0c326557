"""The HTTP server of `holo review`, bound to the loopback interface.

Every URL path starts with a random token. A cookie would also be sent to other servers on the same host.
"""

import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from secrets import compare_digest, token_hex
from threading import Lock
from typing import Annotated, Any

import uvicorn
from fastapi import Body, FastAPI, HTTPException, Request, Response
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse
from filelock import FileLock, Timeout
from pydantic import ValidationError, validate_call

from holo.errors import InputError
from holo.io.redaction import redact_passwords
from holo.report.page import REPORT_FILE_NAME, TEMPLATE_DIRECTORY
from holo.review.cell_actions import CellActions, RowActions
from holo.review.cleaning import CleaningSession
from holo.review.column_actions import ColumnActions
from holo.review.deduplication import DeduplicationSession
from holo.review.linkage import LinkageSession
from holo.review.revisions import ConflictError
from holo.review.run_directory import RunDirectory
from holo.review.session import ActionHandler, ReviewSession

_HOST = "127.0.0.1"
_LOCK_PATH = ".holo/review.lock"
_SESSION_CLASSES: dict[str, Callable[[RunDirectory, Sequence[str]], ReviewSession]] = {
    "clean": CleaningSession,
    "score": CleaningSession,
    "dedupe": DeduplicationSession,
    "link": LinkageSession,
}
_ASSETS = {
    path.name: path
    for path in (*Path(__file__).with_name("static").iterdir(), TEMPLATE_DIRECTORY / "theme.css")
}
# Explicit, because `mimetypes` can return wrong types on Windows.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# Any port is accepted, because an SSH tunnel may forward from a different one.
_LOOPBACK_HOST_PATTERN = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def build_app(session: ReviewSession, token: str) -> FastAPI:
    """Return an application that serves the actions, downloads and static assets of `session`."""

    @asynccontextmanager
    async def manage_lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        session.stop_training()

    app, lock = FastAPI(openapi_url=None, lifespan=manage_lifespan), Lock()
    actions = {action.__name__: validate_call(action) for action in _list_actions(session)}

    @app.middleware("http")
    async def authorize_request(
        request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        rejection = _get_rejection_reason(request, token)
        response = PlainTextResponse(rejection, 403) if rejection else await call_next(request)
        response.headers.update(_RESPONSE_HEADERS)
        response.headers.setdefault("Content-Security-Policy", _CONTENT_SECURITY_POLICY)
        return response

    @app.post(f"/{token}/api/{{name}}")
    def call_action(
        name: str,
        arguments: Annotated[dict[str, Any], Body()],
        result: str | None = None,
        revision: int | None = None,
    ) -> Response:
        """Call the action `name`. `result` and `revision` identify the state that the client displays."""
        if name not in actions:
            raise HTTPException(404)
        try:
            with lock:
                session.begin_request(result, revision)
                return JSONResponse(actions[name](**arguments))
        except (ValidationError, UnicodeError):
            return JSONResponse({"error": "The request contains an invalid value."}, 422)

    @app.exception_handler(InputError)
    @app.exception_handler(OSError)
    def report_error(_: Request, error: Exception) -> Response:
        details = {"is_conflict": True, **error.details} if isinstance(error, ConflictError) else {}
        return JSONResponse({"error": redact_passwords(str(error)), **details}, 409)

    @app.get(f"/{token}/files/{{name}}")
    def download_file(name: str) -> Response:
        with lock:
            session.begin_request()
            paths = [path for path in session.list_downloads() if path.name == name and path.is_file()]
            if not paths:
                raise HTTPException(404)
            session.prepare_download(paths[0])
        if paths[0] == session.run_directory.get_file_path(REPORT_FILE_NAME):
            # The report declares its own policy and needs no access to this origin.
            return FileResponse(paths[0], headers={"Content-Security-Policy": "sandbox allow-scripts"})
        return FileResponse(paths[0], filename=name, media_type="application/octet-stream")

    @app.get(f"/{token}/")
    @app.get(f"/{token}/{{name}}")
    def get_asset(name: str = "index.html") -> Response:
        if name not in _ASSETS:
            raise HTTPException(404)
        return FileResponse(_ASSETS[name], media_type=_MEDIA_TYPES.get(_ASSETS[name].suffix))

    return app


def _list_actions(session: ReviewSession) -> list[ActionHandler]:
    if not isinstance(session, CleaningSession):
        return session.list_actions()
    groups = (session, CellActions(session), RowActions(session), ColumnActions(session))
    return [action for group in groups for action in group.list_actions()]


def _get_rejection_reason(request: Request, token: str) -> str | None:
    """Return why `request` is forbidden (host, origin or token), or None if it is allowed."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    if not _LOOPBACK_HOST_PATTERN.fullmatch(host):
        return "holo review answers only as 127.0.0.1 or localhost."
    is_cross_origin = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
    is_navigation = request.method == "GET" and request.headers.get("sec-fetch-mode") == "navigate"
    if origin not in (None, f"http://{host}") or (is_cross_origin and not is_navigation):
        return "holo review answers only its own page."
    request_token = request.scope["path"].removeprefix("/").partition("/")[0]
    if not compare_digest(request_token.encode(errors="replace"), token.encode()):
        return "Open the whole address that holo review printed. It is new at each start."
    return None


@contextmanager
def open_session(path: Path, input_locations: Sequence[str] = ()) -> Iterator[ReviewSession]:
    """Open the result in `path` under an exclusive lock: two sessions would overwrite each other's labels."""
    run_directory, lock = (
        RunDirectory.from_path(path, input_locations),
        FileLock(path / _LOCK_PATH, timeout=0),
    )
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another holo review has {path} open. Use its page, or stop it.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. Review a copy of it.") from None
    try:
        yield _SESSION_CLASSES[run_directory.replay.command](run_directory, input_locations)
    finally:
        lock.release()


def run_server(session: ReviewSession, port: int, on_ready: Callable[[str], None]) -> None:
    """Serve `session` until interrupted. `on_ready` receives the URL once the socket is listening."""
    try:
        listener = socket.create_server((_HOST, port))
    except OSError:
        raise InputError(
            f"Port {port} is taken or requires privileges. Choose another, or omit --port."
        ) from None
    with listener:
        # Nagle's algorithm would delay each response body by about 40 ms, until the headers are acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        token = token_hex(16)
        app = build_app(session, token)
        on_ready(f"http://{_HOST}:{listener.getsockname()[1]}/{token}/")
        uvicorn.Server(uvicorn.Config(app, log_level="warning", proxy_headers=False)).run([listener])
