"""Forecasts of exported modules, beside plain torch loops."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import StandardScaler
from torch.distributions import Laplace, Normal
from torch.nn.functional import pad, softplus

import rnnserve
from rnnserve.exporting import exporter
from tests.export.forecasters import (
    CENTER,
    FEATURES,
    FED,
    SCALER,
    SPREAD,
    TARGETS,
    WINDOW,
    a_whole_window,
    exported,
    history_and_prices,
    in_spreads,
    joined,
    last_three,
    last_three_students,
    learned_deviation,
    network,
    next_step,
    normal,
    normals_of_one_length,
    student,
    three_ahead,
    three_joined,
    three_normals,
    torch_loop,
)
from tests.export.support import HIDDEN, assert_matches, build, floats, gru, head, runtime
from tests.support.server import free_port, run_cli, serve


@pytest.mark.parametrize(
    ("forward", "on", "options", "distribution"),
    [
        (next_step, "native", {}, None),
        (next_step, "native", {"keep_state": True}, None),
        (normal, "native", {"keep_state": True}, "normal"),
        (student, "native", {}, "student_t"),
        (joined, "native", {"distribution": "normal"}, "normal"),
        (learned_deviation, "native", {}, "normal"),
        (three_ahead, "native", {"horizon": 3}, None),
        (last_three, "native", {"horizon": 3}, None),
        (normals_of_one_length, "native", {}, "normal"),
        (a_whole_window, "native", {"horizon": WINDOW}, None),
        (a_whole_window, "onnxruntime", {"horizon": WINDOW}, None),
        (three_normals, "native", {"horizon": 3}, "normal"),
        (three_joined, "native", {"horizon": 3, "distribution": "normal"}, "normal"),
        (last_three_students, "native", {"horizon": 3}, "student_t"),
    ],
    ids=lambda each: getattr(each, "__name__", None),
)
def test_a_forecast_is_the_torch_loops(forward, on, options, distribution, folder):
    module, (history, prices) = network(forward, on), history_and_prices(3, 11)
    model = exported(module, folder, **options)
    assert (runtime(model), model.info().get("distribution")) == (on, distribution)
    sent = history[:, -WINDOW:] if model.info()["max_steps"] == WINDOW else history
    served = model.run(sent, generate={"steps": 11, "future": prices}).generated
    expected = torch_loop(module, history, prices, options.get("horizon", 1), options.get("keep_state"))
    assert_matches(in_spreads(served), in_spreads(expected))


def test_http_and_a_table_give_the_torch_loop(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    module, (history, prices), port = network(three_normals), history_and_prices(2, 8), free_port()
    exported(module, tmp_path / "models/sales", horizon=3)
    expected = in_spreads(torch_loop(module, history, prices, 3))
    with serve(tmp_path / "models", port=port), rnnserve.Client(f"http://127.0.0.1:{port}") as client:
        served = client.run("sales", history.numpy(), generate={"steps": 8, "future": prices.numpy()}).generated
    assert_matches(in_spreads(served), expected)

    rows = torch.cat([history, pad(prices, (1, 1), value=torch.nan)], 1)
    table = pd.DataFrame(rows.flatten(0, 1).numpy(), columns=FEATURES)
    table.assign(store=table.index // 23, day=table.index % 23).to_csv(tmp_path / "in.csv", index=False)
    options = ["--group-by", "store", "--time", "day", "--horizon", "8", "-o", tmp_path / "out.csv"]
    done = run_cli("run", tmp_path / "models/sales", tmp_path / "in.csv", *options)
    assert done.returncode == 0, done.stderr
    assert_matches(in_spreads(pd.read_csv(tmp_path / "out.csv")[TARGETS]).reshape(2, 8, 2), expected)


def test_a_module_of_one_length_feeds_back_its_last_step(folder):
    def forward(self, x):
        return self.fc(self.gru(x)[0]).view(len(x), 6, 3)

    module, x = build(forward, gru=gru(), fc=head(outputs=3)), floats(4, 6)
    served = rnnserve.load(rnnserve.export(module, x, folder), "cpu").run(x, generate={"steps": 4}).generated
    for _ in range(4):
        x = torch.cat([x, module(x[:, -6:])[:, -1:]], 1)
    assert_matches(served, x[:, 6:])


@pytest.mark.parametrize("on", ["native", "onnxruntime"])
def test_the_target_scaler_moves_locations_multiplies_scales_and_leaves_df(on, folder):
    module, x = network(last_three_students, on), floats(4, 9)
    outputs = np.array(exported(module, folder, horizon=3).run(x * SPREAD + CENTER).outputs)
    (df, locations, scales), expected = outputs.reshape(4, 3, 3, 2).swapaxes(0, 1), module(x)
    assert_matches(df, expected.df)
    assert_matches(in_spreads(locations), expected.loc)
    assert_matches(scales / SPREAD[FED].numpy(), expected.scale)


@pytest.mark.parametrize(
    ("forward", "on", "options"),
    [
        (normal, "native", {"keep_state": True}),
        (student, "native", {}),
        (three_normals, "onnxruntime", {"horizon": 3}),
        (last_three_students, "native", {"horizon": 3}),
    ],
    ids=lambda each: getattr(each, "__name__", None),
)
def test_quantiles_are_those_of_torchs_paths(forward, on, options, folder):
    """Of n paths, the share below the q-quantile of m others has a variance of q (1 - q) (1 / n + 1 / m).

    Each of the 42 quantiles may be 4.5 deviations off, so a right server fails for one seed in 3,000.
    """
    ours, theirs, levels = 5000, 20000, torch.tensor([0.05, 0.5, 0.9])
    module, (history, prices) = network(forward, on), history_and_prices(1, 7)
    module.loc.weight.data *= 6  # so that a draw matters to the steps after it
    module.wide.weight.data *= 4
    asked = {"steps": 7, "future": prices, "quantiles": levels.tolist(), "samples": ours, "seed": 1}
    quantiles = torch.tensor(exported(module, folder, **options).run(history, generate=asked).quantiles[0])
    paths = torch_loop(module, history.expand(theirs, -1, -1), prices.expand(theirs, -1, -1), draws=True, **options)
    assert quantiles.shape == (3, 7, 2) and quantiles.isfinite().all() and paths.isfinite().all()
    shares, levels = (paths < quantiles[:, None]).double().mean(1), levels[:, None, None]
    deviations = (shares - levels).abs() / (levels * (1 - levels) * (1 / ours + 1 / theirs)).sqrt()
    assert deviations.max() < 4.5


def deep_ar(self, x, state=None):
    steps, state = self.lstm(x, state)
    return Normal(self.finish(self.loc(steps)), softplus(self.scale(steps)) + 1e-3), state


@pytest.mark.parametrize("on", ["native", "onnxruntime"])
def test_deep_ar_streams_and_records_what_it_was_told(on, folder):
    module, x, state = network(deep_ar, on), floats(3, 9), (torch.zeros(1, 2, HIDDEN), torch.zeros(1, 2, HIDDEN))
    stated = {"features": FEATURES, "targets": TARGETS, "lead": ["price"], "window": 6, "keep_state": True}
    stated |= {"description": "Sales and visits."}
    model = rnnserve.load(rnnserve.export(module, (floats(2, 6), state), folder, **stated), "cpu")
    info, expected = model.info(), module(x)[0]
    assert {key: info[key] for key in stated} == stated and (info["distribution"], runtime(model)) == ("normal", on)
    assert info["max_steps"] is None and (on != "native" or info["layers"][0]["type"] == "lstm")
    rest = model.run(x[:, 4:], initial_states=model.run(x[:, :4]).final_states)
    assert_matches(rest.outputs, torch.cat([expected.loc, expected.scale], 2)[:, 4:])


def test_a_distribution_with_no_axis_of_targets(folder):
    def forward(self, x):
        steps = self.gru(x.transpose(0, 1))[0]
        return Normal(self.loc(steps)[..., 0], self.scale(steps)[..., 0].exp())  # [T, B]

    module, x = build(forward, gru=gru(1, batch_first=False), loc=head(outputs=1), scale=head(outputs=1)), floats(4, 9)
    target = StandardScaler().fit(pd.DataFrame({"sales": [1, 5]}))
    model = rnnserve.load(rnnserve.export(module, torch.randn(2, 6, 1), folder, target_scaler=target), "cpu")
    expected = module(x[..., :1])
    assert model.info()["targets"] == ["sales"]
    assert_matches(model.run(x[..., :1]).outputs, torch.stack([2 * expected.loc.T + 3, 2 * expected.scale.T], 2))


@pytest.mark.parametrize(
    ("forward", "horizon", "side", "on"),
    [(next_step, None, "scaler", "onnxruntime"), (three_normals, 3, "target_scaler", "native")],
)
def test_one_scaled_side_is_not_fed_back(forward, horizon, side, on, folder):
    options = {side: SCALER, "features": FEATURES, "targets": TARGETS, "window": WINDOW, "horizon": horizon}
    model = rnnserve.load(rnnserve.export(network(forward, on), floats(2, 6), folder, **options), "cpu")
    with pytest.raises(rnnserve.InputError, match="only one of its input and its output is scaled"):
        model.run(floats(1, 6), generate={"steps": 1})


@pytest.mark.parametrize(
    ("fault", "step"),
    [({"targets": TARGETS[::-1]}, 2), ({"window": WINDOW + 1}, 1), ({"keep_state": True}, 2)],
    ids=["targets swapped", "another window", "a window that does not slide"],
)
def test_a_folder_that_forecasts_otherwise_is_refused(fault, step, folder, monkeypatch):
    write = exporter.manifest_text
    monkeypatch.setattr(exporter, "manifest_text", lambda table: write(table | fault if "window" in table else table))
    with pytest.raises(rnnserve.LoadError, match=f"does not forecast as a loop over the module does: step {step} "):
        exported(network(next_step), folder)
    assert not folder.exists()


@pytest.mark.parametrize(
    ("stated", "written", "step"), [("darts", "neuralforecast", 6), ("neuralforecast", "darts", 4)]
)
def test_a_folder_with_another_last_run_is_refused(stated, written, step, folder, monkeypatch):
    write, fault = exporter.manifest_text, {"last_run": written}
    monkeypatch.setattr(exporter, "manifest_text", lambda table: write(table | fault if "window" in table else table))
    with pytest.raises(rnnserve.LoadError, match=f"does not forecast as a loop over the module does: step {step} "):
        exported(network(three_ahead), folder, horizon=3, last_run=stated)


def test_a_chaotic_model_is_not_refused(folder):
    def forward(self, x):
        return self.fc(self.gru(x)[0][:, -1]).mul(300).sin()

    module, x = build(forward, gru=gru(), fc=head(outputs=3)), floats(8, 6)
    model = rnnserve.load(rnnserve.export(module, x, folder, window=6), "cpu")
    served = model.run(x, generate={"steps": 5}).generated
    for _ in range(5):
        x = torch.cat([x, module(x[:, -6:])[:, None]], 1)
    assert np.abs(served - x[:, 6:].detach().numpy()).max() > 1e-2  # side by side, the two loops part


class Folded(Normal):
    def sample(self, shape=()):
        return super().sample(shape).abs()


@pytest.mark.parametrize(
    ("result", "options", "message"),
    [
        (lambda y: Laplace(y, 1), {}, "returns a Laplace distribution, and rnnserve draws only from a Normal or"),
        (lambda y: Folded(y, 1), {}, "returns a Folded distribution"),
        (lambda y: Normal(y, 1), {"distribution": "student_t"}, "forward returns a 'normal' one"),
        (lambda y: y, {"distribution": "poisson"}, "expected 'normal' or 'student_t'"),
        (lambda y: y, {"keep_state": "no"}, "`keep_state` is 'no'; expected True or False"),
        (lambda y: y, {"last_run": "cut"}, 'last_run.*"darts" or "neuralforecast"'),
        (lambda y: y - 9, {"distribution": "normal"}, "is negative where `distribution` has a deviation"),
        (lambda y: (y.abs(), y.exp()), {"distribution": "normal"}, "another has its size"),
        (lambda y: y.exp().view(-1, 6, 2), {"distribution": "normal"}, r"\[6, 2\], and `distribution` needs 2 equal"),
        (lambda y: y.view(-1, 3, 4), {"horizon": 4}, r"has the shape \[3, 4\]; expected \[horizon, targets\]"),
        (lambda y: Normal(y.view(-1, 3, 4), 1), {"horizon": 4}, r"has the shape \[3, 4\]; expected \[horizon, t"),
    ],
)
def test_an_output_that_is_not_what_a_forecast_reads(result, options, message, folder):
    def forward(self, x):
        return result(self.fc(self.gru(x)[0][:, -1]))

    with pytest.raises(rnnserve.LoadError, match=message):
        rnnserve.export(build(forward, gru=gru(), fc=head(outputs=12)), floats(2, 6), folder, **options)


def test_export_says_what_it_leaves_out_and_why_there_is_no_forecast(folder, caplog):
    def forward(self, x):
        return normal(self, x), Laplace(x, 1)

    rnnserve.export(network(forward), floats(2, 6), folder)
    assert "a Laplace distribution is left out" in caplog.text
    assert "it cannot generate a forecast: a step has 3 values, and its output has 2" in caplog.text


def test_medians_are_torchs(folder):
    def forward(self, x):
        positive = x.masked_fill(x < 0, torch.nan)
        level = (positive.nanmedian(1).values + positive.nanmean(1)).nan_to_num(5.0)
        return self.fc(self.gru(x - x.median(dim=1, keepdim=True).values)[0][:, -1]) + level

    module = build(forward, gru=gru(), fc=head(outputs=3))
    model = rnnserve.load(rnnserve.export(module, floats(2, 6), folder), "cpu")
    for x in (floats(5, 7), floats(5, 8), -floats(1, 8).abs()):
        assert_matches(model.run(x).outputs, module(x))
