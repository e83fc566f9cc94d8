"""The HTTP clients. `calls` says what is sent and how replies are read; the clients only move the bytes."""

from rnnserve.client.asynchronous import AsyncClient, AsyncStream
from rnnserve.client.blocking import Client, Stream

__all__ = ["AsyncClient", "AsyncStream", "Client", "Stream"]
