"""The base class of every message.

It has its own module so that `evaluate` starts without building the pydantic models of the service's messages.
"""

from pydantic import BaseModel, ConfigDict


class Message(BaseModel):
    """A pydantic model that rejects unknown fields, NaN and infinity, and describes each field by its docstring."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)
