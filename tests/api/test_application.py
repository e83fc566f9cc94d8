"""`create_app`, as people use a FastAPI app."""

import asyncio
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import ContextVar
from pathlib import Path

import httpx
import pytest
from fastapi import FastAPI, Request
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import JSONResponse
from fastapi.testclient import TestClient

import rnnserve
from tests.support.chains import assert_close
from tests.support.server import assert_refused, in_uvicorn, wait_for

STEPS = [[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]]
BODY = {"sequences": [STEPS]}


@pytest.fixture
def expected(zoo):
    return zoo[1]["gru"].run([STEPS]).outputs


def create(zoo, **settings):
    return rnnserve.create_app(zoo[0] / "gru", device="cpu", **settings)


def test_a_mounted_app_is_behind_its_hosts_login_and_serves_its_hosts_route(zoo, expected):
    host, models, seen = FastAPI(), create(zoo), []

    @host.middleware("http")
    async def login(request: Request, call_next):
        seen.append(request.url.path)
        if request.headers.get("x-user") != "ada":
            return JSONResponse({"detail": "who are you?"}, 401)
        return await call_next(request)

    @host.post("/last")
    async def last(steps: list[list[float]]):
        return (await models.state.infer("gru", [steps], output_steps="last")).outputs[0].tolist()

    host.mount("/ml", models)
    with in_uvicorn(host) as url, httpx.Client(base_url=url, trust_env=False) as http:
        paths = ["/ml/v1/models/gru/infer", "/ml/v2/models/gru/infer", "/ml/v1/models/gru/streams/a", "/last"]
        assert [http.post(path, json=BODY).status_code for path in paths] == [401] * 4 and seen == paths
        http.headers["x-user"] = "ada"
        assert_close(http.post("/last", json=STEPS).json(), expected[0][-1], 2e-5)
        assert_close(http.post(paths[0], json=BODY).json()["outputs"], expected, 2e-5)
        assert http.put(paths[2]).json() == {"position": 0}
        assert_close(http.post(paths[2], json={"steps": STEPS, "position": 0}).json()["outputs"], expected[0], 2e-5)
        assert_refused(http.get("/ml/nowhere"), 404, "not_found", "'/nowhere'")
        assert http.get("/ml/docs").status_code == 200
        assert 'rnnserve_requests_total{code="ok",model="gru"} 4.0' in http.get("/ml/metrics").text


@pytest.mark.parametrize("with_lifespan", [False, True])
def test_under_test_client(zoo, expected, with_lifespan):
    app = create(zoo)
    for _ in range(2):  # as two tests that share an app do
        client = TestClient(app)
        with client if with_lifespan else nullcontext():
            with ThreadPoolExecutor(4) as pool:
                for reply in pool.map(lambda _, http=client: http.post("/v1/models/gru/infer", json=BODY), range(8)):
                    assert_close(reply.json()["outputs"], expected, 2e-5)
            with client.websocket_connect("/v1/models/gru/stream") as stream:
                stream.send_json({"steps": STEPS})
                assert_close(stream.receive_json()["outputs"], expected[0], 2e-5)


def test_own_routes_share_batches_limits_errors_and_the_key(zoo, expected, monkeypatch):
    monkeypatch.setenv("RNNSERVE_API_KEY", "s3cret")
    app = create(zoo, max_steps=10)
    app.add_middleware(GZipMiddleware, minimum_size=1)

    @app.get("/many/{name}/{repeats}")
    async def many(name: str, repeats: int):
        results = await asyncio.gather(*(app.state.infer(name, [STEPS * repeats]) for _ in range(20)))
        return [result.outputs[0].tolist() for result in results]

    with in_uvicorn(app) as url, httpx.Client(base_url=url, trust_env=False) as http:
        assert_refused(http.get("/many/gru/1"), 401, "unauthorized")
        http.headers["authorization"] = "Bearer s3cret"
        assert_close(http.get("/many/gru/1").json(), [expected[0]] * 20, 2e-5)
        metrics = http.get("/metrics")
        assert metrics.headers["content-encoding"] == "gzip"
        assert float(metrics.text.split('rnnserve_batches_total{model="gru"} ')[1].split()[0]) < 20
        assert_refused(http.get("/many/gru/6"), 413, "too_large", "max_steps")
        assert_refused(http.get("/many/gur/1"), 404, "model_not_found")
        assert "/many/{name}/{repeats}" in http.get("/openapi.json").json()["paths"]


def test_infer_needs_no_server_and_survives_its_event_loop(zoo, expected):
    infer = create(zoo).state.infer
    first = asyncio.run(infer("gru", [STEPS[:1]]))
    second = asyncio.run(infer("gru", [STEPS[1:]], initial_states=first.final_states))
    assert_close(second.outputs[0], expected[0][1:], 2e-5)


def test_including_the_router_cannot_skip_a_login(zoo):
    host = FastAPI()
    host.include_router(create(zoo).router)
    with pytest.raises(RuntimeError, match=r"use its mount\(\)"):
        TestClient(host).post("/v1/models/gru/infer", json=BODY)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_step": 1}, "did you mean max_steps"),
        ({"max_steps": 0}, "max_steps is 0"),
        ({"cors_origins": ["example.com"]}, "'example.com' is no origin"),
    ],
)
def test_a_wrong_setting_is_named(zoo, settings, words):
    with pytest.raises(rnnserve.LoadError, match=words):
        create(zoo, **settings)


def test_an_own_route_comes_before_the_page(zoo):
    app = create(zoo)
    assert "<title>rnnserve" in TestClient(app).get("/").text
    app.get("/")(lambda: "mine")
    assert TestClient(app).get("/").json() == "mine"


def test_the_manuals_example_runs():
    names, page = {}, (Path(__file__).parents[2] / "docs" / "application.md").read_text()
    exec(page.partition("```python")[2].partition("```")[0], names)
    assert TestClient(names["app"]).post("/next-week", json=[0.4, 0.1, 0.5, 0.3]).json() == pytest.approx(
        0.10, abs=0.005
    )


def test_middleware_may_repeat_the_body_for_ever(zoo, monkeypatch):
    monkeypatch.setattr("rnnserve.api.transport.watching._WATCH_SECONDS", 0)
    app, calls = create(zoo), []

    async def logged(scope, receive, send):
        body = await Request(scope, receive).body()

        async def again():
            calls.append(None)
            if len(calls) > 100:  # a server would be frozen
                await asyncio.Future()
            return {"type": "http.request", "body": body}

        await app(scope, again, send)

    async def call():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(logged), base_url="http://app") as http:
            return await http.post("/v1/models/gru/infer", json={"sequences": [STEPS * 20_000]})

    assert asyncio.run(call()).status_code == 200 and len(calls) == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_own_startup_and_shutdown_handlers_run_and_can_infer(zoo, expected):
    app, outputs = create(zoo), []

    async def handler():
        outputs.extend((await app.state.infer("gru", [STEPS])).outputs)

    app.on_event("startup")(handler)
    app.on_event("shutdown")(handler)
    with TestClient(app):
        assert len(outputs) == 1
    assert_close(outputs, [expected[0]] * 2, 2e-5)


def test_an_app_that_had_no_lifespan_frees_its_models(zoo):
    app = create(zoo)
    assert TestClient(app).post("/v1/models/gru/infer", json=BODY).status_code == 200
    service = weakref.ref(app.state.rnnserve.gateway.service)
    del app
    wait_for(lambda: (gc.collect(), service())[1] is None, 10)


def test_a_callers_leaving_is_watched_in_its_own_requests_context(zoo, monkeypatch):
    monkeypatch.setattr("rnnserve.api.transport.watching._WATCH_SECONDS", 0)
    app, current, seen = create(zoo), ContextVar("request"), []

    async def traced(scope, receive, send):
        current.set(own := object())

        async def traced_receive():
            seen.append(current.get(None) is own)
            return await receive()

        await app(scope, traced_receive, send)

    async def call():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(traced), base_url="http://app") as http:
            body = {"sequences": [STEPS * 20_000]}
            await asyncio.gather(*(http.post("/v1/models/gru/infer", json=body) for _ in range(3)))

    asyncio.run(call())
    assert len(seen) > 6 and all(seen)
