"""The base of every message. It is apart from them, so that `evaluate` need not build the service's at its start."""

from pydantic import BaseModel, ConfigDict


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)
