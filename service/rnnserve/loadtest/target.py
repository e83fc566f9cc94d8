"""The server under test, and what it says about itself."""

import ssl
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import quote

import httpx
from prometheus_client.parser import text_string_to_metric_families

from rnnserve.errors import Error, InputError, UnavailableError

_SHAPE_KEYS = {"input_size", "vocabulary_size", "accepts_timespans", "max_position", "streamable"}
_METRICS_SECONDS = 2.0


class BatchCount(NamedTuple):
    process: float | None  # its start time: behind a proxy, two readings may come from different replicas
    batches: float
    sequences: float


@dataclass(frozen=True)
class Target:
    url: str
    model: str
    timeout: float
    api_key: str | None = field(repr=False)

    @property
    def model_url(self) -> str:
        return f"{self.url}/v1/models/{quote(self.model, safe='')}"

    @property
    def headers(self) -> dict[str, str]:
        key = {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return {"content-type": "application/json", "user-agent": "rnnserve-loadtest", **key}

    @property
    def tls(self) -> ssl.SSLContext:
        return _tls_context(self.url.startswith("https:"))

    def describe(self) -> dict[str, Any]:
        return self._read(self.model_url, _SHAPE_KEYS)

    def with_only_model(self) -> "Target":
        """For the server's one model."""
        names = [each["name"] for each in self._read(f"{self.url}/v1/models", {"models"})["models"]]
        if len(names) != 1:
            raise InputError(f"give --model; {self.url} serves: {', '.join(names[:20]) or 'no model'}")
        return replace(self, model=names[0])

    def count_batches(self) -> BatchCount | None:
        """None if /metrics cannot be read."""
        try:
            text = self._get(f"{self.url}/metrics", _METRICS_SECONDS).raise_for_status().text
            values = {
                sample.name: sample.value
                for family in text_string_to_metric_families(text)
                for sample in family.samples
                if sample.labels.get("model", self.model) == self.model
            }
            batches, sequences = values["rnnserve_batch_sequences_count"], values["rnnserve_batch_sequences_sum"]
        except (httpx.HTTPError, ValueError, KeyError):
            return None
        return BatchCount(values.get("process_start_time_seconds"), batches, sequences)

    def _read(self, url: str, keys: set[str]) -> dict[str, Any]:
        try:
            response = self._get(url, max(self.timeout, 5))
        except httpx.HTTPError as error:
            raise UnavailableError(f"cannot reach {self.url}: {explain(error)}") from None
        if response.status_code == 401:
            raise Error(f"{self.url} needs the right API key; give --api-key or set RNNSERVE_API_KEY")
        if response.status_code != 200:
            raise Error(f"{url}: {read_failure(response)[1]}")
        found = _json_object(response)
        if not found.keys() >= keys:
            raise Error(f"{url} does not describe a model; is this an rnnserve server?")
        return found

    def _get(self, url: str, timeout: float) -> httpx.Response:
        return httpx.get(url, headers=self.headers, timeout=timeout, verify=self.tls, trust_env=False)


def read_target(url: str, model: str | None, timeout: float, api_key: str | None) -> Target:
    try:
        parsed = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL as error:
        raise InputError(f"{url!r} is not a URL: {error}") from None
    if parsed.userinfo:
        raise InputError("the URL holds a user name or password; give the key as --api-key or RNNSERVE_API_KEY")
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query or not 0 < (parsed.port or 1) < 65536:
        raise InputError(f"{url!r} is not a server's URL; expected one like http://127.0.0.1:8000")
    api_key = api_key and api_key.strip()
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise InputError("the API key must be one line of printable ASCII")
    target = Target(str(parsed.copy_with(fragment=None)).rstrip("/"), model or "", timeout, api_key)
    return target if model else target.with_only_model()


def mean_batch_size(before: BatchCount | None, after: BatchCount | None) -> float | None:
    if before is None or after is None or before.process != after.process or after.batches <= before.batches:
        return None
    return (after.sequences - before.sequences) / (after.batches - before.batches)


def read_failure(response: httpx.Response) -> tuple[str, str]:
    """A code and a message, also for a proxy's own error page."""
    body = _json_object(response)
    if isinstance(body.get("code"), str) and isinstance(body.get("error"), str):
        return body["code"], body["error"]
    return f"http_{response.status_code}", f"HTTP {response.status_code} {response.reason_phrase}"


def explain(error: Exception) -> str:
    return str(error) or type(error).__name__


def _json_object(response: httpx.Response) -> dict[str, Any]:
    try:
        body = response.json()
    except ValueError:
        return {}
    return body if isinstance(body, dict) else {}


@cache
def _tls_context(used: bool) -> ssl.SSLContext:
    """httpx would read the certificate authorities again for each connection, even a plain one."""
    try:
        return httpx.create_ssl_context() if used else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    except OSError as error:
        raise InputError(f"cannot read the certificate authorities; check SSL_CERT_FILE: {error}") from None
