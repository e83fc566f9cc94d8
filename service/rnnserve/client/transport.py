"""What both clients share below the calls: connection options, errors and the retry rule."""

import os
import random
import ssl
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import httpx
import orjson

from rnnserve.errors import ConflictError, Error, InputError, NotFoundError, UnavailableError

T = TypeVar("T")
Trust = str | os.PathLike[str] | ssl.SSLContext

RETRIES = 5
CONNECTIONS = 100
TIMEOUT_S = 70.0  # above the server's default deadline, so that its answer comes first
_CONNECT_SECONDS = 5.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5.0
_LONGEST_RETRY_AFTER_SECONDS = 60.0

# By status: the class, and the code for a reply that has none, such as a proxy's.
_ERRORS: dict[int, tuple[type[Error], str]] = {
    400: (InputError, "malformed"),
    401: (Error, "unauthorized"),
    403: (Error, "unauthorized"),
    404: (NotFoundError, "not_found"),
    408: (UnavailableError, "request_timeout"),
    409: (ConflictError, "bad_reply"),
    413: (InputError, "too_large"),
    422: (InputError, "invalid_input"),
    429: (UnavailableError, "overloaded"),
    502: (UnavailableError, "unavailable"),
    503: (UnavailableError, "unavailable"),
    504: (UnavailableError, "deadline_exceeded"),
}


@dataclass(frozen=True, slots=True)
class Call(Generic[T]):
    """One request, which is safe to send again, and how to read its reply."""

    method: str
    path: str
    read: Callable[[httpx.Response], T]
    body: bytes | None = None
    headers: Mapping[str, str] = field(default_factory=lambda: {"content-type": "application/json"})
    timeout_ms: float | None = None


def segment(name: str) -> str:
    """A name or an id as one part of a path."""
    if not isinstance(name, str) or not name or "/" in name:
        raise InputError(f"{name!r} cannot name a model or a stream; expected text with no '/'")
    try:
        return quote(name, safe="") if name.strip(".") else "%2E" * len(name)
    except UnicodeError:  # replacing the letters at fault would merge different ids
        raise InputError(f"{name!r} cannot name a model or a stream; it is not valid Unicode") from None


def model_path(model: str, version: int | str | None) -> str:
    """What follows /v1 or /v2."""
    return f"/models/{segment(model)}" + ("" if version is None else f"/versions/{segment(str(version))}")


def http_options(url: str, api_key: str | None, ca: Trust | None, timeout_s: float | None) -> dict[str, Any]:
    """The arguments of an httpx client."""
    try:
        address = httpx.URL(url)
    except (httpx.InvalidURL, TypeError):
        address = httpx.URL()
    if address.scheme not in ("http", "https") or not address.host:
        raise InputError(f"the server's URL is {url!r}; expected one such as 'http://127.0.0.1:8000'")
    key = (os.environ.get("RNNSERVE_API_KEY", "") if api_key is None else api_key).strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError("the API key must be one line of printable ASCII")
    return {
        "base_url": address,
        "headers": {"authorization": f"Bearer {key}"} if key else {},
        "verify": httpx.create_ssl_context() if ca is None else _trusting(ca),
        "timeout": _timeout(timeout_s),
        "limits": httpx.Limits(max_connections=CONNECTIONS, max_keepalive_connections=CONNECTIONS),
    }


class Attempts(Generic[T]):
    """The tries at one call."""

    def __init__(self, http: httpx.Client | httpx.AsyncClient, call: Call[T], retries: int) -> None:
        self._call, self._retries = call, retries
        self._failures = 0
        timeout = http.timeout
        if call.timeout_ms is not None and timeout.read is not None and call.timeout_ms / 1000 >= timeout.read:
            timeout = _timeout(call.timeout_ms / 1000 + _CONNECT_SECONDS)
        url = _url_of(http.base_url, call.path)
        self.request = http.build_request(call.method, url, content=call.body, headers=call.headers, timeout=timeout)

    def read(self, response: httpx.Response) -> T:
        try:
            return self._call.read(response)
        except (ValueError, KeyError, TypeError, IndexError, AttributeError) as fault:
            message = f"the reply from {self._origin} is not rnnserve's; check the URL. It starts {_start(response)}"
            raise Error(message, code="bad_reply") from fault

    def pause_after(self, failure: httpx.Response | httpx.RequestError) -> float:
        """The seconds to wait before the next try. Raises the failure as an Error if there is to be none."""
        if isinstance(failure, httpx.Response):
            error, cause, asked = self._refusal(failure), None, _retry_after(failure)
        else:
            error, cause, asked = self._outage(failure), failure, 0.0
        self._failures += 1
        # Another try would overrun the deadline that the caller set.
        late = error.code == "deadline_exceeded" and self._call.timeout_ms is not None
        spent = self._failures > self._retries or asked > _LONGEST_RETRY_AFTER_SECONDS
        if late or spent or not isinstance(error, UnavailableError):
            raise error from cause
        backoff = min(_FIRST_PAUSE_SECONDS * 2 ** min(self._failures - 1, 16), _LONGEST_PAUSE_SECONDS)
        return asked + backoff * random.uniform(0.5, 1)  # so that clients refused together do not return together

    @property
    def _origin(self) -> str:
        return f"{self.request.url.scheme}://{self.request.url.netloc.decode()}"

    def _refusal(self, response: httpx.Response) -> Error:
        kind, code = _ERRORS.get(response.status_code, (Error, "bad_reply"))
        try:
            fields = orjson.loads(response.content)
            places = {name: fields.get(name) for name in ("sequence", "step", "position")}
            return kind(str(fields["error"]), code=str(fields["code"]), **places)
        except (ValueError, KeyError, AttributeError):
            return kind(f"{self._origin} answered with status {response.status_code}: {_start(response)}", code=code)

    def _outage(self, failure: httpx.RequestError) -> Error:
        cause: BaseException | None = failure
        while cause is not None and not isinstance(cause, ssl.SSLCertVerificationError):
            cause = cause.__cause__ or cause.__context__
        if cause is not None:
            message = f"the certificate of {self._origin} is not trusted: {cause.verify_message}"
            return Error(f"{message}; pass the authority that signed it as `ca`", code="untrusted_certificate")
        return UnavailableError(f"no reply from {self._origin}: {str(failure) or type(failure).__name__}")


@lru_cache(1024)
def _url_of(base: httpx.URL, path: str) -> httpx.URL:
    """httpx would join and parse these again for each request, which is a tenth of a small one's time."""
    return base.copy_with(raw_path=base.raw_path.rstrip(b"/") + path.encode())


def _timeout(seconds: float | None) -> httpx.Timeout:
    # Waiting for one of the client's own connections is no failure.
    return httpx.Timeout(seconds, connect=min(seconds or _CONNECT_SECONDS, _CONNECT_SECONDS), pool=None)


def _trusting(ca: Trust) -> ssl.SSLContext:
    if isinstance(ca, ssl.SSLContext):
        return ca
    try:
        return ssl.create_default_context(cafile=os.fspath(ca))
    except (OSError, TypeError) as error:
        raise InputError(f"ca is {ca!r}; expected a PEM file of certificates, or an SSLContext: {error}") from None


def _retry_after(response: httpx.Response) -> float:
    """The header holds seconds or a date."""
    text = response.headers.get("retry-after", "0")
    try:
        return float(text) if text.isdecimal() else max(0.0, parsedate_to_datetime(text).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0.0


def _start(response: httpx.Response) -> str:
    return repr(response.content[:200].decode(errors="replace"))
