"""The routes. They parse their own bodies: FastAPI's way takes several times as long, and echoes a wrong one whole."""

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
from capcritic.common.messages import SET_NAME, ScoreAnswer, ScoreRequest
from capcritic.reward_server.http import bodies, openapi
from capcritic.reward_server.http.bodies import SETS, LimitedRequest, parse
from capcritic.reward_server.http.core import RewardService
from capcritic.reward_server.http.gate import DOCS_FILES, Access, Gate
from capcritic.reward_server.http.metrics import Metrics
from capcritic.reward_server.http.openrlhf_route import OpenRlhfOptions, OpenRlhfRoute, options_in
from capcritic.reward_server.rewards.base import needed_columns
from capcritic.reward_server.sets.summary import DamagedSet, SetSummary

NameInPath = Annotated[str, Path(pattern=SET_NAME)]
Route = Callable[[Request], Awaitable[Response]]


def create_app(service: RewardService, access: Access, deadline_seconds: float) -> ASGIApp:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        following = asyncio.create_task(service.catalog.follow_store())
        yield
        following.cancel()

    problem = {"model": bodies.Problem, "description": "`detail` has the cause."}
    app = FastAPIOffline(  # FastAPI's own docs page would load its scripts from another host.
        title="capcritic",
        summary="Caption rewards for any trainer.",
        version=service.info().version,
        lifespan=lifespan,
        redoc_url=None,
        static_url=DOCS_FILES,
        swagger_ui_parameters={"validatorUrl": None},
        redirect_slashes=False,
        responses=dict.fromkeys(("4XX", "5XX"), problem),
        generate_unique_id_function=lambda route: route.name,
    )
    metrics = Metrics()
    app.add_exception_handler(RequestValidationError, _wrong_parameter)
    gate = Gate(access, metrics, deadline_seconds)
    app.add_middleware(gate.before)
    direct = {path: gate.before(_as_an_app(each), path) for path, each in _add_scoring(app, service, metrics).items()}
    _add_sets(app, service)
    _add_status(app, service, metrics)
    openapi.describe_bodies(app, service, keyed=bool(access.api_key or access.admin_key))

    async def front(scope: Scope, receive: Receive, send: Send) -> None:
        """FastAPI's routing takes longer than to score a caption, so the busiest routes go past it."""
        found = direct.get(scope["path"], app) if scope.get("method") == "POST" else app
        await found(scope, receive, send)

    return front


def _as_an_app(route: Route) -> ASGIApp:
    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        await (await route(Request(scope)))(scope, receive, send)

    return answer


def _add_scoring(app: FastAPI, service: RewardService, metrics: Metrics) -> dict[str, Route]:
    """Gives the routes that trainers call for each sample."""

    async def score_and_count(asked: ScoreRequest, body_bytes: int) -> ScoreAnswer:
        answer = await service.score(asked, body_bytes)
        metrics.count_rewards(asked, answer)
        return answer

    columns = needed_columns(service.settings.rewards.values())
    openrlhf_route = OpenRlhfRoute(score_and_count, service.lanes, service.settings.extract, columns)

    @app.post("/v1/score", response_model=ScoreAnswer, tags=["rewards"])
    async def score(request: Request) -> Response:
        """Rewards for each item's captions, in order. With no options and short references, they are plain CIDEr-D."""
        return _json(await score_and_count(parse(LimitedRequest, request.scope["body"]), len(request.scope["body"])))

    @app.post("/v1/openrlhf", response_model=bodies.OpenRlhfAnswer, tags=["rewards"])
    async def openrlhf(request: Request, options: Annotated[OpenRlhfOptions, Query()]) -> Response:
        """OpenRLHF's remote reward. A label is an image id, or a list of references."""
        return _json(await openrlhf_route.answer(request.scope["body"], options))

    @app.post("/v1/evaluate", response_model=bodies.EvaluateAnswer, tags=["rewards"])
    async def evaluate(request: Request) -> Response:
        """Corpus scores, as `capcritic evaluate` gives them."""
        return _json(await service.evaluate(request.scope["body"]))

    return {
        "/v1/score": score,
        "/v1/openrlhf": lambda request: openrlhf(request, options_in(request.scope["query_string"])),
    }


def _add_sets(app: FastAPI, service: RewardService) -> None:
    tags: list[Any] = ["reference sets"]

    @app.post(SETS, status_code=201, tags=tags)
    async def create_set(request: Request) -> SetSummary:
        """A set is named by its content's hash, so creating it again changes only its label."""
        return await service.create_set(request.scope["body"])

    @app.get(SETS, tags=tags)
    async def list_sets() -> bodies.SetList:
        found = await service.catalog.summaries()
        return bodies.SetList(
            reference_sets=[each for each in found if isinstance(each, SetSummary)],
            damaged=[each for each in found if isinstance(each, DamagedSet)],
        )

    @app.get(SETS + "/{name}", tags=tags)
    async def get_set(name: NameInPath) -> SetSummary:
        return await service.catalog.summary(name)

    @app.delete(SETS + "/{name}", status_code=204, tags=tags)
    async def delete_set(name: NameInPath) -> None:
        await service.catalog.delete(name)


def _add_status(app: FastAPI, service: RewardService, metrics: Metrics) -> None:
    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")

    @app.get("/v1/info", tags=["status"])
    async def info() -> bodies.ServiceInfo:
        return service.info()

    @app.get("/healthz", tags=["status"])
    async def healthz() -> dict[str, str]:
        """The process answers."""
        return {"status": "ok"}

    @app.get("/readyz", tags=["status"])
    async def readyz() -> dict[str, str]:
        """The store and every actor answer too."""
        await service.check()
        return {"status": "ready"}

    @app.get("/metrics", response_class=PlainTextResponse, tags=["status"])
    async def prometheus() -> Response:
        return Response(metrics.report(), media_type=CONTENT_TYPE_LATEST)


def _json(answer: BaseModel) -> Response:
    return Response(answer.model_dump_json(exclude_none=True), media_type="application/json")


async def _wrong_parameter(_: Request, error: Exception) -> Response:
    assert isinstance(error, RequestValidationError)
    first = error.errors()[0]
    raise RequestError(f"{first['loc'][1]:.80} in the {first['loc'][0]}: {first['msg']}.")
