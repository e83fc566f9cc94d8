"""The recipes for forecasting libraries give each library's own `predict`, in Python and from a table."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import MinMaxScaler
from torch import nn

import rnnserve
from tests.export.support import runtime
from tests.support.server import run_cli

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
DAYS, AHEAD = 70, 14

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("PL_GLOBAL_SEED", "1")  # which Lightning sets, and would leave behind


def blocks(title, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE.partition(f"### {title}")[2].partition("###")[0], re.DOTALL)


def follow(title, **names):
    names |= {"rnnserve": rnnserve, "torch": torch, "nn": nn, "MinMaxScaler": MinMaxScaler}
    exec("\n".join(blocks(title, "python")), names)
    return names


def from_the_table(title):
    done = run_cli(*shlex.split(blocks(title, "sh")[0])[1:])
    assert done.returncode == 0, done.stderr
    return pd.read_csv("forecast.csv")


def days_after(last, count):
    return pd.date_range(last, periods=count + 1)[1:].strftime("%Y-%m-%d").tolist()


def assert_equal(actual, expected):
    """Each series is judged on its own scale."""
    expected = np.array(expected)
    actual = np.reshape(actual, expected.shape)
    assert np.isfinite(actual).all() and np.isfinite(expected).all()
    errors = np.abs(actual - expected).max(-1) / np.maximum(np.abs(expected).max(-1), 1)
    assert errors.max() <= 1e-5


@pytest.fixture
def stores(rng):
    """Two, of which the last days are to be forecast."""

    def store(name, level):
        price, promo = rng.uniform(8, 12, DAYS), 1.0 * (rng.random(DAYS) < 0.3)
        sales = level + 40 * np.sin(np.arange(DAYS)) - 15 * price + 80 * promo
        dates = pd.date_range("2025-01-01", periods=DAYS)
        return pd.DataFrame({"store": name, "date": dates, "sales": sales, "price": price, "promo": promo})

    return [store("north", 500), store("south", 300)]


def fit_darts(kind, stores, covariates, **settings):
    """The model, and its `predict` in real units."""
    import darts.models
    from darts.dataprocessing.transformers import Scaler

    def series(columns):
        return [darts.TimeSeries.from_dataframe(each, "date", columns).astype(np.float32) for each in stores]

    scaler = Scaler(global_fit=True)
    history = scaler.fit_transform([each[:-AHEAD] for each in series(["sales"])])
    given = {}
    if covariates:
        known = Scaler(global_fit=True).fit([each[:-AHEAD] for each in series(covariates)])
        given["future_covariates"] = known.transform(series(covariates))
    training = {"n_epochs": 3, "optimizer_kwargs": {"lr": 0.02}, "random_state": 0, "pl_trainer_kwargs": dict(QUIET)}
    model = getattr(darts.models, kind)(model="LSTM", hidden_dim=12, n_rnn_layers=2, **training, **settings)
    model.fit(history, **given)
    return model, lambda n: [
        each.values()[:, 0] for each in scaler.inverse_transform(model.predict(n, history, **given))
    ]


def test_darts_rnn_model_with_future_covariates(stores):
    model, predict = fit_darts("RNNModel", stores, ["price", "promo"], input_chunk_length=5, training_length=10)
    expected, train = predict(AHEAD), pd.concat(each[:-AHEAD] for each in stores)
    dates = [str(each.date()) for each in stores[0].date[-AHEAD:]]
    for each in stores:
        each.loc[DAYS - AHEAD :, "sales"] = np.nan
    made = follow("darts: `RNNModel`", model=model, train=train, store=stores[0])
    assert runtime(rnnserve.load("models/demand", "cpu")) == "native"
    assert_equal(made["forecast"], expected[0])

    pd.concat(stores).to_csv("sales.csv", index=False)
    table = from_the_table("darts: `RNNModel`")
    assert table.date.tolist() == 2 * dates
    assert_equal(table.sales, expected)


@pytest.mark.parametrize("window", [10, 4], ids=["longer than the horizon", "shorter"])
def test_darts_block_rnn_model(window, stores):
    model, predict = fit_darts("BlockRNNModel", stores, [], input_chunk_length=window, output_chunk_length=7)
    histories = [each[:-AHEAD] for each in stores]
    follow("darts: `BlockRNNModel`", model=model, train=pd.concat(histories))
    served = rnnserve.load("models/weekly", "cpu")
    recent = [each[-window:] for each in histories] if window < 7 else histories  # that module takes one length
    for steps in (3, 21, 9, 18, 19):  # the last three move the last run back; 19 adds more than the shorter window
        assert_equal(served.run(recent, generate={"steps": steps}).generated, predict(steps))

    pd.concat(histories).to_csv("sales.csv", index=False)
    table = from_the_table("darts: `BlockRNNModel`")
    assert table.date.tolist() == 2 * days_after(histories[0].date.iloc[-1], 20)
    assert_equal(table.sales, predict(20))


@pytest.mark.parametrize(
    ("kind", "setting", "words"),
    [
        ("RNNModel", "likelihood", "likelihood"),
        ("BlockRNNModel", "likelihood", "likelihood"),
        ("BlockRNNModel", "output_chunk_shift", "wrong dates"),
    ],
)
def test_a_darts_model_that_a_recipe_does_not_cover(kind, setting, words):
    import darts.models
    from darts.utils.likelihood_models import GaussianLikelihood

    settings = {setting: GaussianLikelihood() if setting == "likelihood" else 2}
    model = getattr(darts.models, kind)(input_chunk_length=4, output_chunk_length=1, **settings)
    with pytest.raises(AssertionError, match=words):
        follow(f"darts: `{kind}`", model=model)


def test_neuralforecast_lstm(rng, caplog):
    from neuralforecast import NeuralForecast
    from neuralforecast.models import LSTM

    series = {
        "constant": np.full(DAYS, 7.0),
        "constant and large": np.full(DAYS, 654_321.0),
        "intermittent": 1.0 * (np.arange(DAYS) % 4 == 1) * rng.integers(1, 9, DAYS),  # a MAD of 0, and a deviation
        "large": 5e4 + 3e3 * rng.normal(size=DAYS),
        "seasonal": 100 + 20 * np.sin(np.arange(DAYS) / 3) + rng.normal(size=DAYS),
        "zero": np.zeros(DAYS),
    }
    dates = pd.date_range("2025-01-01", periods=DAYS)
    history = pd.concat(pd.DataFrame({"unique_id": name, "ds": dates, "y": y}) for name, y in series.items())
    # An even window has two middle values. Without num_lr_decays, the library gives torch a float for a count.
    settings = {"encoder_hidden_size": 16, "max_steps": 10, "learning_rate": 0.002, "num_lr_decays": 1}
    fitted = NeuralForecast([LSTM(7, 12, enable_checkpointing=False, **settings, **QUIET)], "D")
    fitted.fit(history)

    def predict(steps):
        return fitted.predict(h=steps).LSTM.to_numpy().reshape(len(series), steps)

    follow("neuralforecast", fitted=fitted)
    served = rnnserve.load("models/lstm", "cpu")
    assert "must be sent whole" in caplog.text and "one at a time" not in caplog.text  # the loader's notices
    for steps in (7, 21, 9, 19):  # the last two move the last run back
        forecast = served.run([y[:, None] for y in series.values()], generate={"steps": steps})
        assert_equal(forecast.generated, predict(steps))

    assert np.ptp(forecast.generated[-1][:7]) > 1e-3  # or the steps of a run could be taken in any order

    with pytest.raises(rnnserve.InputError, match="has 9 steps, too short"):
        served.run([series["seasonal"][:9, None]], generate={"steps": 7})

    repeated = np.full((12, 1), 3.3, np.float32)
    for flat in (repeated, -repeated, repeated + np.spacing(repeated) * (np.arange(12)[:, None] == 4)):
        with pytest.raises(rnnserve.InputError, match=r"sequence 1 has no finite output\..* one repeated fraction"):
            served.run([series["zero"][:, None], flat], generate={"steps": 7})

    history.to_csv("series.csv", index=False)
    table = from_the_table("neuralforecast")
    assert table.ds.tolist() == len(series) * days_after(dates[-1], 20)
    assert_equal(table.y, predict(20))


def test_a_neuralforecast_loss_that_the_recipe_does_not_cover():
    from neuralforecast import NeuralForecast
    from neuralforecast.losses.pytorch import MQLoss
    from neuralforecast.models import LSTM

    with pytest.raises(AssertionError, match="point loss"):
        follow("neuralforecast", fitted=NeuralForecast([LSTM(7, 12, loss=MQLoss())], "D"))
