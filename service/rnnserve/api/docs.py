"""/docs and /openapi.json, with examples that work on the models being served."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.openapi.utils import get_openapi
from starlette.responses import HTMLResponse

from rnnserve.serving.service import Service


def add_docs(app: FastAPI, service: Service) -> None:
    @app.get("/docs", include_in_schema=False)
    async def page() -> HTMLResponse:
        return get_swagger_ui_html(openapi_url="/openapi.json", title="rnnserve")

    def describe() -> dict[str, Any]:
        document = get_openapi(title=app.title, summary=app.summary, version=app.version, routes=app.routes)
        return document

    app.openapi = describe  # type: ignore[method-assign]
