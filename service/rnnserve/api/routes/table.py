"""POST /v1/models/{name}/table"""

import json
from importlib.util import find_spec
from typing import Annotated, Any
from urllib.parse import parse_qsl

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rnnserve.api.exchange import CSV, JSON, Current, Exchange, Reply
from rnnserve.api.routing import new_router, replies_in
from rnnserve.errors import InputError, NotFoundError
from rnnserve.model.generation.generation import MAX_HORIZON
from rnnserve.serving.table_readers import TableAnswer

router = new_router("inference")

_MOST_WARNING_LETTERS = 300  # of each, since a proxy takes only a few kilobytes of headers


class TableQuery(BaseModel):
    """The flags of `rnnserve run`."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    group_by: list[str] = []
    """Each value of these columns is a sequence."""
    time: list[str] = []
    """The column that orders each sequence. Repeat it for a date and a time of day."""
    horizon: Annotated[int, Field(ge=1, le=MAX_HORIZON)] | None = None
    """Forecast this many steps of each group."""
    quantiles: str | None = None
    """Of the forecast, such as 0.1,0.9."""
    samples: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    """The paths to draw for quantiles; 100 if not given."""
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    """Of those draws; 0 if not given."""
    window: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    """Answer each row, or forecast, from this many last rows alone; 0 reads each sequence whole."""
    features: str | None = None
    """The model's inputs in order, such as a,b, if it does not name them."""
    fill: str | None = None
    """For blanks: forward, or a number."""
    time_unit: str | None = None
    """A timespan of 1, such as days or 15min."""
    date_format: str | None = None
    """Of the time column, such as %d/%m/%Y."""
    decimal: str | None = None
    """The decimal mark, where the numbers do not show it."""
    encoding: str | None = None
    """If it is not UTF-8, such as cp1252."""
    header_rows: Annotated[int, Field(ge=0, le=100)] | None = None
    """The rows of the header; 0 is none."""


def _description() -> dict[str, Any]:
    parameters = [
        {"name": name, "in": "query", "description": schema.pop("description"), "schema": schema}
        for name, schema in TableQuery.model_json_schema()["properties"].items()
    ]
    content = {
        "text/csv": {"schema": {"type": "string"}},
        "application/octet-stream": {"schema": {"type": "string", "format": "binary"}},
    }
    return {"parameters": parameters, "requestBody": {"required": True, "content": content}}


@router.post("/v1/models/{name}/table", openapi_extra=_description(), **replies_in("text/csv"))
async def table(exchange: Current, name: str) -> Reply:
    """Run or forecast a CSV, TSV or Parquet file, and get the CSV that `rnnserve run` would write.

    The header `Rnnserve-Warnings` has any warnings, as a JSON list. With `Accept: application/json`, the reply is
    JSON that holds the CSV and what the page plots.
    """
    # Exactly, since some clients list JSON among all that they accept.
    wants_json = exchange.headers.get(b"accept", b"").strip().lower() == b"application/json"
    body, warnings = await read_table(exchange, name, "preview" if wants_json else "run")
    kind = JSON if wants_json else CSV
    listed = json.dumps([each[:_MOST_WARNING_LETTERS] for each in warnings]).encode()
    return Reply(body, headers=[*kind, (b"rnnserve-warnings", listed)] if warnings else kind)


@router.post("/v1/models/{name}/table/columns", response_model=dict[str, Any], openapi_extra=_description())
async def table_columns(exchange: Current, name: str) -> Reply:
    """A table's columns, with those that its data show to hold its time and its groups. The model is not run."""
    return Reply((await read_table(exchange, name, "columns")).body)


async def read_table(exchange: Exchange, name: str, operation: str) -> TableAnswer:
    served, options = exchange.served(name), _read_query(exchange.query)
    if find_spec("duckdb") is None:
        raise NotFoundError("tables need DuckDB; on the server, run: pip install 'rnnserve[tables]'")
    if exchange.headers.get(b"content-type", b"").lower().startswith(b"multipart/"):
        raise InputError("the body is a form; send the file itself, as with curl --data-binary @file.csv")
    return await exchange.service.table_readers.answer(served, exchange, operation, exchange.body, options)


def _read_query(query: bytes) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for key, value in parse_qsl(query.decode(errors="replace"), keep_blank_values=True):
        if key in ("group_by", "time"):
            given.setdefault(key, []).append(value)
        elif given.setdefault(key, value) != value:
            raise InputError(f"the query has {key[:80]} twice; give it once, with commas between any several values")
    try:
        return TableQuery.model_validate(given).model_dump()
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])[:80]
        if problem["type"] == "extra_forbidden":
            raise InputError(f"the query has {key!r}; expected any of {', '.join(TableQuery.model_fields)}") from None
        expected = problem["msg"].replace("Input should be", "expected")
        raise InputError(f"{key} is {problem['input']!r:.60}; {expected}") from None
