"""POST /v1/models/{name}/table"""

import gzip
import io
import json
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import pandas as pd
import pytest

from rnnserve.errors import InputError
from rnnserve.tables.database import Confinement, connect
from tests.support.chains import assert_close
from tests.support.forecasters import FEATURES, sales_table, save_forecasters
from tests.support.raw_http import connect as open_connection
from tests.support.raw_http import post
from tests.support.server import assert_refused, metric, needs_serve, run_cli, serve, wait_for, workers

TABLE = sales_table()
CLEAN = TABLE.to_csv(index=False)
KEYS = {"group_by": "store", "time": "date"}
LONG = "price,sales,promo\n" + "1,2,3\n" * 10
ENDLESS = "/v1/models/rows/table?horizon=90000", (LONG + "1,,3\n" * 90_000).encode()  # a round trip for 4 steps


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("forecasters")
    return root, save_forecasters(root)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture(scope="module")
def server(models, scratch):
    limits = "--max-steps", 200_000, "--max-request-work", 2e9, "--max-reply-bytes", 2 << 20, "--timeout-ms", 5000
    with serve(models[0], "--batch-work", 1e5, *limits, env={"TMPDIR": str(scratch)}) as running:
        yield running
        wait_for(lambda: metric(running, "held_bytes") == metric(running, "queued_requests") == 0)
        assert "Traceback" not in running.log() and not folders(scratch)


def folders(scratch):
    return list(scratch.glob("rnnserve-table-*"))


def send(server, name, content, headers=None, **query):
    return server.http.post(f"/v1/models/{name}/table", content=content, params=query, headers=headers)


def parquet(query, folder):
    duckdb.execute(f"COPY ({query}) TO '{folder}/made.parquet' (COMPRESSION zstd)")
    return (folder / "made.parquet").read_bytes()


@pytest.mark.parametrize(
    ("name", "table", "query"),
    [
        ("deepar", TABLE, KEYS | {"horizon": 6, "quantiles": "0.1,0.9"}),
        ("normal-rows", TABLE, KEYS | {"horizon": 7, "quantiles": "0.5", "samples": 9, "seed": 4}),
        ("sales", TABLE.dropna(), KEYS),
        ("windowed", TABLE, {"group_by": "store", "window": 3, "fill": "forward"}),
    ],
)
def test_the_reply_is_what_run_writes(server, models, tmp_path, name, table, query):
    (tmp_path / "in.csv").write_text(f"A title\n{table.to_csv(index=False, sep=';', decimal=',')}", "utf-16")
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in query.items()]
    ran = run_cli("run", models[0] / name, tmp_path / "in.csv", "--device", "cpu", *flags)
    reply = send(server, name, (tmp_path / "in.csv").read_bytes(), **query)
    assert (reply.status_code, reply.headers["content-type"]) == (200, "text/csv; charset=utf-8")
    assert reply.text == ran.stdout and len(ran.stdout.splitlines()) > 18
    warnings = json.loads(reply.headers.get("rnnserve-warnings", "[]"))
    assert len(warnings) == len(ran.stderr.splitlines()) and all(each in ran.stderr for each in warnings)


def test_a_forecast_is_the_plain_loops_from_any_form_of_the_file(server, models, tmp_path):
    rows = TABLE[TABLE.store == "Zoë"]
    values, text = rows[FEATURES].to_numpy(), rows.to_csv(index=False)
    expected = models[1]["windowed"].paths(values[:9], values[9:, [0, 2]], 8)[0]
    (tmp_path / "in.csv").write_text(text)
    bodies = [
        (parquet(f"FROM '{tmp_path}/in.csv'", tmp_path), {}),
        (gzip.compress(text.encode()), {"content-encoding": "gzip"}),
    ]
    with ThreadPoolExecutor(12) as pool:
        replies = pool.map(lambda each: send(server, "windowed", *each, time="date", horizon=8), bodies * 6)
    for reply in replies:
        found = pd.read_csv(io.StringIO(reply.text))
        assert list(found.date) == [f"2026-03-{day}" for day in range(10, 18)]
        assert_close(found[["sales"]].to_numpy(), expected, 2e-5)


def test_each_request_on_a_connection_has_its_own_query(server):
    with open_connection(server) as connection:
        for horizon in (1, 1, 1, 1, 2):
            connection.send(post(f"/v1/models/rows/table?horizon={horizon}", LONG.encode()))
            assert connection.reply().content.count(b"\n") == 1 + horizon


@pytest.mark.parametrize(
    ("content", "query", "words"),
    [
        (TABLE.drop(25).to_csv(index=False), KEYS | {"horizon": 2}, "store 'Zoë' has a gap"),
        (CLEAN, KEYS, "row 16, column 'sales' is blank; if a group's last rows are its future, pass --horizon"),
        (CLEAN, {"group-by": "store"}, "'group-by'; expected any of group_by"),
        (CLEAN, {"output": "/x.csv"}, "'output'; expected any of"),
        (CLEAN, {"horizon": "soon"}, "horizon is 'soon'"),
        (CLEAN, {"horizon": [1, 2]}, "horizon twice"),
        (CLEAN, {"encoding": "hex"}, "--encoding is 'hex'"),
        (CLEAN, {"time": "date", "date_format": "') FROM read_text('x') --"}, "--date-format"),
        ("", {}, "it has no rows"),
        ("PAR1 and no more", {}, "not a whole Parquet file"),
    ],
)
def test_a_refusal_is_runs(server, scratch, content, query, words):
    reply = send(server, "sales", content, **query)
    assert_refused(reply, 422, "invalid_input", words)
    assert str(scratch) not in reply.text


def test_a_form_is_not_taken_for_the_file(server):
    reply = server.http.post("/v1/models/sales/table", files={"file": CLEAN})
    assert_refused(reply, 422, "invalid_input", "--data-binary")


def test_it_counts_towards_the_limits_before_any_work(server, tmp_path):
    before, packed = metric(server, "steps_total"), "SELECT 1 AS price, 1 AS sales, 1 AS promo FROM range(5000000)"
    for name, content, query, limit in [
        ("sales", parquet(packed, tmp_path), {}, "max_steps"),
        ("deepar", CLEAN, KEYS | {"horizon": 7, "quantiles": "0.5", "samples": 10_000}, "max_steps"),
        ("sales", LONG + "1,2,3\n" * 10_000, {"window": 5000}, "max_request_work"),
        ("vector", LONG + "1,2,3\n" * 30_000, {}, "max_reply_bytes"),
    ]:
        assert_refused(send(server, name, content, **query), 413, "too_large", limit)
    assert metric(server, "steps_total") == before


def test_a_small_file_that_unpacks_to_gigabytes(models, tmp_path):
    packed = parquet(
        "SELECT repeat('x', 100000) AS store, 1 AS price, 1 AS sales, 1 AS promo FROM range(30000)", tmp_path
    )
    assert len(packed) < 1 << 20
    with serve(models[0] / "sales") as server:  # the shared one's short deadline could come first
        assert_refused(send(server, "sales", packed, group_by="store"), 413, "too_large", "memory")
        assert send(server, "sales", LONG).is_success


def test_it_ends_with_its_caller_and_the_server_answers_meanwhile(server, scratch):
    before = metric(server, "steps_total")
    with open_connection(server) as connection:
        connection.send(post(*ENDLESS))
        wait_for(lambda: metric(server, "steps_total") > before)
        assert server.http.post("/v1/models/rows/infer", json={"sequences": [[[1, 2, 3]] * 4]}).is_success
        assert send(server, "sales", LONG).is_success and folders(scratch)
    wait_for(lambda: not folders(scratch), 2)


def test_a_reader_that_is_stuck_or_killed(server):
    def reader():
        before = metric(server, "steps_total")
        reply = pool.submit(server.http.post, ENDLESS[0], content=ENDLESS[1])
        wait_for(lambda: metric(server, "steps_total") > before + 100)
        return reply, wait_for(running_readers)[0]

    def running_readers():
        parents = ",".join(map(str, workers(server) or [server.process.pid]))
        listed = subprocess.run(
            ["ps", "-ww", "--ppid", parents, "-o", "pid=,stat=,args="], capture_output=True, text=True
        )
        return list(map(int, re.findall(r"^ *(\d+) +R.*tables\.reader", listed.stdout, re.MULTILINE)))

    with ThreadPoolExecutor(1) as pool:
        reply, pid = reader()
        os.kill(pid, signal.SIGSTOP)
        assert_refused(reply.result(), 504, "deadline_exceeded", "timeout_ms")
        assert not Path(f"/proc/{pid}").exists()
        reply, pid = reader()
        os.kill(pid, signal.SIGKILL)
        assert_refused(reply.result(), 503, "unavailable", "killed")
    assert send(server, "sales", LONG).is_success


def test_the_readers_database_can_reach_only_its_own_folder(models, tmp_path):
    (tmp_path / "own").mkdir()
    for folder in (tmp_path, tmp_path / "own"):
        (folder / "a.csv").write_text("a\n1")
    signature, confinement = models[1]["sales"].reference.signature, Confinement(64 << 20, 64 << 20)
    with connect(signature, tmp_path / "own", confinement) as database:
        assert database.sql(f"FROM '{tmp_path}/own/a.csv'").fetchall() == [(1,)]
    for query in (f"FROM '{tmp_path}/a.csv'", f"FROM '{tmp_path}/own/../a.csv'", "SET enable_external_access = true"):
        with (
            pytest.raises(InputError, match=r"Permission|locked"),
            connect(signature, tmp_path / "own", confinement) as database,
        ):
            database.execute(query)


@needs_serve
def test_a_table_that_outlasts_a_shutdown_is_told_so(models):
    with serve(models[0] / "rows", "--shutdown-timeout-s", 0.01) as server, open_connection(server) as connection:
        connection.send(post(*ENDLESS))
        wait_for(lambda: metric(server, "held_bytes") > 64 << 20)
        server.process.terminate()
        assert_refused(connection.reply(), 503, "unavailable", "shutdown_timeout_s")
        assert server.process.wait(10) == 0 and "Traceback" not in server.log()
