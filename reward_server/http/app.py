"""The service's routes, as a FastAPI app.

The routes parse their own bodies, because FastAPI's parsing takes several times as long, and its errors echo the whole
of an invalid body. A route's name is its operation id in the OpenAPI document, and its docstring is its description.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import FastAPI, Path, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse, RedirectResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel
from starlette.types import ASGIApp, Receive, Scope, Send

from capcritic.common.errors import RequestError
from capcritic.common.messages import MAX_LABEL_CHARACTERS, ScoreAnswer, ScoreRequest
from capcritic.reward_server.http import bodies, openapi
from capcritic.reward_server.http.access import DOCS_FILES_PATH, Access
from capcritic.reward_server.http.bodies import SETS_PATH, LimitedRequest, parse_body
from capcritic.reward_server.http.metrics import Metrics
from capcritic.reward_server.http.middleware import RequestMiddleware
from capcritic.reward_server.http.openrlhf_route import OpenRlhfOptions, OpenRlhfRoute, parse_query_options
from capcritic.reward_server.http.reward_service import RewardService
from capcritic.reward_server.rewards.base import needed_columns
from capcritic.reward_server.sets.summary import DamagedSet, SetSummary

_SetNameInPath = Annotated[str, Path(min_length=1, max_length=MAX_LABEL_CHARACTERS)]
_Handler = Callable[[Request], Awaitable[Response]]


def create_app(service: RewardService, access: Access, deadline_seconds: float) -> ASGIApp:
    """Returns the ASGI app that serves all the routes."""
    metrics = Metrics()
    middleware = RequestMiddleware(access, metrics, deadline_seconds)

    app = _create_fastapi(service)
    app.add_exception_handler(RequestValidationError, _raise_parameter_error)
    app.add_middleware(middleware.wrap)
    hot_handlers = _add_reward_routes(app, service, metrics)
    _add_set_routes(app, service)
    _add_status_routes(app, service, metrics)
    openapi.complete_document(app, service, has_keys=bool(access.api_key or access.admin_key))

    # FastAPI's routing takes longer than scoring a caption does, so requests to the busiest routes bypass it.
    fast_paths = {}
    for path, handler in hot_handlers.items():
        fast_paths[path] = middleware.wrap(_as_asgi_app(handler), default_route_label=path)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        target = fast_paths.get(scope["path"], app) if scope.get("method") == "POST" else app
        await target(scope, receive, send)

    return dispatch


def _create_fastapi(service: RewardService) -> FastAPI:
    """Returns an app with no routes yet. While the app runs, it keeps the catalog in step with the store."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        store_watcher = asyncio.create_task(service.catalog.watch_store())
        yield
        store_watcher.cancel()

    error_response = {"model": bodies.Problem, "description": "The request failed, and `detail` gives the cause."}
    # Plain FastAPI's docs page would load its scripts from another host.
    return FastAPIOffline(
        title="capcritic",
        summary="Caption rewards for any trainer.",
        version=service.info().version,
        lifespan=lifespan,
        redoc_url=None,
        static_url=DOCS_FILES_PATH,
        swagger_ui_parameters={"validatorUrl": None},
        redirect_slashes=False,
        responses={"4XX": error_response, "5XX": error_response},
        generate_unique_id_function=lambda route: route.name,
    )


def _as_asgi_app(handler: _Handler) -> ASGIApp:
    async def asgi_app(scope: Scope, receive: Receive, send: Send) -> None:
        response = await handler(Request(scope))
        await response(scope, receive, send)

    return asgi_app


def _add_reward_routes(app: FastAPI, service: RewardService, metrics: Metrics) -> dict[str, _Handler]:
    """Adds the routes that score captions. Returns the handlers of the routes that trainers call for each sample."""

    async def score_and_record(score_request: ScoreRequest, body_bytes: int) -> ScoreAnswer:
        answer = await service.score(score_request, body_bytes)
        metrics.record_rewards(score_request, answer)
        return answer

    openrlhf_route = OpenRlhfRoute(
        score=score_and_record,
        slow_queue=service.queues.slow_scoring,
        default_extract=service.settings.extract,
        columns=needed_columns(service.settings.rewards.values()),
    )

    @app.post("/v1/score", response_model=ScoreAnswer, tags=["rewards"])
    async def score(request: Request) -> Response:
        """Returns the rewards of each item's captions, in order, and their advantages if you name a `baseline`.

        If the request has no options and the references are short, the reward is CIDEr-D.
        """
        body = request.scope["body"]
        answer = await score_and_record(parse_body(LimitedRequest, body), len(body))
        return _json_response(answer)

    @app.post("/v1/openrlhf", response_model=bodies.OpenRlhfAnswer, tags=["rewards"])
    async def openrlhf(request: Request, options: Annotated[OpenRlhfOptions, Query()]) -> Response:
        """Returns rewards in the format of OpenRLHF's remote reward model.

        Each label is an image's id in the reference set, or a list of references. OpenRLHF lets you set only the URL,
        so the options are query parameters.
        """
        answer = await openrlhf_route.answer(request.scope["body"], options)
        return _json_response(answer)

    @app.post("/v1/evaluate", response_model=bodies.EvaluateAnswer, tags=["rewards"])
    async def evaluate(request: Request) -> Response:
        """Returns the corpus scores of one caption for each image.

        They are the scores that `capcritic evaluate` prints.
        """
        answer = await service.evaluate(request.scope["body"])
        return _json_response(answer)

    def openrlhf_without_fastapi(request: Request) -> Awaitable[Response]:
        return openrlhf(request, parse_query_options(request.scope["query_string"]))

    return {"/v1/score": score, "/v1/openrlhf": openrlhf_without_fastapi}


def _add_set_routes(app: FastAPI, service: RewardService) -> None:
    tags: list[Any] = ["reference sets"]

    @app.post(SETS_PATH, status_code=201, tags=tags)
    async def create_set(request: Request) -> SetSummary:
        """Stores a reference set, and returns its summary, with its name in `reference_set`.

        The name is a hash of the content, so creating the same set again changes only its label.
        """
        return await service.create_set(request.scope["body"])

    @app.get(SETS_PATH, tags=tags)
    async def list_sets() -> bodies.SetList:
        """Returns a summary of every stored reference set."""
        summaries = await service.catalog.summaries()
        return bodies.SetList(
            reference_sets=[summary for summary in summaries if isinstance(summary, SetSummary)],
            damaged=[summary for summary in summaries if isinstance(summary, DamagedSet)],
        )

    @app.get(SETS_PATH + "/{name:path}", tags=tags)
    async def get_set(name: _SetNameInPath) -> SetSummary:
        """Returns the summary of one reference set, which is given by its name or its label."""
        return await service.catalog.summary(await service.catalog.resolve(name))

    @app.delete(SETS_PATH + "/{name:path}", status_code=204, tags=tags)
    async def delete_set(name: _SetNameInPath) -> None:
        """Deletes a reference set, unless it is the server's default set or another set names it in `ranked_as`."""
        await service.catalog.delete(await service.catalog.resolve(name))


def _add_status_routes(app: FastAPI, service: RewardService, metrics: Metrics) -> None:
    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")

    @app.get("/v1/info", tags=["status"])
    async def info() -> bodies.ServiceInfo:
        """Returns the server's versions, its default reference set, and the rewards that it serves."""
        return service.info()

    @app.get("/healthz", tags=["status"])
    async def healthz() -> dict[str, str]:
        """Succeeds if the server's process is answering. Use it as a liveness probe."""
        return {"status": "ok"}

    @app.get("/readyz", tags=["status"])
    async def readyz() -> dict[str, str]:
        """Succeeds if the store of reference sets and any Ray actors are answering. Use it as a readiness probe."""
        await service.check_ready()
        return {"status": "ready"}

    @app.get("/metrics", response_class=PlainTextResponse, tags=["status"])
    async def prometheus() -> Response:
        """Returns the server's metrics in Prometheus's text format."""
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)


def _json_response(answer: BaseModel) -> Response:
    return Response(answer.model_dump_json(exclude_none=True), media_type="application/json")


async def _raise_parameter_error(_: Request, error: Exception) -> Response:
    """Raises FastAPI's error about a path or query parameter as a `RequestError`, which the middleware answers."""
    assert isinstance(error, RequestValidationError)
    first_error = error.errors()[0]
    location, parameter = first_error["loc"][:2]
    raise RequestError(f"{parameter:.80} in the {location}: {first_error['msg']}.")
