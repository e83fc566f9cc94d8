"""`rnnserve run --horizon`. The expected times are pandas', and the numbers those of the plain loop."""

import io

import duckdb
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import rnnserve
from rnnserve.cli.main import app
from rnnserve.model import layers
from rnnserve.serving.repository import DEMOS
from tests.support.chains import assert_close
from tests.support.forecasters import FEATURES, STORES, sales_table, save_forecasters
from tests.support.manifests import save_manifest, save_weights

KEYS = "--group-by", "store", "--time", "date"
TABLE = sales_table()
CLEAN = TABLE.to_csv(index=False)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("forecasters")
    save_weights(root / "count" / "net.safetensors", fc=layers.Linear(weight=np.ones((1, 1)), bias=np.ones(1)))
    save_manifest(root / "count", "linear:fc", top='features = ["y"]')
    return root, save_forecasters(root)


@pytest.fixture
def run(models, tmp_path, monkeypatch):
    monkeypatch.setattr("rnnserve.tables.running.BATCH_VALUES", 400)  # so that there are several parts
    monkeypatch.setattr("rnnserve.cli.run.start_logging", lambda **_: None)

    def call(model, content, *flags):
        path = tmp_path / "in.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        arguments = ["run", models[0] / model, path, "--device", "cpu", *flags]
        printed = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout
        return printed and pd.read_csv(io.StringIO(printed), dtype={"store": str, "t": str, "clock": str})

    return call


def inputs(forecaster, rows, lead=False):
    """One store's history and future covariates, as a request has them."""
    values, end = rows[FEATURES].to_numpy(copy=True), rows.sales.notna().sum()
    if lead:
        values[:-1, 2] = values[1:, 2]
    return values[:end], values[end:, forecaster.covariates]


@pytest.mark.parametrize("order", ["as it is", "shuffled"])
@pytest.mark.parametrize(
    ("name", "window"),
    [(name, None) for name in ("sales", "windowed", "deepar", "rows", "darts", "neuralforecast")]
    + [("sales", 3), ("windowed", 0)],
)
def test_each_group_is_forecast_as_by_the_plain_loop(run, models, name, window, order):
    table = TABLE.sample(frac=1, random_state=0) if order == "shuffled" else TABLE
    found = run(name, table.to_csv(index=False), *KEYS, "--horizon", 6, *["--window", window] * (window is not None))
    assert list(found.columns) == ["store", "date", "sales"] and len(found) == 6 * len(STORES)
    assert order == "shuffled" or list(found.store.unique()) == STORES
    for store, rows in TABLE.groupby("store"):
        history, future = inputs(models[1][name], rows, lead=name == "deepar")
        own = found[found.store == store]
        assert list(own.date) == list(rows.date[rows.sales.isna()].astype(str))[:6]
        assert_close(own[["sales"]].to_numpy(), models[1][name].paths(history, future, 6, window)[0], 2e-5)


def test_quantiles_are_those_of_a_request(run, models):
    table = TABLE.assign(price=TABLE.price.where(TABLE.sales.notna()))
    found = run("normal", table.to_csv(index=False), *KEYS, "--horizon", 5, "--quantiles", "0.1, .975", "--samples", 50)
    assert list(found.columns[2:]) == [
        f"{name}{end}" for name in ("sales", "price") for end in ("", "_q0.1", "_q0.975")
    ]
    model = rnnserve.load(models[0] / "normal", "cpu")
    for store, rows in TABLE.groupby("store"):
        history, future = inputs(models[1]["normal"], rows)
        options = {"steps": 5, "future": [future[:4]], "quantiles": [0.1, 0.975], "samples": 50, "seed": 0}
        result = model.run([history], generate=options)
        expected = np.concatenate([result.generated, result.quantiles[0]]).transpose(1, 2, 0).reshape(5, 6)
        assert np.array_equal(found[found.store == store].iloc[:, 2:].to_numpy(np.float32), expected)


def test_a_horizon_needs_no_covariates_for_its_first_run(run, models):
    rows = TABLE[(TABLE.store == "007") & TABLE.sales.notna()]
    found = run("rows", rows.to_csv(index=False), "--horizon", 4)
    assert list(found.columns) == ["step", "sales"] and list(found.step) == [1, 2, 3, 4]
    assert_close(found[["sales"]].to_numpy(), models[1]["rows"].paths(rows[FEATURES].to_numpy(), [], 4)[0], 2e-5)


def series(times):
    return pd.DataFrame({"t": list(times), "y": range(len(times))}).to_csv(index=False)


def carried_on(run, times, *flags, known=8):
    found = run("count", series(times[:known]), "--time", "t", "--horizon", len(times) - known, *flags)
    assert list(found.y) == list(range(known, len(times)))
    return list(found.t)


@pytest.mark.parametrize(
    ("start", "step", "form"),
    [
        ("2023-12-31 17:00", "h", "%Y-%m-%d %H:%M:%S"),
        ("2024-02-28 22:00", "15min", "%Y-%m-%dT%H:%M"),
        ("2024-02-28", "250ms", "%Y-%m-%d %H:%M:%S.%f"),
        ("2024-02-10", "D", "%d.%m.%Y"),
        ("2024-02-10", "D", "%Y%m%d"),
        ("1969-12-10", "B", "%Y-%m-%d"),
        ("2024-02-14 16:00", "B", "%m/%d/%Y %I:%M %p"),
        ("2023-11-05", "W", "%b %d, %Y"),
        ("2023-01-31", "ME", "%Y-%m-%d"),
        ("2023-01-31", "BME", "%Y-%m-%d"),
        ("2023-01-02", "BQS", "%Y-%m-%d"),
        ("2023-04-30", "2ME", "%Y-%m-%d"),
        ("2023-03-01", "MS", "%Y-%m"),
        ("2023-03-01", "MS", "%b-%y"),
        ("1959-03-31", "QE", "%Y-%m-%d"),
        ("1959-01-01", "QS", "%Y-%m-%d"),
        ("1700-01-01", "YS", "%Y-%m-%d"),
        ("1700-01-01", "YS", "%Y"),
        ("2024-01-01", "28D", "%Y-%m-%d"),
    ],
)
def test_times_go_on_by_the_series_own_step(run, start, step, form):
    times = list(pd.date_range(start, periods=30, freq=step).strftime(form))
    flags = ("--date-format", form) * (form == "%b-%y")  # which could be a day
    assert carried_on(run, times, *flags) == times[8:]


@pytest.mark.parametrize(
    "times",
    [
        [str(each) for each in pd.period_range("1959Q3", periods=14, freq="Q")],
        [f"Q{each.quarter} {each.year}" for each in pd.period_range("1959Q3", periods=14, freq="Q")],
        [f"{pd.Timestamp('2023-05-30') + pd.DateOffset(months=at):%Y-%m-%d}" for at in range(14)],
        [f"{at / 10:g}" for at in range(-3, 12)],
        [str(1_700_000_000_000_000_001 + 3 * at) for at in range(12)],
        [each.isoformat() for each in pd.date_range("2024-03-27", periods=12, tz="Europe/Berlin")],
        [each.isoformat() for each in pd.date_range("2024-10-27", periods=12, freq="h", tz="Europe/Berlin")],
        [each.isoformat() for each in pd.date_range("2024-01-01", periods=12, freq="MS", tz="-03:30")],
        [f"2024-01-01T{hour:02}:00Z" for hour in range(12)],
    ],
    ids=lambda times: times[0],
)
def test_other_kinds_of_time(run, times):
    assert carried_on(run, times) == times[8:]


def test_a_form_that_would_lose_the_hour_is_not_used(run):
    times = ["2024-01-01", *(f"2024-01-01 {hour:02}:00" for hour in range(1, 8))]
    assert carried_on(run, [*times, "", ""]) == ["2024-01-01 08:00:00", "2024-01-01 09:00:00"]


def test_years_of_two_digits_and_unpadded_numbers_keep_their_form(run):
    assert carried_on(run, ["Nov-68", "Dec-68", "Jan-69"], "--date-format", "%b-%y", known=2) == ["Jan-69"]
    times = [f"3/20/2026 {hour}:00:00 PM" for hour in (7, 8, 9, 10)]
    assert carried_on(run, times, known=3) == ["03/20/2026 10:00:00 PM"]
    times = ["2026-01-01 00:00:00.000000000", "2026-01-02 00:00:00.000000000", ""]
    found = carried_on(run, times, "--date-format", "%Y-%m-%d %H:%M:%S.%n", "--time-unit", "days", known=2)
    assert found == ["2026-01-03 00:00:00.000000"]


def test_a_year_beside_a_number_is_months_only_if_it_turns(run):
    def table(periods, part):
        return pd.DataFrame({"year": periods.year, "t": getattr(periods, part), "y": 1}).to_csv(index=False)

    flags = "--time", "year", "--time", "t", "--horizon", 1
    assert run("count", table(pd.period_range("2025-11", periods=4, freq="M"), "month"), *flags).t[0] == "03"
    with pytest.raises(rnnserve.InputError, match="months, weeks or quarters"):
        run("count", table(pd.period_range("2025Q1", periods=4, freq="Q"), "quarter"), *flags)


def test_parquets_instants_go_on_only_where_their_zone_does_not_matter(run, tmp_path):
    def forecast(first, step):
        rows = f"SELECT TIMESTAMPTZ '{first}' + range * INTERVAL {step} HOUR AS t, 1 AS y FROM range(9)"
        duckdb.execute(f"COPY ({rows}) TO '{tmp_path}/in.parquet'")
        return run("count", (tmp_path / "in.parquet").read_bytes(), "--time", "t", "--horizon", 1).t[0]

    assert forecast("2026-07-01 00:00:00+02", 1) == "2026-07-01 07:00:00+00"
    assert forecast("2026-07-01 00:00:00+00", 24) == "2026-07-10 00:00:00+00"
    with pytest.raises(rnnserve.InputError, match="their own dates are not known"):
        forecast("2026-07-01 00:00:00+02", 24)


def test_named_targets_are_no_tokens_and_must_be_in_their_order(run, tmp_path):
    save_weights(tmp_path / "m" / "net.safetensors", fc=layers.Linear(weight=np.diag([2.0, 3]), bias=np.ones(2)))
    model = save_manifest(tmp_path / "m", "linear:fc", top='targets = ["a", "b"]')
    assert run(model, "a,b\n1,0\n0,1", "--horizon", 1).iloc[0].to_dict() == {"step": 1, "a": 1, "b": 4}
    with pytest.raises(rnnserve.InputError, match="column 'b' is in another place"):
        run(model, "b,a\n1,2", "--horizon", 1)
    with pytest.raises(rnnserve.InputError, match="at row 3, only some targets are blank"):
        run(model, "a,b\n1,2\n3,\n", "--horizon", 1, "--fill", 0)


def test_each_group_has_its_own_step_and_future_rows_keep_their_times(run):
    ranges = {step: pd.date_range("2024-03-22", periods=12, freq=step, tz="Europe/Berlin") for step in ("h", "B", "ME")}
    parts = [pd.DataFrame({"store": step, "t": times[:9], "y": 1.0}) for step, times in ranges.items()]
    parts[1].loc[5:, "y"] = np.nan  # its future rows go past the change of clocks
    found = run("count", pd.concat(parts).to_csv(index=False), "--group-by", "store", "--time", "t", "--horizon", 6)
    assert list(found.t[:3]) == list(map(str, ranges["h"][9:]))
    assert list(found.t[6:12]) == list(map(str, ranges["B"][5:11]))
    assert [each[:10] for each in found.t[12:15]] == list(ranges["ME"][9:].strftime("%Y-%m-%d"))


def test_a_date_and_a_time_in_two_columns(run):
    times = pd.date_range("2024-01-13 20:00", periods=6, freq="h")
    table = pd.DataFrame({"t": times.strftime("%b %d, %Y"), "clock": times.strftime("%I:%M %p"), "y": 1})
    found = run("count", table[:3].to_csv(index=False), "--time", "t", "--time", "clock", "--horizon", 3)
    assert found[["t", "clock"]].to_numpy().tolist() == table[["t", "clock"]][3:].to_numpy().tolist()


def test_parquet_keeps_its_types(run, tmp_path):
    rows = "SELECT 7 AS store, DATE '2024-01-01' + range::INTEGER AS t, range AS y FROM range(9)"
    duckdb.execute(f"COPY ({rows}) TO '{tmp_path}/in.parquet'")
    flags = "--group-by", "store", "--time", "t", "--horizon", 1, "-o", tmp_path / "out.parquet"
    run("count", (tmp_path / "in.parquet").read_bytes(), *flags)
    assert duckdb.sql(f"FROM '{tmp_path}/out.parquet'").fetchall() == [(7, pd.Timestamp("2024-01-10").date(), 9)]


def days(step, start="2024-01-01", count=12):
    return list(pd.date_range(start, periods=count, freq=step).strftime("%Y-%m-%d"))


def without(items, index):
    return [*items[:index], *items[index + 1 :]]


@pytest.mark.parametrize(
    ("times", "words"),
    [
        (without(days("D"), 1), r"gap: there is no row for 2024-01-02, between 2024-01-01 \(row 2\) and 2024-01-03"),
        (without(days("B"), 5), "gap: there is no row for 2024-01-08, between 2024-01-05"),
        (without(days("ME"), 1), "gap: there is no row for 2024-02-29"),
        (without(days("QS"), 10), "gap: there is no row for 2026-07-01"),
        ([*days("MS", count=7), "2024-08-15", "2024-09-01"], "2024-07-01 .* by 2024-08-15 .* step gives 2024-08-01"),
        ([*days("W", count=5), "2024-02-12"], "irregular step: 2024-02-04 .* gives 2024-02-11"),
        (["1", "2", "3", "4.5"], "irregular step: 3 .* by 4.5 .* gives 4"),
        (days("D", count=1), "1 row of history, up to 2024-01-01 .* does not show its step"),
        (days("B", "2024-01-05", 2), "does not show its step"),
        (days("D", count=4), "whether 2024-01-06, a Saturday, is a step"),
        ([f"01/{month:02}/2024" for month in range(1, 9)], "could be %d/%m/%Y or %m/%d/%Y"),
        (["202409", "202410", "202411", "202412"], "202412 could be a date or a count"),
        *(
            ([f"{start}{at}" for at in (1, 2, 3)], "could be a date or a count")
            for start in ("202536", "26012", "202601312", "20260131105")
        ),
        (["10:00", "10:01", "10:02"], "do not say their day or year|could be"),
        ([f"2024-01-01 00:00:00.00000000{at}" for at in range(3)], "nanoseconds"),
        (["9997-01-01", "9998-01-01", "9999-01-01"], "cannot go that far"),
    ],
)
def test_times_that_cannot_be_carried_on(run, times, words):
    with pytest.raises(rnnserve.InputError, match=words):
        run("count", series(times), "--time", "t", "--horizon", 3)


def test_what_settles_those(run):
    assert carried_on(run, days("D", count=8), "--time-unit", "days", known=4) == days("D", count=8)[4:]
    assert carried_on(run, days("D", count=5), known=4) == ["2024-01-05"]
    assert carried_on(run, ["202411", "202412", "202501"], "--date-format", "%Y%m", known=2) == ["202501"]


def blanked(row, column):
    table = TABLE.copy()
    table.loc[row, column] = np.nan
    return table


@pytest.mark.parametrize(
    ("name", "table", "flags", "words"),
    [
        ("sales", TABLE.drop(25), (), "store 'Zoë' has a gap: there is no row for 2026-03-05"),
        ("sales", blanked(25, "sales"), (), r"in store 'Zoë', at 2026-03-05 \(row 27\), 'sales' is blank"),
        ("sales", blanked(15, "promo"), (), r"store '007', at 2026-03-16 \(row 17\), there is no 'promo'.* 5 rows"),
        ("sales", TABLE.drop(range(17, 21)), (), "in store '007', at 2026-03-18, there is no 'price'"),
        ("deepar", blanked(19, "promo"), (), "at 2026-03-20 .* there is no 'promo'.* 6 rows"),
        ("windowed", TABLE.drop(range(21, 25)), (), "'Zoë' has 5 rows of history, up to 2026-03-09 .* window is 6"),
        ("sales", TABLE.drop(range(21, 30)), (), "store 'Zoë' has 0 rows of history"),
        ("sales", TABLE, ("--quantiles", "0.5"), "needs a model that gives a distribution"),
        ("deepar", TABLE, ("--quantiles", "10,90"), "between 0 and 1"),
        ("deepar", TABLE, ("--quantiles", "0.5", "--samples", 2**30), "over the limit"),
        ("sales", TABLE, ("--time-unit", "weeks"), "takes no timespans"),
        ("deepar", TABLE, ("--seed", 1), "pass that too"),
        ("rows", TABLE, ("--window", 0), "only with --window"),
        ("rows", TABLE, ("--window", 2), "store '007' has 2 steps, too short"),
    ],
)
def test_a_refusal_names_the_group_and_the_time(run, name, table, flags, words):
    with pytest.raises(rnnserve.InputError, match=words):
        run(name, table.to_csv(index=False), *KEYS, "--horizon", 6, *flags)


def test_only_what_is_needed_must_be_given_and_fill_leaves_the_future_alone(run, caplog):
    expected = run("sales", CLEAN, *KEYS, "--horizon", 6)
    assert run("sales", blanked([19, 20], "promo").to_csv(index=False), *KEYS, "--horizon", 6).equals(expected)
    repeated = TABLE.copy()
    repeated.loc[25, "sales"] = TABLE.sales[24]
    found = run("sales", blanked(25, "sales").to_csv(index=False), *KEYS, "--horizon", 6, "--fill", "forward")
    assert found.equals(run("sales", repeated.to_csv(index=False), *KEYS, "--horizon", 6)) and not found.equals(
        expected
    )
    assert caplog.messages == ["1 cells hold no number, and were filled"]


def test_a_file_from_excel_gives_the_same_numbers(run):
    saved = "Sales by store\r\n\r\n" + TABLE.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y")
    found, clean = (run("deepar", each, *KEYS, "--horizon", 7) for each in (saved.encode("utf-16"), CLEAN))
    assert list(found.sales) == list(clean.sales) and found.date[0] == "15.03.2026"


@pytest.mark.parametrize("flags", [(), ("--window", 4)])
def test_a_plain_run_reads_a_lead_covariate_from_the_next_row(run, models, flags):
    table = TABLE.dropna()
    found = run("deepar", table.to_csv(index=False), *KEYS, *flags)
    assert list(found.columns) == ["store", "date", "sales", "sales_deviation"]
    for store, rows in table.groupby("store"):
        history, own = inputs(models[1]["deepar"], rows, lead=True)[0][:-1], found[found.store == store].iloc[:, 2:]
        expected = models[1]["deepar"].reference.run([history[-4:] if flags else history]).outputs[0]
        assert own.iloc[-1].isna().all()
        assert_close(own.iloc[-2].to_numpy(), expected[-1], 2e-5)


def test_a_plain_run_names_each_parameter_of_each_step(run):
    found = run("normal-vector", TABLE.dropna().to_csv(index=False), *KEYS)
    assert list(found.columns[2:]) == [f"sales+{step}{end}" for end in ("", "_deviation") for step in range(1, 5)]


def test_a_model_that_takes_timespans_goes_on_by_its_unit(run):
    model, times = DEMOS / "co2-cfc", without(days("W"), 3)
    found = run(model, series(times), "--time", "t", "--time-unit", "weeks", "--horizon", 3)
    spans = [1, 1, 1, 2, *[1] * 7]
    expected = rnnserve.load(model).run([np.arange(11.0)[:, None]], timespans=[spans], generate={"steps": 3})
    assert list(found.t) == days("W", count=15)[12:]
    assert_close(found.iloc[:, 1:].to_numpy(), expected.generated[0], 1e-6)
    with pytest.raises(rnnserve.InputError, match="no two rows of the series are one unit apart"):
        run(model, series(times), "--time", "t", "--time-unit", "days", "--horizon", 3)
