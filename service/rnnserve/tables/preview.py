"""A table's result as JSON, for the page: its CSV, and some groups' inputs and outputs with their times as numbers.

    csv           the table route's usual reply
    header, keys  its columns, and how many of the first are keys
    features      the input's columns
    is_forecast   whether the query had a horizon
    axis          what times are: "date" or "utc", in milliseconds since 1970; "number"; or "step", from 0
    group_count   how many groups the table has
    groups        the first groups. Each has `name`, `input`, `output`, and `is_cut` if only its last rows are given

`input` and `output` each have `times` and `rows`. An input's cells are numbers, or null if blank. An output's cells are
text, and its `times` is null if its steps are not the input's.
"""

from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from rnnserve.errors import InputError
from rnnserve.model.batch import Integers, ranges
from rnnserve.model.signature import Signature
from rnnserve.tables.database import Confinement
from rnnserve.tables.groups import Groups
from rnnserve.tables.model import TableModel
from rnnserve.tables.options import Options
from rnnserve.tables.output import Query, output_names
from rnnserve.tables.run import run_table
from rnnserve.tables.running import answers_each_row
from rnnserve.tables.source import Source, trimmed
from rnnserve.tables.steps import Steps
from rnnserve.tables.times import choose_reading

MOST_VALUES = 400_000  # about as many as a browser draws and keeps with ease
MOST_GROUPS = 500
_LEAST_ROWS = 200  # of a group, before others are shown


def write_preview(
    model: TableModel, path: Path, options: Options, output: Path, scratch: Path, confinement: Confinement | None
) -> None:
    wrap = partial(_wrap, model.signature, options, output)
    run_table(model, path, options, output, scratch, confinement=confinement, once_written=wrap)


def _wrap(signature: Signature, options: Options, output: Path, source: Source, steps: Steps, query: Query) -> None:
    """Replaces the CSV at `output` with JSON that holds it."""
    preview = _Preview(signature, options, source, steps, query)
    document = {
        "header": [column.name for column in query.columns],
        "keys": preview.keys,
        "features": [steps.name_of(at) for at in range(signature.input_size)],
        "axis": preview.axis,
        "is_forecast": bool(options.horizon),
        "group_count": len(steps.order.starts),
        "groups": preview.groups(),
        "csv": output.read_bytes().decode(),
    }
    output.write_bytes(orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY))


def _axis(source: Source, steps: Steps, options: Options) -> str:
    if steps.time is None:
        return "step"
    try:
        # A run is content with any reading that gives the same order. An axis also shows distances.
        choose_reading(steps.database, source, options.date_format, needs_spans=True)
    except InputError:
        return "step"
    if not steps.time.is_date:
        return "number"
    return "utc" if steps.time.has_offsets else "date"


class _Preview:
    """Of the first groups, and the last rows of each."""

    def __init__(self, signature: Signature, options: Options, source: Source, steps: Steps, query: Query) -> None:
        self._signature, self._options, self._steps, self._query = signature, options, steps, query
        self.axis = _axis(source, steps, options)
        if options.horizon:
            self.keys = len(options.group_by) + max(1, len(options.time))
        else:
            self.keys = len(query.columns) - len(output_names(signature)) - bool(signature.names.labels)

        horizon = options.horizon or 0
        most_rows = max(1, MOST_VALUES // (signature.input_size + len(query.columns)))
        count = max(1, min(MOST_GROUPS, most_rows // (_LEAST_ROWS + 2 * horizon)))
        self._starts = steps.order.starts[:count]
        self._stops = np.append(steps.order.starts[1:], steps.count)[:count]
        self._firsts = np.maximum(self._starts, self._stops - most_rows // len(self._starts) - horizon)
        self._rows = ranges(self._firsts, self._stops - self._firsts)

    def groups(self) -> list[dict[str, Any]]:
        parts = zip(self._names(), self._firsts > self._starts, self._inputs(), self._outputs(), strict=True)
        return [
            {"name": name, "is_cut": bool(is_cut), "input": given, "output": made}
            for name, is_cut, given, made in parts
        ]

    def _fetch(self, columns: list[str], table: str, row: str, rows: Integers, order: str = "") -> Any:
        query = f"SELECT {', '.join(columns)} FROM {table} WHERE {row} IN (FROM wanted) ORDER BY {row}{order}"
        return self._steps.database.register("wanted", {"place": rows}).execute(query)

    def _names(self) -> list[str]:
        keys = [trimmed(f"k{at}") for at in range(len(self._options.group_by))] or ["''"]
        return [", ".join(cells) for cells in self._fetch(keys, "steps", "rowid", self._starts).fetchall()]

    def _as_number(self, time: str) -> str:
        """A date is milliseconds since 1970, as JavaScript has it."""
        if self.axis == "step":
            return "0"
        return f"({time})::DOUBLE" if self.axis == "number" else f"(({time}) // 1000)::DOUBLE / 1000"

    def _inputs(self) -> list[dict[str, Any]]:
        features = [f"x{at}" for at in range(self._signature.input_size)]
        columns = [*features, f"{self._as_number('t')} AS time"]
        found = self._fetch(columns, "steps", "rowid", self._rows).fetchnumpy()
        values = np.stack([found[name] for name in features], 1)
        lengths = self._stops - self._firsts
        times = self._rows - self._starts.repeat(lengths) if self.axis == "step" else found["time"]
        cuts = lengths.cumsum()[:-1]
        parts = zip(np.split(times, cuts), np.split(values, cuts), strict=True)
        return [{"times": own_times, "rows": rows} for own_times, rows in parts]

    def _outputs(self) -> list[dict[str, Any]]:
        """The result's rows as text. Each has an owner: the row of `steps` that it answers, or its group's first."""
        is_forecast = bool(self._options.horizon)
        each_row = not is_forecast and answers_each_row(self._signature, self._options.window)
        owner, step = ("steps.rowid", "0") if each_row else ("owner", "answers.step")
        cells = [f"coalesce({trimmed(f'({column.sql})')}, '')" for column in self._query.columns]
        columns = [f"{owner} AS own", f"{step} AS ahead", f"[{', '.join(cells)}] AS cells"]
        if not is_forecast:
            columns.append(f"{self._as_number('steps.t')} AS time")
        table = f"(SELECT {', '.join(columns)} FROM {self._query.source})"
        if is_forecast:
            table = self._with_future_times(table)
        wanted = self._starts if is_forecast else self._rows
        found = self._fetch(["own", "ahead", "time", "cells"], table, "own", wanted, ", ahead").fetchall()

        owners, aheads, times = (np.array([row[at] for row in found]) for at in range(3))
        groups = np.searchsorted(self._starts, owners, "right") - 1
        if self.axis == "step" and is_forecast:
            times = Groups.of(self._steps).lengths[groups] + aheads - 1
        elif self.axis == "step":
            times = owners - self._starts[groups]
        has_times = is_forecast or each_row  # else they are not the input's steps
        bounds = np.searchsorted(groups, np.arange(len(self._starts) + 1)).tolist()
        return [
            {"times": times[start:stop] if has_times else None, "rows": [row[3] for row in found[start:stop]]}
            for start, stop in pairwise(bounds)
        ]

    def _with_future_times(self, table: str) -> str:
        """They are written as the table writes its own, unless that form cannot hold them."""
        if self._steps.time is None:
            return f"(SELECT *, 0 AS time FROM {table})"
        cell = f"array_to_string(cells[{len(self._options.group_by) + 1}:{self.keys}], ' ')"
        time = f"coalesce({self._steps.time.sql}, epoch_us(try_cast(cell AS TIMESTAMP))::HUGEINT * 1000)"
        if self.axis == "number":
            time = f"coalesce(try_cast(cell AS DOUBLE), ({self._steps.time.sql})::DOUBLE)"
        return f"(SELECT *, {self._as_number(time)} AS time FROM (SELECT *, {cell} AS cell FROM {table}))"
