"""schemathesis on the server's own OpenAPI page. It has no telemetry, and reaches only this server."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from rnnserve.serving.repository import DEMOS
from tests.soak.criteria import SCALE, Criteria, scaled
from tests.support.server import serve
from tests.support.zoo import save_zoo

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# A tiny timeout_ms rightly gives a 504.
CONFIG = '[checks.not_a_server_error]\nexpected-statuses = ["2xx", "3xx", "4xx", "503", "504"]\n'
# schemathesis sends no handshake, so these can only refuse it.
WEBSOCKETS = {("GET", "/v1/models/{name}/stream"), ("GET", "/v1/models/{name}/versions/{version}/stream")}


def test_schemathesis(tmp_path):
    save_zoo(tmp_path / "models")
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    flags = ["--threads", 1, "--repository-control", "--access-log", "--log-format", "json"]
    examples, phases = scaled(300, 10), "examples,fuzzing" + ",coverage" * (SCALE >= 0.1)
    models = tmp_path / "models", DEMOS / "co2-cfc", DEMOS / "bike-rentals"  # the last has an example.csv

    with serve(*models, *flags) as server, Criteria("schemathesis") as criteria:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        command += ["--checks", CHECKS, "--phases", phases, "--max-examples", str(examples), "--seed", "0"]
        command += ["--continue-on-failure", "--suppress-health-check", "all", "--generation-database", "none"]
        hooks = {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("openapi_hooks.py")), "SOAK_URL": server.url}
        env = os.environ | hooks | {"no_proxy": "127.0.0.1"}
        run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=1800)
        if run.returncode:
            print(run.stdout, run.stderr)

        entries = [json.loads(line) for line in server.log().splitlines() if line.startswith("{")]
        requests = [entry for entry in entries if "status" in entry and not entry["request_id"].startswith("hook")]
        statuses = Counter(request["status"] for request in requests)
        paths = server.http.get("/openapi.json").json()["paths"]
        operations = {(method.upper(), path) for path, methods in paths.items() for method in methods} - WEBSOCKETS
        succeeded = {(request["method"], request["path"]) for request in requests if request["status"] == 200}
        unreached = [
            f"{method} {path}"
            for method, path in sorted(operations)
            if not any(method == used and re.fullmatch(re.sub(r"{\w+}", "[^/]+", path), at) for used, at in succeeded)
        ]

        criteria.note(f"{len(requests)} requests ({phases}), by status: {dict(sorted(statuses.items()))}")
        criteria.require(statuses[500] == 0, f"replies with status 500: {statuses[500]}")
        criteria.require(run.returncode == 0, f"schemathesis's exit status, on {CHECKS}: {run.returncode}")
        criteria.require(not unreached, f"of {len(operations)} operations, never answered with 200: {unreached or 0}")
        criteria.require_health(server)
