"""The server's routes, with authentication and limits."""

import asyncio
import hmac
import time
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from txnflow import __version__
from txnflow.errors import TxnflowError, shortened
from txnflow.inference.server import messages
from txnflow.inference.server.engine import MAIN, Answer
from txnflow.inference.server.messages import BODY_SECONDS, MAX_BODY_BYTES, TooLargeError
from txnflow.inference.server.metrics import ServerMetrics
from txnflow.inference.server.micro_batcher import MicroBatcher, OverloadedError
from txnflow.inference.server.repeats import ConflictError

TOKEN_ENV = "TXNFLOW_TOKEN"
MAX_OPEN_REQUESTS = 1_000
_PUBLIC_PATHS = ("/health", "/ready")
_ROUTES = "POST /score, /labels and /targets/NAME, and GET /health, /ready, /metrics and /openapi.json"
_TOO_LARGE = f"The body is longer than the limit of {MAX_BODY_BYTES:,} bytes. Send fewer at a time."
_FAILURE = {"model": messages.ErrorAnswer}
_BEARER = Depends(HTTPBearer(auto_error=False, description=f"The server's {TOKEN_ENV}, if it has one."))
"""It only describes the token in OpenAPI. `Application.__call__` checks it."""


class HttpError(TxnflowError):
    """An error that has its own HTTP status."""

    def __init__(self, status: int, kind: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.kind = kind


class Application:
    """An ASGI application. Until it has a `batcher`, it is healthy but not ready."""

    def __init__(self, token: str | None) -> None:
        self.batcher: MicroBatcher | None = None
        self._token = token
        self._open_requests = 0
        self._metrics = ServerMetrics(lambda: self.batcher)
        self._post_routes: dict[str, Callable[[Request], Awaitable[Response]]] = {}
        # The pages that show OpenAPI would load their scripts from elsewhere.
        self._app = app = FastAPI(title="txnflow", version=__version__, docs_url=None, redoc_url=None)
        app.add_exception_handler(HTTPException, _no_such_route)
        app.add_exception_handler(HttpError, lambda _, error: _error_response(error))
        self._add_post_route("/score", messages.EventsRequest, messages.ScoreAnswer, self.score)
        self._add_post_route("/labels", messages.LabelsRequest, messages.LabelsAnswer, self.labels)
        self._add_post_route("/targets/{name}", messages.TargetRequest, messages.TargetAnswer, self.target)
        app.get("/health", operation_id="health")(self.health)
        app.get("/ready", operation_id="ready", responses={503: _FAILURE})(self.ready)
        app.get("/metrics", operation_id="metrics", dependencies=[_BEARER])(self.metrics)

    async def score(self, batcher: MicroBatcher, body: messages.EventsRequest) -> Answer:
        """Score events and add them to the history. They are on the disk before the answer is sent."""
        return await batcher.score(body.events, body.reasons or 0, body.targets or ())

    async def labels(self, batcher: MicroBatcher, body: messages.LabelsRequest) -> Answer:
        """Give events their labels."""
        return await batcher.label(body.labels, body.target)

    async def target(self, batcher: MicroBatcher, body: messages.TargetRequest, name: str) -> Answer:
        """Score some entities for one of the model's targets."""
        targets = batcher.engine.models[MAIN].model.targets
        if name not in targets:
            cure = f"Its targets are {', '.join(targets)}." if targets else "Add it under targets, and train."
            raise HttpError(404, "config", f'The model has no target "{shortened(name)}". {cure}')
        return await batcher.target(name, body.entities, body.at, body.force)

    async def health(self) -> dict[str, bool]:
        """Whether the process answers, which it does while it warms up too."""
        return {"healthy": True}

    async def ready(self, request: Request) -> Response:
        """503 until it can score. To a caller with the token it also names the models, and any problem."""
        engine = self._ready_batcher().engine
        models = {role: {"version": model.version, "key": model.key} for role, model in list(engine.models.items())}
        details = {"model_key": models[MAIN]["key"], "models": models}
        details |= {"troubles": engine.troubles, "warnings": engine.messages("warning")}
        return _json_response({"ready": True} | (details if self._is_authorized(request.scope) else {}))

    async def metrics(self) -> Response:
        """Metrics in Prometheus's text format."""
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in _PUBLIC_PATHS and not self._is_authorized(scope):
            message = f"Send the header Authorization: Bearer TOKEN, with the token that the server has in {TOKEN_ENV}."
            await _error_response(HttpError(401, "unauthorized", message))(scope, receive, send)
        elif not self._token and any(name == b"origin" for name, _ in scope["headers"]):
            message = f"A web page may not use a server that has no token. Serve with {TOKEN_ENV} set, and send it."
            await _error_response(HttpError(403, "forbidden", message))(scope, receive, send)
        elif scope["method"] == "POST" and scope["path"] in self._post_routes:  # This saves FastAPI's overhead.
            response = await self._post_routes[scope["path"]](Request(scope, receive))
            await response(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _is_authorized(self, scope: Scope) -> bool:
        if not self._token:
            return True
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token.encode())

    def _ready_batcher(self) -> MicroBatcher:
        if not self.batcher:
            raise HttpError(503, "starting", "The server is not ready. Wait until GET /ready answers 200.")
        return self.batcher

    def _add_post_route(
        self,
        path: str,
        body: type[messages.RequestBody],
        answer: type[BaseModel],
        handle: Callable[..., Awaitable[Answer]],
    ) -> None:
        """The body is read here and not by FastAPI, which has no limit on it and asks for a content type."""

        async def route(request: Request) -> Response:
            started = time.perf_counter()
            self._open_requests += 1
            try:
                if self._open_requests > MAX_OPEN_REQUESTS:
                    raise OverloadedError("requests")
                batcher = self._ready_batcher()
                content = await _read_body(request)
                response = _json_response(await handle(batcher, body.parse(content), **request.path_params))
            except Exception as error:
                response = _error_response(error)
            finally:
                self._open_requests -= 1
            self._metrics.record_request(path, response.status_code, time.perf_counter() - started)
            return response

        parameters = []
        if "{" in path:
            parameters.append({"name": "name", "in": "path", "required": True, "schema": {"type": "string"}})
        else:
            self._post_routes[path] = route
        content = {"application/json": {"schema": body.model_json_schema()}}
        self._app.post(
            path,
            name=handle.__name__,
            operation_id=handle.__name__,
            description=handle.__doc__,
            responses={200: {"model": answer}, "4XX": _FAILURE, "503": _FAILURE},
            dependencies=[_BEARER],
            openapi_extra={"requestBody": {"required": True, "content": content}, "parameters": parameters},
        )(route)


async def _read_body(request: Request) -> bytes:
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise TooLargeError(_TOO_LARGE)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                if len(body) + len(part) > MAX_BODY_BYTES:
                    raise TooLargeError(_TOO_LARGE)
                body += part
    except (TimeoutError, ClientDisconnect):
        message = f"The body did not arrive within {BODY_SECONDS} seconds. Send it again."
        raise HttpError(408, "timeout", message) from None
    return bytes(body)


async def _no_such_route(request: Request, error: Any) -> Response:
    route = f"{request.method} {shortened(request.scope['path'])}"
    return _error_response(HttpError(error.status_code, "usage", f"There is no {route}. The routes are {_ROUTES}."))


def _error_response(error: Exception) -> Response:
    if not isinstance(error, TxnflowError):
        traceback.print_exception(error)
        error = HttpError(500, "unexpected", f"Unexpected {type(error).__name__}. The server's log has the traceback.")
    status = _status(error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    return _json_response({"error": {"message": str(error), "kind": error.kind}}, status, headers)


def _status(error: TxnflowError) -> int:
    if isinstance(error, HttpError):
        return error.status
    if isinstance(error, ConflictError):
        return 409
    if error.exit_code == 2:
        return 413 if isinstance(error, TooLargeError) else 400
    return 503 if error.retryable else 500


def _json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")
