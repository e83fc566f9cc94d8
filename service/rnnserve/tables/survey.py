"""What a table's columns are, for the page: which hold its time and its groups, where the data leave no doubt.

The reply of POST /v1/models/{name}/table/columns:

    columns         the table's column names
    spare           how many of them the model does not take
    time, group_by  the columns chosen; null if there are candidates and the data do not decide
    candidates      {"time": [...], "group_by": [...]}
    future_rows     how many rows with blank targets every group ends in
"""

import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any

import orjson
from duckdb import DuckDBPyConnection

from rnnserve.errors import InputError
from rnnserve.model.generation.fitness import target_columns, why_cannot_generate
from rnnserve.model.signature import Signature
from rnnserve.tables.database import Confinement, connect
from rnnserve.tables.header import is_number
from rnnserve.tables.model import TableModel, Work
from rnnserve.tables.numbers import MISSING
from rnnserve.tables.options import Options
from rnnserve.tables.run import open_table
from rnnserve.tables.source import Source, WidthError, is_index_name, quoted, trimmed
from rnnserve.tables.times import choose_reading, time_cell

_MOST_TIMES, _MOST_KEYS, _MOST_PARTS = 6, 8, 3  # columns that are tried as a time, as a group's key, and together
_CLOCK = re.compile(r"\d\d?[:.]\d\d([:.]\d\d(\.\d+)?)?( [AP]M)?")
_BARE_DATE = r"\d{8}|\d+\.\d+\.\d+.*"  # which `is_number` passes
_FRACTION = r"[-+]?\d*[.,]\d*[1-9]\d*([eE][-+]?\d+)?"


def write_survey(
    model: TableModel, path: Path, options: Options, output: Path, scratch: Path, confinement: Confinement | None
) -> None:
    """The time and the groups in `options` are used only to count future rows."""
    signature = model.signature
    features = options.features or (signature.names.features if options.header_rows != 0 else ())
    unkeyed = options._replace(features=features, group_by=(), time=())
    with connect(signature, scratch, confinement) as database:
        source = _open(database, path, scratch, unkeyed, model)
        with source.reading():
            survey = _Survey(database, source, signature, options._replace(features=features))
            output.write_bytes(orjson.dumps(survey.findings()))


def _open(database: DuckDBPyConnection, path: Path, scratch: Path, options: Options, model: TableModel) -> Source:
    """Where no features are named, the table may be wider than the model by keys that are not known yet."""

    def read(width: int) -> Source:
        database.execute("DROP VIEW IF EXISTS raw")
        source = open_table(database, path, Path(tempfile.mkdtemp(dir=scratch)), options, width)
        model.admit(Work(source.most_rows))
        with source.reading():
            database.execute("SELECT count(*) FROM raw")
        return source

    def read_at_least(width: int) -> Source:
        try:
            return read(width)
        except WidthError as error:
            if options.features or error.found < width:
                raise
            return read(error.found)

    try:
        return read_at_least(model.signature.input_size)
    except InputError as error:
        if not options.features and error.code == "invalid_input":
            with suppress(InputError):  # a title may have been taken for the header
                return read_at_least(model.signature.input_size + 1)
        raise


class _Survey:
    """Columns go by their names in `raw`."""

    def __init__(self, database: DuckDBPyConnection, source: Source, signature: Signature, options: Options) -> None:
        self._database, self._source, self._signature, self._options = database, source, signature, options
        self._names = {f"c{at}": name.strip() for at, name in enumerate(source.header) if name.strip()}
        self._count: int = self._row("SELECT count(*) FROM raw")[0]
        if options.features:
            self._spare = [column for column in self._names if column not in source.features]
            self._room = len(self._spare)
        else:
            self._room = len(source.features) - signature.input_size
            self._spare = [each for each, name in self._names.items() if self._room or is_index_name(name)]

    def findings(self) -> dict[str, Any]:
        """`time` and `group_by` are None where there are candidates, and nothing decides between them."""
        times = self._times()
        time = self._proved_time(times)
        others = [each for each in self._spare if each not in (time or times)]
        has_one_row_a_time = bool(time) and self._distinct(time or []) == self._count
        keys = self._keys(others, has_one_row_a_time) if self._room > len(time or ()) else []
        groups = self._proved_groups(keys, time) if keys else []
        return {
            "columns": list(self._names.values()),
            "spare": self._room,
            "time": self._named(time),
            "group_by": self._named(groups),
            "candidates": {"time": self._named(times), "group_by": self._named(keys)},
            "future_rows": self._future_rows(
                self._chosen(self._options.time) or time or [], self._chosen(self._options.group_by) or groups or []
            ),
        }

    def _named(self, columns: list[str] | None) -> list[str] | None:
        return None if columns is None else [self._names[each] for each in columns]

    def _chosen(self, names: Sequence[str]) -> list[str]:
        return [column for name in names for column, own in self._names.items() if own == name]

    def _first_cell(self, column: str) -> str:
        return self._row(f"SELECT min(cell) FROM (SELECT {trimmed(column)} AS cell FROM raw LIMIT 1)")[0] or ""

    def _time_sql(self, columns: list[str]) -> tuple[str | None, bool]:
        """SQL for the time of `cell`, or None if there are two readings; and whether it is a date."""
        self._source.times = columns
        self._database.execute("DROP TABLE IF EXISTS times")  # a refusal leaves it
        try:
            reading = choose_reading(self._database, self._source, self._options.date_format, needs_spans=False)
        except InputError:
            return None, True
        return reading.sql, reading.is_date

    def _times(self) -> list[str]:
        """The columns of dates or times of day. Bare numbers could be anything, unless their eight digits are dates."""

        def may_be_one(cell: str) -> bool:
            return bool(re.search(r"\d", cell)) and (not is_number(cell) or bool(re.fullmatch(_BARE_DATE, cell)))

        found = []
        for column in [each for each in self._spare if may_be_one(self._first_cell(each))][:_MOST_TIMES]:
            sql, is_date = self._time_sql([column])
            cells = f"(SELECT {trimmed(column)} AS cell FROM raw LIMIT 100)"
            # Most will do, since a run names the row of any other.
            if is_date and self._row(f"SELECT 2 * count({sql or 'cell'}) > count(*) FROM {cells}")[0]:
                found.append(column)
        return found

    def _proved_time(self, times: list[str]) -> list[str] | None:
        """A lone one, or a date and a time of day."""
        if len(times) < 2:
            return times
        clocks = [each for each in times if _CLOCK.fullmatch(self._first_cell(each))]
        dates = [each for each in times if each not in clocks]
        if len(dates) == len(clocks) == 1 and ":" not in self._first_cell(dates[0]):
            return dates + clocks
        return None

    def _keys(self, columns: list[str], has_one_row_a_time: bool) -> list[str]:
        """Those whose values repeat, as names of series do. Where no time repeats, fractions are measurements."""
        found = []
        for column in columns:
            cell = f"nullif({trimmed(column)}, '')"
            are_numbers = f"bool_and(try_cast(replace({cell}, ',', '.') AS DOUBLE) IS NOT NULL OR {cell} IS NULL)"
            fractions = f"{are_numbers} AND bool_or(regexp_full_match({cell}, {quoted(_FRACTION)}))"
            kinds, has_fractions = self._row(f"SELECT count(DISTINCT {cell}), {fractions} FROM raw")
            if 1 < kinds <= (self._count + 1) / 2 and not (has_one_row_a_time and has_fractions):
                found.append((kinds, column))
        return [column for _, column in sorted(found, key=lambda each: each[0])]

    def _proved_groups(self, keys: list[str], time: list[str] | None) -> list[str] | None:
        """The fewest columns that tell repeated times apart, if they make no more groups than that takes."""
        if not time or 4 * self._distinct(time) > 3 * self._count:  # a few repeats may be the clocks going back
            return None
        cells = ", ".join(map(trimmed, time))
        (series,) = self._row(f"SELECT max(n) FROM (SELECT count(*) AS n FROM raw GROUP BY {cells})")
        for size in range(1, _MOST_PARTS + 1):
            fitting = [
                sorted(parts, key=self._spare.index)
                for parts in combinations(keys[:_MOST_KEYS], size)
                if self._distinct([*parts]) == series and self._distinct([*parts, *time]) == self._count
            ]
            if fitting:
                agree = self._distinct([each for parts in fitting for each in parts]) == series
                return fitting[0] if agree else None
        return None

    def _distinct(self, columns: list[str]) -> int:
        count: int = self._row(f"SELECT count(DISTINCT ({', '.join(map(trimmed, columns))}, 0)) FROM raw")[0]
        return count

    def _future_rows(self, time: list[str], groups: list[str]) -> int:
        """The rows with blank targets that every group ends in."""
        signature, features = self._signature, self._source.features
        if not self._options.features:
            features = [each for each in features if each not in (*time, *groups)]
        if signature.vocabulary_size or why_cannot_generate(signature) or len(features) != signature.input_size:
            return 0
        words = ", ".join(map(quoted, sorted(MISSING)))
        cells = (f"lower(trim(coalesce({features[at]}::VARCHAR, '')))" for at in target_columns(signature))
        is_blank = " AND ".join(f"{cell} IN ({words})" for cell in cells)
        order = self._time_sql(time)[0] if time else None
        key = ", ".join([*map(trimmed, groups), "''"])
        cell = time_cell(self._source) if time else "''"
        rows = f"SELECT [{key}] AS key, {is_blank} AS is_blank, {cell} AS cell FROM raw"
        timed = f"SELECT key, is_blank, {order or 'row_number() OVER ()'} AS t FROM ({rows})"
        marked = f"SELECT key, t > max(if(is_blank, NULL, t)) OVER (PARTITION BY key) AS is_future FROM ({timed})"
        counts = f"SELECT count(if(is_future, 1, NULL)) AS n FROM ({marked}) GROUP BY key"
        return self._row(f"SELECT min(n) FROM ({counts})")[0] or 0

    def _row(self, query: str) -> tuple[Any, ...]:
        return self._database.execute(query).fetchall()[0]
