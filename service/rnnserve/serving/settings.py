"""Every setting of the server. Each is a flag of `rnnserve serve` and an RNNSERVE_* variable."""

import re
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from rnnserve.backends.cpu import usable_cores
from rnnserve.errors import LoadError
from rnnserve.loading.remote.limits import Limits
from rnnserve.model.signature import Precision

MIB = 1 << 20

Count = Annotated[int, Field(ge=1, le=2**62)]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def _origins(given: str | Iterable[str]) -> tuple[str, ...]:
    """As a browser writes them, since they are compared as text."""
    origins = []
    for text in given.split(",") if isinstance(given, str) else given:
        origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.strip().lower().removesuffix("/"))
        if not re.fullmatch(r"\*|null|[a-z][a-z\d+.-]*://[^/*?#@\s]+|", origin):
            raise ValueError(f"{text.strip()!r} is no origin; expected one such as https://example.com, or * alone")
        origins.append(origin)
    return tuple(filter(None, origins))


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="RNNSERVE_", env_ignore_empty=True, frozen=True, use_attribute_docstrings=True
    )

    host: str = "127.0.0.1"
    """The address to listen on; 0.0.0.0 is all of them."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The port to listen on; 0 picks a free one."""
    grpc_port: Annotated[int, Field(ge=0, le=65535)] | None = None
    """A second port, for the Open Inference Protocol over gRPC; off if not given."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N. auto is the GPU for each model that is faster there."""
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Threads for the CPU kernels, shared out between the workers; all usable cores if not given."""
    workers: Annotated[int, Field(ge=1, le=256)] | Literal["auto"] = 1
    """Processes that answer requests. auto is one for each thread, up to 8, or 4 with --device cuda."""
    strict: bool = True
    """Refuse a model whose numbers depend on a setting that nothing states; --no-strict takes the usual values."""
    precision: Precision | None = None
    """int16 makes the CPU's large products faster and less exact. float32, unless a manifest says otherwise."""
    max_precision_error: Amount | None = None
    """Refuse a model if int16 changes an output by more than this share of its range; 0.01 if not given."""
    demos_if_empty: bool = False
    """Serve the demos when every PATH is an empty folder."""
    watch: bool = False
    """Reload models when their files change."""
    repository_control: bool = False
    """Allow loading and unloading through the /v2/repository routes."""
    watch_url_interval_s: Amount = 30
    """With --watch, the time between looks at a PATH that is a URL."""
    max_download_bytes: Count = Limits().max_download_bytes
    """The most bytes in the copy of one URL."""
    download_timeout_s: Amount = Limits().download_timeout_s
    """The time that listing and copying one URL may take."""

    api_key_file: Path | None = None
    """A file with the key that clients must send. The key itself may be given as RNNSERVE_API_KEY instead."""
    tls_cert: Path | None = None
    """A PEM certificate chain, to serve HTTPS."""
    tls_key: Path | None = None
    """The certificate's private key, if it is in a file of its own."""
    cors_origins: Annotated[tuple[str, ...], NoDecode, BeforeValidator(_origins)] = ()
    """The other origins whose pages may call the server, with commas between them, or * for any."""
    local_names_only: bool = False
    """With no API key, check the name by which a browser asks, as on loopback: for a port that is forwarded there."""

    log_format: Literal["plain", "json"] = "plain"
    """How log lines are written: plain or json."""
    access_log: bool = False
    """Log every request."""

    max_body_bytes: Count = 64 * MIB
    """The largest request body, after decompression, and the largest WebSocket frame."""
    max_sequences: Count = 4096
    """The most sequences in a request."""
    max_steps: Count = 2_000_000
    """The most steps in a request, over all its sequences."""
    max_reversed_steps: Count = 20_000
    """The most steps in one sequence for a model that cannot run in slices, as with a reversed layer."""
    max_request_work: Amount = 2e12
    """The most multiply-adds in a request: about a minute of one core."""
    max_reply_bytes: Count = 256 * MIB
    """The largest reply, judged before any work is done at 12 bytes a JSON number."""
    max_queued_requests: Count = 4096
    """The most requests that may wait for one model."""
    max_queued_work: Amount = 1e11
    """The most multiply-adds that may wait for one model; a request counts for at most an eighth of this."""
    max_held_bytes: Count = 1024 * MIB
    """The most bytes of bodies, arrays and replies held across all requests, and of streams in memory."""
    max_connections: Count = 4096
    """The most open connections, WebSockets included. Probes and /metrics are answered beyond it."""
    batch_work: Amount = 3e8
    """The multiply-adds in a batch, for each thread: about 10 ms. Longer requests run in slices of this size."""

    timeout_ms: Amount = 60_000
    """The deadline of a request that gives none."""
    transfer_timeout_s: Amount = 60
    """The time a client has to send a request, and to read a reply."""
    idle_timeout_s: Amount = 75
    """The time an idle connection stays open; keep it above the proxy's."""
    shutdown_delay_s: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0
    """After SIGTERM, the time to keep serving while not ready, so that a load balancer can notice."""
    shutdown_timeout_s: Amount = 20
    """After that, the time that accepted requests have to finish."""

    stream_store: str | None = None
    """A valkey:// or redis:// URL, to share streams between replicas; in memory if not given."""
    state_dir: Path | None = None
    """Where streams in memory are saved at shutdown; the user's state folder if not given."""
    stream_store_timeout_s: Amount = 2
    """The time that store has to answer."""
    stream_ttl_s: Amount = 3600
    """The time after which an idle stream expires."""
    max_streams: Count = 100_000
    """The most open streams."""
    max_stream_reply_bytes: Count = 64 << 10
    """The most bytes of outputs that a stream keeps for a repeat of its last chunk; more are computed again."""

    @property
    def cores(self) -> int:
        return self.threads or usable_cores()

    @property
    def processes(self) -> int:
        """Each has its own copy of the models, and on a GPU its own context and smaller batches."""
        return min(self.cores, 4 if self.device.startswith("cuda") else 8) if self.workers == "auto" else self.workers


def read_settings(given: Mapping[str, Any], spell: Callable[[str], str] = str) -> Settings:
    """What is not given comes from the variables. `spell` turns a setting's name into the one that the user wrote."""
    for name in given.keys() - Settings.model_fields.keys():
        nearest = get_close_matches(name, Settings.model_fields, n=1)
        raise LoadError(f"there is no setting {name!r}" + (f"; did you mean {nearest[0]}?" if nearest else ""))
    try:
        return Settings(**given)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        expected = ", or ".join(problem["msg"] for problem in error.errors() if problem["loc"][0] == name)
        expected = expected.replace("Input should", "it should").removeprefix("Value error, ")
        raise LoadError(
            f"{spell(name) if name in given else variable(name)} is {first['input']!r}; {expected}"
        ) from None


def variable(name: str) -> str:
    return f"RNNSERVE_{name.upper()}"
