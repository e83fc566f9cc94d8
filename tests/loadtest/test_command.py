"""`rnnserve loadtest` against a real server. Counts are checked against the server's own; no speed is."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
from typer.testing import CliRunner

from rnnserve import Error
from rnnserve.cli.main import app
from rnnserve.loadtest.tally import Load
from rnnserve.loadtest.target import read_target
from rnnserve.loadtest.team import start_team
from rnnserve.loadtest.workload import generate
from tests.support.server import RNNSERVE, free_port, metric, serve, stopped, wait_for
from tests.support.zoo import save_gru

KEY = "open sesame"  # as in conftest.py


def loadtest(server, *arguments, model="gru", key=KEY, url=None):
    briefly = ["--duration", "0.5", "--warmup", "0"]
    command = ["loadtest", url or server.url, *(["--model", model] if model else []), *briefly, *map(str, arguments)]
    return CliRunner().invoke(app, command, env={"RNNSERVE_API_KEY": key}, catch_exceptions=False)


@pytest.fixture
def team(server, timeout):
    target = read_target(server.url, "gru", timeout, KEY)
    with start_team(target, 1) as team:
        team.prepare(generate(target.describe(), False, None, 1, "all"))
        yield team


def test_a_servers_only_model_needs_no_name(tmp_path):
    save_gru(tmp_path / "lone")
    with serve(tmp_path) as server:
        results = json.loads(loadtest(server, "--json", model=None).stdout)
    assert results["model"] == "lone" and results["runs"][0]["succeeded"] > 0


def test_a_closed_loop_counts_what_the_server_counts(server):
    sequences, steps = metric(server, "sequences_total", model="gru"), metric(server, "steps_total", model="gru")
    result = loadtest(server, "--concurrency", 3, "--processes", 2, "--length", 7, "--sequences", 2, "--json")
    (run,) = json.loads(result.stdout)["runs"]
    trials = 2
    assert (result.exit_code, run["concurrency"], run["failed"]) == (0, 3, 0)
    assert metric(server, "sequences_total", model="gru") - sequences == 2 * (run["succeeded"] + trials)
    assert metric(server, "steps_total", model="gru") - steps == 14 * (run["succeeded"] + trials)
    assert run["succeeded"] - 3 <= round(0.5 * run["requests_per_second"]) <= run["succeeded"]
    assert run["steps_per_second"] == pytest.approx(14 * run["requests_per_second"])
    assert 0 < run["p50_ms"] <= run["p95_ms"] <= run["p99_ms"] <= run["max_ms"]
    assert 2 <= run["mean_batch_size"] <= 6


def test_an_open_loop_sends_the_rate_and_leaves_out_the_warm_up(server):
    before = metric(server, "sequences_total", model="gru")
    result = loadtest(server, "--rate", 40, "--warmup", 0.25, "--processes", 2, "--api-key", KEY, "--json", key=None)
    (run,) = json.loads(result.stdout)["runs"]
    assert (run["rate"], run["succeeded"], run["failed"]) == (40, 20, 0)
    assert metric(server, "sequences_total", model="gru") - before == 2 + 10 + 20


@pytest.mark.parametrize("timeout", [30])
def test_latency_counts_from_when_a_request_was_due(server, team):
    def stall_once(*_):
        if not stalls:
            with stopped(server):
                time.sleep(0.6)
            stalls.append(True)

    stalls = []
    run = team.measure(Load(connections=1, rate=40, warmup=0, duration=1), stall_once)
    assert run.succeeded == 40
    assert run.p95_ms > 400  # counted from sending, only one request in 40 would be slow
    assert run.client_limit


@pytest.mark.parametrize("timeout", [0.5])
def test_a_server_that_hangs_gives_timeouts_and_the_run_ends(server, team):
    with stopped(server):
        run = team.measure(Load(connections=2, rate=None, warmup=0.1, duration=0.2), lambda *_: None)
    assert (run.succeeded, run.errors, run.p50_ms, run.mean_batch_size) == (0, {"timeout": 2}, None, None)
    assert run.client_limit is None


@pytest.mark.parametrize("timeout", [1.5])
def test_a_rate_beyond_the_client_is_owned_up_to(team):
    run = team.measure(Load(connections=4, rate=1e6, warmup=0, duration=0.2), lambda *_: None)
    assert run.succeeded + run.failed == 200_000
    assert run.succeeded > 0 and run.errors["not_sent"] > 100_000
    assert run.client_limit


def test_errors_are_counted_by_code_and_thresholds_set_the_status(server, tmp_path):
    good, bad = {"sequences": [[[0, 0, 0]] * 2]}, {"sequences": [[[0]]]}
    (tmp_path / "mixed.jsonl").write_text(f"{json.dumps(good)}\n\n{json.dumps(bad)}\n")
    limits = ["--max-error-rate", 0.4, "--min-rps", 1000, "--max-p99-ms", 1e9]
    result = loadtest(server, "--replay", tmp_path / "mixed.jsonl", "--rate", 20, *limits)
    assert result.exit_code == 3
    assert "5 requests succeeded and 5 failed" in result.stdout
    assert "5 invalid_input: " in result.stdout
    assert "0.5 is over --max-error-rate 0.4" in result.stdout
    assert "under --min-rps 1000" in result.stdout
    assert "--max-p99-ms" not in result.stdout


def test_a_sweep_is_plotted(server, tmp_path):
    result = loadtest(server, "--sweep", "--concurrency", 3, "--duration", 0.3, "--plot", tmp_path / "curve.png")
    assert result.exit_code == 0
    assert [line.split()[0] for line in result.stdout.splitlines()[:4]] == ["concurrency", "1", "2", "3"]
    assert "knee" in result.stdout
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_ctrl_c_gives_the_results_so_far_and_deletes_the_streams(server):
    arguments = ["loadtest", server.url, "--model", "gru", "--stream", "--rate", "20", "--duration", "600", "--json"]
    with subprocess.Popen(
        [*RNNSERVE, *arguments, "--warmup", "0", "--api-key", KEY],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            next(line for line in process.stderr if "requests/s" in line)
            wait_for(lambda: metric(server, "open_streams"))
            os.killpg(process.pid, signal.SIGINT)  # as a terminal does
            output, log = process.communicate(timeout=60)
        finally:
            process.kill()
    results = json.loads(output)
    assert (process.returncode, results["interrupted"]) == (130, True)
    assert results["runs"][0]["succeeded"] > 0 and results["runs"][0]["seconds"] < 600
    assert "Traceback" not in log
    assert metric(server, "open_streams") == 0


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ([], {"model": "nope"}, "there is no model 'nope'"),
        ([], {"model": None}, "give --model; .* serves: .*gru"),
        ([], {"key": None}, "RNNSERVE_API_KEY"),
        ([], {"key": "wröng"}, "printable ASCII"),
        ([], {"url": "ftp://127.0.0.1"}, "not a server's URL"),
        ([], {"url": "http://me:secret@127.0.0.1"}, "--api-key"),
        (["--rate", 5, "--concurrency", 2], {}, "give one"),
        (["--max-connections", 2], {}, "goes with --rate"),
        (["--length", "9-3"], {}, "rising range"),
        (["--length", "0"], {}, "from 1"),
        (["--length", "999999999"], {}, "lower --length"),
        (["--length", "1-21"], {"model": "tokens"}, "at most 20 steps"),
        (["--stream"], {"model": "mean"}, "leave --stream out"),
        (["--stream", "--sequences", 2], {}, "one sequence"),
        (["--replay", "absent.json"], {}, "No such file"),
        (["--replay", "absent.json", "--length", 3], {}, "as it is"),
        (["--plot", "curve.txt"], {}, ".png"),
        (["--plot", "absent/curve.png"], {}, "cannot be written"),
        (["--sequences", 5000, "--length", 1], {}, "trial request .too_large.*max_sequences"),
    ],
)
def test_a_mistake_is_named_before_the_run(server, arguments, options, words):
    with pytest.raises(Error, match=words):
        loadtest(server, *arguments, **options)


@pytest.mark.parametrize("arguments", [["--duration", "inf"], ["--duration", "nan"], ["--rate", 0], ["--timeout", 0]])
def test_a_run_cannot_be_unbounded(server, arguments):
    assert loadtest(server, *arguments).exit_code == 2


def test_no_server(server):
    with pytest.raises(Error, match="cannot reach"):
        loadtest(server, url=f"127.0.0.1:{free_port()}")


def test_plot_without_matplotlib(server, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(Error, match=r"rnnserve\[plot\]"):
        loadtest(server, "--plot", tmp_path / "curve.png", "--duration", 600)


def test_other_commands_do_not_import_it():
    code = "import sys, rnnserve.cli.main; print({'httpx', 'matplotlib', 'rnnserve.loadtest'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
