"""Adds to the OpenAPI document what FastAPI cannot infer: the request bodies, examples, and the API key.

The examples depend on how the server was started, so that each of them works when it is tried on the /docs page.
"""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from capcritic.reward_server.http.access import PUBLIC_PATHS
from capcritic.reward_server.http.bodies import SETS_PATH, EvaluateRequest, LimitedRequest, NewSet, OpenRlhfRequest
from capcritic.reward_server.http.new_sets import build_uploaded_set
from capcritic.reward_server.http.reward_service import RewardService
from capcritic.reward_server.sets.stored_form import with_content_name

_JsonObject = dict[str, Any]

_BODY_MODELS: dict[str, type[BaseModel]] = {
    SETS_PATH: NewSet,
    "/v1/score": LimitedRequest,
    "/v1/openrlhf": OpenRlhfRequest,
    "/v1/evaluate": EvaluateRequest,
}
_SCHEMA_REF_TEMPLATE = "#/components/schemas/{model}"

_EXAMPLE_REFERENCES = {
    "dog.jpg": ["A dog runs on the beach.", "A brown dog is running along the sand."],
    "cat.jpg": ["A cat sleeps on a sofa.", "A grey cat is asleep on the couch."],
    "bus.jpg": ["A red bus stops in the street.", "People are getting on a red bus."],
}
_EXAMPLE_PREDICTIONS = {
    "dog.jpg": "A dog runs along the sand.",
    "cat.jpg": "A cat on a sofa.",
    "bus.jpg": "A bus in the street.",
}
_EXAMPLE_CAPTIONS = ["A dog runs along the sand.", "A cat on a sofa."]


def complete_document(app: FastAPI, service: RewardService, has_keys: bool) -> None:
    """Completes the app's OpenAPI document. Call it after all the routes have been added."""
    example_set, _ = build_uploaded_set(NewSet(references=_EXAMPLE_REFERENCES), service.settings)
    example_set_name = with_content_name(example_set).name
    has_default_set = service.catalog.default is not None

    # FastAPI caches this dict and serves it, so it is edited in place.
    document = app.openapi()
    _add_request_bodies(document, _example_bodies(example_set_name, has_default_set))
    _add_parameter_examples(document, example_set_name, has_default_set)
    if has_keys:
        _add_security(document)


def _add_request_bodies(document: _JsonObject, examples_by_path: dict[str, dict[str, Any]]) -> None:
    schema_refs, schemas = models_json_schema(
        [(model, "validation") for model in _BODY_MODELS.values()], ref_template=_SCHEMA_REF_TEMPLATE
    )
    document["components"]["schemas"].update(schemas["$defs"])

    for path, model in _BODY_MODELS.items():
        examples = {title: {"value": body} for title, body in examples_by_path[path].items()}
        content = {"application/json": {"schema": schema_refs[model, "validation"], "examples": examples}}
        document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}


def _add_parameter_examples(document: _JsonObject, example_set_name: str, has_default_set: bool) -> None:
    for operation in document["paths"][SETS_PATH + "/{name}"].values():
        operation["parameters"][0]["example"] = example_set_name

    if not has_default_set:
        # The default reward needs a reference set, and chrF does not.
        for parameter in document["paths"]["/v1/openrlhf"]["post"]["parameters"]:
            if parameter["name"] == "reward":
                parameter["example"] = ["chrf"]


def _add_security(document: _JsonObject) -> None:
    """Marks every route that is not public as needing a bearer token."""
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path in document["paths"].keys() - PUBLIC_PATHS:
        for operation in document["paths"][path].values():
            operation["security"] = [{"key": []}]


def _example_bodies(example_set_name: str, has_default_set: bool) -> dict[str, dict[str, Any]]:
    """Returns example request bodies, by path and then by title."""
    items_with_references = [{"captions": _EXAMPLE_CAPTIONS, "references": _EXAMPLE_REFERENCES["dog.jpg"]}]
    score_examples: dict[str, Any] = {}
    if has_default_set:
        score_examples["CIDEr-D, with the server's document frequencies"] = {"items": items_with_references}
    score_examples["chrF, which needs no set"] = {"items": items_with_references, "rewards": {"chrf": 1}}
    score_examples["advantages, once the example set is created"] = {
        "items": [{"image_id": "dog.jpg", "captions": _EXAMPLE_CAPTIONS}],
        "reference_set": example_set_name,
        "rewards": {"cider": 1, "ending_penalty": 0.5},
        "baseline": "leave-one-out",
        "end_token": True,
    }

    rollout = {
        "query": ["Describe it. A dog runs.</s>"],
        "prompts": ["Describe it."],
        "labels": [["A dog runs along the sand."]],
    }
    return {
        SETS_PATH: {"the example set": {"references": _EXAMPLE_REFERENCES}},
        "/v1/score": score_examples,
        "/v1/openrlhf": {"one rollout": rollout},
        "/v1/evaluate": {"three images": {"predictions": _EXAMPLE_PREDICTIONS, "references": _EXAMPLE_REFERENCES}},
    }
