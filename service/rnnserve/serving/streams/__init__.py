"""Streams: sequences whose state the server holds between chunks."""

from rnnserve.serving.streams.streams import Streams

__all__ = ["Streams"]
