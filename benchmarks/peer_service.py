"""The peer of `service_speed`: POST /v1/score as one would write it with FastAPI and pycocoevalcap.

Usage: peer_service.py REFERENCES PORT. It is spared the Java tokenizer, which would start a JVM for each request.
/v1/empty does nothing, so it shows what HTTP alone costs.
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
    image_id: str
    captions: list[str]


class Batch(BaseModel):
    items: list[Item]


def main() -> None:
    app, references = FastAPI(), json.loads(Path(sys.argv[1]).read_bytes())

    @app.post("/v1/score")
    def score(batch: Batch) -> dict[str, Any]:
        pairs = [(references[item.image_id], [text.lower()]) for item in batch.items for text in item.captions]
        truths, captions = (dict(enumerate(each)) for each in zip(*pairs, strict=True))
        scores = iter(Cider().compute_score(truths, captions)[1].tolist())
        rewards = [[next(scores) for _ in item.captions] for item in batch.items]
        return {"items": [{"rewards": each, "components": {"cider": each}} for each in rewards]}

    @app.post("/v1/empty")
    async def empty() -> dict[str, Any]:
        return {}

    # As `pip install uvicorn` runs it.
    uvicorn.run(app, port=int(sys.argv[2]), access_log=False, http="h11", loop="asyncio")


if __name__ == "__main__":
    main()
