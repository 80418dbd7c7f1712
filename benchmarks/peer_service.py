"""Serves POST /v1/score as a user would write it with FastAPI and pycocoevalcap.

This is the server that service_speed.py times `capcritic serve` against. It skips pycocoevalcap's Java tokenizer, which
would start a JVM for each request. Its route /v1/empty does nothing, and so shows what HTTP alone costs.

Usage: python benchmarks/peer_service.py REFERENCES PORT, where REFERENCES is a JSON object of captions by image id.
"""

import json
import sys
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from pycocoevalcap.cider.cider import Cider
from pydantic import BaseModel


class Item(BaseModel):
    """One image's captions to score."""

    image_id: str
    captions: list[str]


class Batch(BaseModel):
    """The body of a scoring request."""

    items: list[Item]


def create_app(references: dict[str, list[str]]) -> FastAPI:
    """Returns the application, which scores captions against the given references of each image."""
    app = FastAPI()

    @app.post("/v1/score")
    def score(batch: Batch) -> dict[str, Any]:
        # pycocoevalcap takes one caption for each key, so every caption gets a key of its own.
        references_by_key = {}
        captions_by_key: dict[int, list[str]] = {}
        for item in batch.items:
            for caption in item.captions:
                key = len(captions_by_key)
                references_by_key[key] = references[item.image_id]
                captions_by_key[key] = [caption.lower()]

        _, caption_scores = Cider().compute_score(references_by_key, captions_by_key)

        remaining_scores = iter(caption_scores.tolist())
        scored_items = []
        for item in batch.items:
            rewards = [next(remaining_scores) for _ in item.captions]
            scored_items.append({"rewards": rewards, "components": {"cider": rewards}})
        return {"items": scored_items}

    @app.post("/v1/empty")
    async def empty() -> dict[str, Any]:
        return {}

    return app


def main() -> None:
    references = json.loads(Path(sys.argv[1]).read_bytes())
    port = int(sys.argv[2])
    # h11 and asyncio are what a plain `pip install uvicorn` uses, without its optional speed-ups.
    uvicorn.run(create_app(references), port=port, access_log=False, http="h11", loop="asyncio")


if __name__ == "__main__":
    main()
