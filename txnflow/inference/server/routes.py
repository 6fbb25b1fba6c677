"""The server's routes, and the guards before them."""

import asyncio
import hmac
import time
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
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
from txnflow.inference.server.messages import MOST_BYTES, TooLarge
from txnflow.inference.server.metrics import Metrics
from txnflow.inference.server.micro_batcher import Desk, Overloaded

TOKEN = "TXNFLOW_TOKEN"
MOST_REQUESTS = 1_000
_PATIENCE = 30
_OPEN_TO_ALL = ("/health", "/ready")
_ROUTES = "POST /score, /labels and /targets/NAME, and GET /health, /ready, /metrics and /openapi.json"
_TOO_LARGE = f"The body is longer than the limit of {MOST_BYTES:,} bytes. Send fewer at a time."


class Refused(TxnflowError):
    """For a cause that only HTTP knows."""

    def __init__(self, status: int, kind: str, message: str) -> None:
        super().__init__(message)
        self.status, self.kind = status, kind


class Routes:
    """An ASGI application. Until it has a `desk`, it is alive and not ready."""

    def __init__(self, token: str | None) -> None:
        self.desk: Desk | None = None
        self._token, self._requests, self._metrics = token, 0, Metrics(lambda: self.desk)
        self._posts: dict[str, Callable[[Request], Awaitable[Response]]] = {}
        # The pages that show OpenAPI would load their scripts from elsewhere.
        self._app = app = FastAPI(title="txnflow", version=__version__, docs_url=None, redoc_url=None)
        app.add_exception_handler(HTTPException, _no_such_route)
        app.add_exception_handler(Refused, lambda _, error: _failure(error))
        self._post("/score", messages.ScoreRequest, messages.ScoreAnswer, self.score)
        self._post("/labels", messages.LabelsRequest, messages.LabelsAnswer, self.labels)
        self._post("/targets/{name}", messages.TargetRequest, messages.TargetAnswer, self.target)
        for route in (self.health, self.ready, self.metrics):
            app.get(f"/{route.__name__}", operation_id=route.__name__)(route)

    async def score(self, desk: Desk, body: messages.ScoreRequest) -> Answer:
        """Score events, which then are history. They are on the disk before the answer."""
        return await desk.score(body.events, body.reasons or 0)

    async def labels(self, desk: Desk, body: messages.LabelsRequest) -> Answer:
        """Give events their labels."""
        return await desk.label(body.labels)

    async def target(self, desk: Desk, body: messages.TargetRequest, name: str) -> Answer:
        """Ask one of the model's targets about some entities."""
        if name not in (known := desk.engine.served[MAIN].model.targets):
            has = f"Its targets are {', '.join(known)}." if known else "Add it under targets, and train."
            raise Refused(404, "config", f'The model has no target "{shortened(name)}". {has}')
        return await desk.target(name, body.entities, body.at)

    async def health(self) -> dict[str, bool]:
        """Whether the process answers, which it does while it warms up too."""
        return {"healthy": True}

    async def ready(self, request: Request) -> Response:
        """503 until it can score. To a caller with the token it also names the models, and any trouble."""
        engine = self._ready().engine
        models = {role: {"version": own.version, "key": own.key} for role, own in list(engine.served.items())}
        details = {"model_key": models[MAIN]["key"], "models": models, "troubles": list(engine.troubles.values())}
        return _json({"ready": True} | (details if self._is_admitted(request.scope) else {}))

    async def metrics(self) -> Response:
        """For Prometheus."""
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in _OPEN_TO_ALL and not self._is_admitted(scope):
            message = f"Send the header Authorization: Bearer TOKEN, with the token that the server has in {TOKEN}."
            await _failure(Refused(401, "unauthorized", message))(scope, receive, send)
        elif not self._token and any(name == b"origin" for name, _ in scope["headers"]):
            message = f"A web page may not use a server that has no token. Serve with {TOKEN} set, and send it."
            await _failure(Refused(403, "forbidden", message))(scope, receive, send)
        elif scope["method"] == "POST" and (
            route := self._posts.get(scope["path"])
        ):  # which spares the framework's time
            await (await route(Request(scope, receive)))(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _is_admitted(self, scope: Scope) -> bool:
        if not self._token:
            return True
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token.encode())

    def _ready(self) -> Desk:
        if not self.desk:
            raise Refused(503, "starting", "The server is not ready. Wait until GET /ready answers 200.")
        return self.desk

    def _post(
        self, path: str, body: type[messages.Body], answer: type[BaseModel], handle: Callable[..., Awaitable[Answer]]
    ) -> None:
        """The body is read here and not by FastAPI, which has no limit on it and asks for a content type."""

        async def route(request: Request) -> Response:
            started = time.perf_counter()
            self._requests += 1
            try:
                if self._requests > MOST_REQUESTS:
                    raise Overloaded("requests")
                response = _json(await handle(self._ready(), body.parse(await _body(request)), **request.path_params))
            except Exception as error:
                response = _failure(error)
            finally:
                self._requests -= 1
            self._metrics.answered(path, response.status_code, time.perf_counter() - started)
            return response

        if "{" not in path:
            self._posts[path] = route
        content = {"application/json": {"schema": body.model_json_schema()}}
        named = [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}] * ("{" in path)
        self._app.post(
            path,
            name=handle.__name__,
            operation_id=handle.__name__,
            description=handle.__doc__,
            responses={
                200: {"model": answer},
                **{status: {"model": messages.ErrorAnswer} for status in ("4XX", "503")},
            },
            openapi_extra={"requestBody": {"required": True, "content": content}, "parameters": named},
        )(route)


async def _body(request: Request) -> bytes:
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise TooLarge(_TOO_LARGE)
    body = bytearray()
    try:
        async with asyncio.timeout(_PATIENCE):
            async for part in request.stream():
                if len(body) + len(part) > MOST_BYTES:
                    raise TooLarge(_TOO_LARGE)
                body += part
    except (TimeoutError, ClientDisconnect):
        raise Refused(408, "timeout", f"The body did not arrive within {_PATIENCE} seconds. Send it again.") from None
    return bytes(body)


async def _no_such_route(request: Request, error: Any) -> Response:
    asked = f"{request.method} {shortened(request.scope['path'])}"
    return _failure(Refused(error.status_code, "usage", f"There is no {asked}. The routes are {_ROUTES}."))


def _failure(error: Exception) -> Response:
    if not isinstance(error, TxnflowError):
        traceback.print_exception(error)
        error = Refused(500, "unexpected", f"Unexpected {type(error).__name__}. The server's log has the traceback.")
    usual = 413 if isinstance(error, TooLarge) else 400 if error.exit_code == 2 else 503 if error.retryable else 500
    status = error.status if isinstance(error, Refused) else usual
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    return _json({"error": {"message": str(error), "kind": error.kind}}, status, headers)


def _json(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")
