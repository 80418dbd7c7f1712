"""Bodies into messages, with one short error that names the field."""

import codecs
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from capcritic.common.errors import RequestError
from capcritic.reward_server.service import limits

Body = TypeVar("Body", bound=BaseModel)
_MOST_ERRORS_READ = 200_000


def parse(kind: type[Body], body: bytes) -> Body:
    """As JSON, whatever the Content-Type says: `curl -d` calls it a form."""
    if len(body) > limits.COMMAS_PER_BODY and body.count(b",") > limits.COMMAS_PER_BODY:
        raise limits.Refusal(413, f"The body has over {limits.COMMAS_PER_BODY:,} values. Send vectors as base64.")
    try:
        return kind.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        raise _explained(error) from None


def checked(kind: type[Body], /, **fields: Any) -> Body:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _explained(error) from None


def _explained(error: ValidationError) -> RequestError:
    count = error.error_count()
    if count > _MOST_ERRORS_READ:
        return RequestError(f"The request has {count:,} wrong fields.")
    first = error.errors(include_url=False, include_input=False, include_context=False)[0]
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.80}" for part in first["loc"]).removeprefix(".")
    cause = "There is no such field" if first["type"] == "extra_forbidden" else first["msg"]
    more = f" (and {count - 1:,} more)" if count > 1 else ""
    return RequestError(f"{field or 'The request'}: {cause.removeprefix('Value error, '):.300}{more}.")
