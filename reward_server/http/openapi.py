"""The parts of the OpenAPI document that FastAPI cannot see: the bodies, and examples that suit this server."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from capcritic.reward_server.http.bodies import SETS, EvaluateRequest, LimitedRequest, NewSet, OpenRlhfRequest
from capcritic.reward_server.http.core import RewardService
from capcritic.reward_server.http.gate import OPEN_PATHS
from capcritic.reward_server.http.new_sets import set_asked_for
from capcritic.reward_server.sets.stored_form import named

_SCHEMAS = "#/components/schemas/{model}"
_REFERENCES = {
    "dog.jpg": ["A dog runs on the beach.", "A brown dog is running along the sand."],
    "cat.jpg": ["A cat sleeps on a sofa.", "A grey cat is asleep on the couch."],
    "bus.jpg": ["A red bus stops in the street.", "People are getting on a red bus."],
}
_CAPTIONS = ["A dog runs along the sand.", "A cat on a sofa."]


def describe_bodies(app: FastAPI, service: RewardService, keyed: bool) -> None:
    example_set = named(set_asked_for(NewSet(references=_REFERENCES), service.settings)[0]).name
    has_set = service.catalog.default is not None
    bodies = _bodies(example_set, has_set)

    document = app.openapi()  # FastAPI keeps this object, and serves it.
    links, schemas = models_json_schema([(kind, "validation") for kind, _ in bodies.values()], ref_template=_SCHEMAS)
    document["components"]["schemas"] |= schemas["$defs"]
    for path, (kind, examples) in bodies.items():
        listed = {title: {"value": value} for title, value in examples.items()}
        content = {"application/json": {"schema": links[kind, "validation"], "examples": listed}}
        document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    for operation in document["paths"][SETS + "/{name}"].values():
        operation["parameters"][0]["example"] = example_set
    for parameter in document["paths"]["/v1/openrlhf"]["post"]["parameters"]:
        if parameter["name"] == "reward" and not has_set:
            parameter["example"] = ["chrf"]
    if keyed:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path in document["paths"].keys() - OPEN_PATHS:
            for operation in document["paths"][path].values():
                operation["security"] = [{"key": []}]


def _bodies(example_set: str, has_set: bool) -> dict[str, tuple[type[BaseModel], dict[str, Any]]]:
    inline = {"items": [{"captions": _CAPTIONS, "references": _REFERENCES["dog.jpg"]}]}
    score = {
        **({"CIDEr-D, with the server's document frequencies": inline} if has_set else {}),
        "chrF, which needs no set": inline | {"rewards": {"chrf": 1}},
        "advantages, once the example set is created": {
            "items": [{"image_id": "dog.jpg", "captions": _CAPTIONS}],
            "reference_set": example_set,
            "rewards": {"cider": 1, "ending_penalty": 0.5},
            "baseline": "leave-one-out",
            "end_token": True,
        },
    }
    rollout = {"query": ["Describe it. A dog runs.</s>"], "prompts": ["Describe it."], "labels": [_CAPTIONS[:1]]}
    predictions = dict(zip(_REFERENCES, [*_CAPTIONS, "A bus in the street."], strict=True))
    return {
        SETS: (NewSet, {"the example set": {"references": _REFERENCES}}),
        "/v1/score": (LimitedRequest, score),
        "/v1/openrlhf": (OpenRlhfRequest, {"one rollout": rollout}),
        "/v1/evaluate": (EvaluateRequest, {"three images": {"predictions": predictions, "references": _REFERENCES}}),
    }
