"""Serve recurrent models: `load` runs one in this process, and `Client` calls one on a server."""

from rnnserve.errors import ConflictError, Error, InputError, LoadError, NotFoundError, UnavailableError
from rnnserve.loading import load
from rnnserve.model.result import Result
from rnnserve.model.state import State
from rnnserve.runtime import Model

__all__ = [
    "ConflictError",
    "Error",
    "InputError",
    "LoadError",
    "Model",
    "NotFoundError",
    "Result",
    "State",
    "UnavailableError",
    "load",
]
