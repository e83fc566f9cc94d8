"""Generation with covariates, horizons and distributions, in this process and through a server."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from websockets.sync.client import connect as open_websocket

import rnnserve
from rnnserve.model import layers
from rnnserve.model.generation.generation import steps_run
from tests.backends.onnxruntime import graphs as on_onnxruntime
from tests.formats.onnx.graphs import Graph
from tests.support.chains import assert_close
from tests.support.forecasters import HORIZON, save_forecasters
from tests.support.manifests import save_manifest, save_weights
from tests.support.server import assert_refused, metric, needs_no_way, run_cli, serve, wait_for

RNG = np.random.default_rng(1)
HISTORIES = [RNG.normal(size=(length, 3)).astype(np.float32) for length in (11, 4, 6)]
FUTURES = RNG.normal(size=(3, 70, 2)).astype(np.float32)
POINTS = ["sales", "windowed", "two-targets", "vector", "rows"]
DISTRIBUTIONS = ["deepar", "normal", "student", "normal-vector", "normal-rows", "darts", "neuralforecast"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("forecasters")
    return root, save_forecasters(root)


@pytest.fixture(scope="module")
def server(models):
    with serve(models[0], "--batch-work", 3e5, "--threads", 1, "--max-request-work", 2e9) as running:
        yield running
        wait_for(lambda: metric(running, "held_bytes") == metric(running, "queued_requests") == 0)
        assert "Traceback" not in running.log()


def futures(forecaster, rows):
    return FUTURES[:, :rows, : len(forecaster.covariates)]


@pytest.mark.parametrize("name", POINTS + DISTRIBUTIONS)
def test_a_forecast_is_the_plain_loops(run, models, name):
    forecaster = models[1][name]
    for steps, window in [(1, None), (3, None), (10, 5), (9, None if "rows" in name else 0), (70, None)]:
        future = futures(forecaster, steps - steps % 2)
        result = run(name, HISTORIES, generate={"steps": steps, "future": future, "window": window})
        assert result.quantiles is None
        for history, own, made in zip(HISTORIES, future, result.generated, strict=True):
            assert_close(made, forecaster.paths(history, own, steps, window)[0], 2e-5)


@pytest.mark.parametrize("name", ["darts", "neuralforecast"])
@pytest.mark.parametrize("window", [None, 0, 2])
def test_a_last_run_that_is_moved_back_needs_no_later_covariates(run, models, name, window):
    forecaster = models[1][name]
    for steps in (4, 5, 7, 8, 11):
        options = {"steps": steps, "window": window, "future": FUTURES[:, : steps - HORIZON] if steps > 4 else None}
        for history, own, made in zip(
            HISTORIES, FUTURES, run(name, HISTORIES, generate=options).generated, strict=True
        ):
            assert_close(made, forecaster.paths(history, own, steps, window)[0], 2e-5)
    with pytest.raises(rnnserve.InputError, match="6 rows for sequence 0; expected 7 to 11"):
        run(name, HISTORIES, generate=options | {"future": FUTURES[:, :6]})


@needs_no_way
def test_a_last_run_that_is_moved_back_has_draws_of_its_own(tmp_path):
    """Each value is the window's one step plus a unit normal. darts' last run reads the third draw of the first."""
    walk = layers.Linear(weight=np.repeat([[1.0], [0]], 3, 0), bias=np.repeat([0, 1.0], 3))
    save_weights(tmp_path / "net.safetensors", fc=walk)
    top = 'distribution = "normal"\nhorizon = 3\nwindow = 1\nlast_run = "darts"'
    model = rnnserve.load(save_manifest(tmp_path, "linear:fc", top=top), "cpu")
    options = {"steps": 5, "quantiles": [0.841345], "samples": 20_000, "seed": 0}
    deviations = model.run([[[0.0]]], generate=options).quantiles[0].ravel()
    assert np.abs(deviations / np.sqrt([1, 1, 2, 2, 2]) - 1).max() < 0.05


@pytest.mark.parametrize(("window", "steps"), [(0, 11 + 5), (6, 11 + 3 * 6)])
def test_the_work_of_a_last_run_that_is_moved_back(server, models, window, steps):
    before, options = metric(server, "steps_total"), {"steps": 9, "window": window, "future": FUTURES[:1, :5]}
    with rnnserve.Client(server.url) as client:
        client.run("darts", HISTORIES[:1], generate=options)
    assert metric(server, "steps_total") - before == steps
    signature = rnnserve.load(models[0] / "darts", "cpu").signature
    assert steps_run(signature, np.array([6]), 9, window) == (2 * 6 if window else 5)


@pytest.mark.parametrize("output_steps", ["all", "last", "none"])
def test_outputs_are_those_of_a_request_that_does_not_generate(run, output_steps):
    plain = run("rows", HISTORIES, output_steps=output_steps)
    result = run("rows", HISTORIES, output_steps=output_steps, generate={"steps": HORIZON, "window": 0})
    assert all(map(np.array_equal, result.outputs, plain.outputs))
    assert [len(each) for each in result.generated] == [HORIZON] * 3


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@needs_no_way
def test_quantiles_are_those_of_the_loops_sampled_paths(models, name):
    forecaster, count, levels = models[1][name], 1500, np.array([0.02, 0.3, 0.5, 0.9])
    options = {"steps": 6, "future": futures(forecaster, 6)[:1], "quantiles": levels, "samples": count, "seed": 3}
    result = rnnserve.load(models[0] / name, "cpu").run(HISTORIES[1:2], generate=options)
    paths = forecaster.paths(HISTORIES[1], options["future"][0], 6, samples=count)
    shares = (paths[:, None] <= result.quantiles[0]).mean(0)  # [Q, N, targets]
    errors = np.abs(shares - levels[:, None, None]) / np.sqrt(2 * levels * (1 - levels) / count)[:, None, None]
    assert errors.max() < 4.5
    assert_close(result.generated[0], forecaster.paths(HISTORIES[1], options["future"][0], 6)[0], 2e-5)


@needs_no_way
def test_each_path_feeds_back_its_own_draws(tmp_path):
    walk = layers.Linear(weight=np.array([[1.0], [0]]), bias=np.array([0, 2.0]))
    save_weights(tmp_path / "net.safetensors", fc=walk)
    model = rnnserve.load(save_manifest(tmp_path, "linear:fc", top='distribution = "normal"'), "cpu")
    options = {"steps": 100, "quantiles": [0.158655, 0.841345], "samples": 20_000, "seed": 0}
    low, high = model.run([[[5.0]]], generate=options).quantiles[0][:, :, 0]
    deviations = 2 * np.sqrt(np.arange(1, 101))
    assert np.abs((high - 5) / deviations - 1).max() < 0.05 and np.abs((5 - low) / deviations - 1).max() < 0.05
    # Sequences do not share their draws, so the errors of 100 samples cancel over many.
    starts = np.arange(2000.0).reshape(-1, 1, 1)
    highs = np.array(model.run(starts, generate=options | {"steps": 1, "samples": 100}).quantiles)[:, 1] - starts
    assert 0.2 < highs.std() < 0.4 and abs(highs.mean() - 2) < 0.08


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_seeded_answer_does_not_depend_on_its_batch(server, models, name):
    model, future = rnnserve.load(models[0] / name, "cpu"), futures(models[1][name], 70)

    def ask(run, rows, seed=7):
        options = {"steps": 70, "future": future[rows], "quantiles": [0.1, 0.9], "samples": 30, "seed": seed}
        return run([HISTORIES[row] for row in rows], generate=options)

    alone, orders = [ask(model.run, [row]) for row in range(3)], [[0, 1, 2], [2, 0], [1], [1, 1]]
    with rnnserve.Client(server.url) as client, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda rows: ask(lambda *a, **k: client.run(name, *a, **k), rows), orders))
    for rows, result in zip(orders, results, strict=True):
        assert np.array_equal(result.quantiles, [alone[row].quantiles[0] for row in rows])
        assert np.array_equal(result.generated, [alone[row].generated[0] for row in rows])
    assert not np.array_equal(ask(model.run, [0], 8).quantiles, alone[0].quantiles)
    assert not np.array_equal(ask(model.run, [0], None).quantiles, ask(model.run, [0], None).quantiles)


def test_paths_share_their_historys_work_and_leave_the_state_alone(server):
    history, options = np.tile(HISTORIES[0], (20, 1)), {"steps": 3, "future": FUTURES[:1, :2]}
    with rnnserve.Client(server.url) as client:
        plain, before = client.run("student", [history], generate=options), metric(server, "steps_total")
        sampled = client.run("student", [history], generate=options | {"quantiles": [0.5], "samples": 500})
    assert metric(server, "steps_total") - before == len(history) + 501 * 2
    assert sampled.final_states[0].to_dict() == plain.final_states[0].to_dict()
    assert plain.final_states[0].position == len(history) + 2


def test_future_tables_are_matched_by_name(run, models):
    frames = [pd.DataFrame({"promo": each[:4, 1], "note": "x", "price": each[:4, 0]}) for each in FUTURES]
    result = run("sales", HISTORIES, generate={"steps": 5, "future": frames})
    assert_close(result.generated[2], models[1]["sales"].paths(HISTORIES[2], FUTURES[2], 5)[0], 2e-5)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("sales", {"future": None}, "does not forecast 'price', 'promo', so generate.future must give them"),
        ("sales", {"future": FUTURES[:, :3]}, "3 rows for sequence 0; expected 4 to 5"),
        ("sales", {"future": FUTURES[:, :6]}, "6 rows for sequence 0; expected 4 to 5"),
        ("sales", {"future": FUTURES[:2, :4]}, "2 entries; expected 3"),
        ("sales", {"future": FUTURES[:, :4, :1]}, r"generate.future.*2"),
        ("sales", {"future": FUTURES[0, :4]}, "generate.future"),
        ("sales", {"future": FUTURES[:, :4].astype(float) * 1e60}, "generate.future.*float32"),
        ("sales", {"future": 1}, "generate.future"),
        ("sales", {"quantiles": [0.5]}, "no distribution to draw from"),
        ("student", {"quantiles": [0.5, 90]}, r"generate.quantiles.*90"),
        ("student", {"samples": 10}, "only for quantiles"),
        ("rows", {"window": 0}, "only with a `window`"),
    ],
)
def test_a_refusal_says_why(run, name, options, words):
    with pytest.raises(rnnserve.InputError, match=words):
        run(name, HISTORIES, generate={"steps": 5, "future": FUTURES[:, :4]} | options)


def test_samples_count_towards_the_limits_before_any_work(server):
    before, options = metric(server, "steps_total"), {"steps": 1, "quantiles": [0.5], "samples": 10**9}
    reply = server.http.post("/v1/models/student/infer", json={"sequences": [[[1, 2, 3]]], "generate": options})
    assert_refused(reply, 413, "too_large", "max_steps")
    options = {"steps": 9, "window": 50, "quantiles": [0.5], "samples": 100_000, "future": [[[1]] * 8]}
    reply = server.http.post("/v1/models/normal/infer", json={"sequences": [[[1, 2, 3]] * 50], "generate": options})
    assert_refused(reply, 413, "too_large", "max_request_work")
    assert metric(server, "steps_total") == before


@pytest.mark.parametrize(
    ("distribution", "bias", "words"),
    [
        ("normal", [0, -1], "a deviation of -1"),
        ("student_t", [0, 0, 1], "a df of 0"),
        ("student_t", [3, 0, -2], "a scale of -2"),
    ],
)
@needs_no_way
def test_an_output_that_is_not_the_stated_distribution(tmp_path, distribution, bias, words):
    save_weights(tmp_path / "net.safetensors", fc=layers.Linear(weight=np.zeros((len(bias), 1)), bias=np.array(bias)))
    save_manifest(tmp_path, "linear:fc", top=f'distribution = "{distribution}"\nname = "m"')
    with pytest.raises(rnnserve.InputError, match=words):
        asyncio.run(rnnserve.create_app(tmp_path).state.infer("m", [[[1.0]]], generate={"steps": 3}))


@pytest.mark.parametrize(
    ("top", "words"),
    [
        ('distribution = "student_t"', "do not make 3 equal parts"),
        ('distribution = "poisson"', '"normal" or "student_t"'),
        ('distribution = "normal"\ntargets = ["a", "b"]', "`targets` has 2 names"),
        ('features = ["a"]\nlead = ["b"]', "`lead` has 'b'"),
        ('features = ["a"]\ntargets = ["a", "b"]\nlead = ["a"]', "`lead` has 'a'"),
        ('distribution = "normal"\nafter = [{ type = "scale", multiply = 2, add = 12 }]', "`add` of a scale"),
        ("keep_state = true\nfixed_steps = 3", "needs a model that can be streamed"),
        ('last_run = "darts"', "state its `horizon` too"),
        ('horizon = 2\nlast_run = "cut"', '"darts" or "neuralforecast"'),
        ('public_table = "net.safetensors"', "expected a .csv file in the manifest's own folder"),
        ('public_table = "../secret.csv"', "own folder"),
    ],
)
@needs_no_way
def test_a_manifest_that_does_not_fit(tmp_path, top, words):
    (tmp_path / "secret.csv").write_text("a\n1")
    save_weights(tmp_path / "m" / "net.safetensors", fc=layers.Linear(weight=np.ones((2, 1)), bias=np.ones(2)))
    with pytest.raises(rnnserve.LoadError, match=words):
        rnnserve.load(save_manifest(tmp_path / "m", "linear:fc", top=top), "cpu")


@pytest.mark.parametrize(("first", "where"), [(1e30, ""), (1.0, " at generated value 3")])
@needs_no_way
def test_the_error_says_when_the_model_gives_nan(tmp_path, first, where):
    save_weights(tmp_path / "net.safetensors", fc=layers.Linear(weight=np.full((1, 1), 1e10), bias=np.zeros(1)))
    bare = rnnserve.load(save_manifest(tmp_path, "linear:fc"), "cpu")
    model = rnnserve.load(save_manifest(tmp_path, "linear:fc", top='name = "m"\nnan_when = "a value is huge"'), "cpu")
    assert (model.info()["nan_when"], model.fingerprint) == ("a value is huge", bare.fingerprint)
    infer = rnnserve.create_app(tmp_path).state.infer
    for run in (model.run, lambda *sequences, **options: asyncio.run(infer("m", *sequences, **options))):
        with pytest.raises(rnnserve.InputError) as caught:
            run([[[0.0]], [[first]]], generate={"steps": 9})
        assert str(caught.value) == f"sequence 1 has no finite output{where}. The model gives NaN when a value is huge"
        assert caught.value.code == "non_finite_output"


def shaped_head(folder, shape, *lines):
    g = Graph()
    steps = g.Transpose(g.input("x", ["n", "t", 1]), perm=[1, 0, 2])
    last = g.Squeeze(
        g.node("RNN", steps, np.ones((1, 1, 1), "f"), np.zeros((1, 1, 1), "f"), outputs=2, hidden_size=1)[1], [0]
    )
    outputs = g.Reshape(g.Add(g.MatMul(last, np.ones((1, 6), "f")), np.arange(1, 7, dtype="f")), [-1, *shape])
    return on_onnxruntime.load(folder, on_onnxruntime.finish(g, y=outputs), *lines)


@pytest.mark.parametrize("how", ['runtime = "onnxruntime"', 'runtime = "native"', 'after = [{ type = "relu" }]'])
@pytest.mark.parametrize(("shape", "means"), [((6,), [1, 2, 3]), ((3, 2), [1, 3, 5])])
@needs_no_way
def test_the_last_axis_has_the_parameters(tmp_path, shape, means, how):
    model = shaped_head(tmp_path, shape, "horizon = 3", 'distribution = "normal"', how)
    made = model.run([[[0.0]]], generate={"steps": 6, "window": 1}).generated[0][:, 0]
    assert_close(made, [*means, *(np.tanh(means[-1]) + means)], 1e-6)


@pytest.mark.parametrize("top", ['horizon = 3\ndistribution = "normal"', "horizon = 3", 'distribution = "normal"'])
@needs_no_way
def test_axes_in_another_order_are_refused(tmp_path, top):
    with pytest.raises(rnnserve.LoadError, match=r"the shape \[2, 3\]"):
        shaped_head(tmp_path, (2, 3), top)


def test_the_description_repeats_the_manifest_which_changes_no_fingerprint(server, models, tmp_path):
    info = server.http.get("/v1/models/deepar").json()
    stated = {"window": 6, "keep_state": True, "distribution": "normal", "lead": ["promo"], "generates": True}
    assert info.items() >= (stated | {"targets": ["sales"], "covariates": ["price", "promo"]}).items()
    bare = save_manifest(tmp_path, "lstm:a", "linear:fc", "softplus", weights=models[0] / "deepar" / "net.safetensors")
    assert rnnserve.load(bare, "cpu").fingerprint == info["fingerprint"]
    info = server.http.get("/v1/models/darts").json()
    bare = save_manifest(tmp_path, "lstm:a", "linear:fc", "softplus", weights=models[0] / "darts" / "net.safetensors")
    assert (info["last_run"], info["fingerprint"]) == ("darts", rnnserve.load(bare, "cpu").fingerprint)
    assert_refused(server.http.get("/v1/models/deepar/example.csv"), 404, "not_found", "public_table")


@pytest.mark.parametrize("name", ["student", "darts"])  # darts replaces values, which must not have been sent
def test_over_a_websocket(server, models, name):
    options = {"steps": 70, "quantiles": [0.2], "seed": 1, "window": 0}
    expected = rnnserve.load(models[0] / name).run(HISTORIES[:1], generate=options | {"future": FUTURES[:1]})
    with open_websocket(f"ws://127.0.0.1:{server.port}/v1/models/{name}/stream", proxy=None) as stream:
        message = {"steps": HISTORIES[0].tolist(), "generate": options | {"future": FUTURES[0].tolist()}}
        stream.send(json.dumps(message))
        messages = [json.loads(stream.recv(30))]
        while messages[-1].keys() == {"generated"}:
            messages.append(json.loads(stream.recv(30)))
    assert_close([row for each in messages for row in each["generated"]], expected.generated[0], 1e-7)
    assert_close(messages[-1]["quantiles"], expected.quantiles[0], 1e-7)


@needs_no_way
def test_rnnserve_run(models, tmp_path):
    request = {"sequences": [HISTORIES[0].tolist()], "generate": {"steps": 5, "future": FUTURES[:1, :4].tolist()}}
    (tmp_path / "in.json").write_text(json.dumps(request))
    printed = json.loads(run_cli("run", models[0] / "sales", tmp_path / "in.json").stdout)
    assert_close(printed["generated"], models[1]["sales"].paths(HISTORIES[0], FUTURES[0], 5), 2e-5)
