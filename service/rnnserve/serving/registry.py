"""The models that one process serves. A `Repository` says which, from its own thread; requests only read."""

import gc
import pickle
import stat
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

import numpy as np

from rnnserve.errors import ConflictError, InputError, NotFoundError
from rnnserve.loading import load_opened
from rnnserve.loading.discovery.files import is_manifest, model_files
from rnnserve.loading.example.sample import Sample
from rnnserve.loading.loader import open_located, open_model
from rnnserve.loading.model import Model
from rnnserve.loading.precision import Asked
from rnnserve.model.batch import Batch, Carry
from rnnserve.model.signature import Signature
from rnnserve.serving.batcher import Batcher
from rnnserve.serving.limits import sized_for
from rnnserve.serving.metrics import Metrics
from rnnserve.serving.settings import Settings

T = TypeVar("T")
Stamp = tuple[int, int, int, int]  # a file's inode, size, time of writing and time of any change


class Key(NamedTuple):
    name: str
    version: int

    def __str__(self) -> str:
        return self.name if self.version == 1 else f"{self.name} version {self.version}"


class Found(NamedTuple):
    path: Path
    numbered: bool  # it is in a numbered folder


class Staged(NamedTuple):
    stamps: dict[Path, Stamp | None]  # of the files that it was read from; None if it is not known
    summary: str
    checks: frozenset[str]  # "manifest" and "example", as far as it has them
    copy: bytes | None  # for other workers, now and when one is replaced: the files may have changed by then


@dataclass(frozen=True, eq=False)
class Served:
    """One version of a model. A request keeps the one that it began with, whatever is reloaded meanwhile."""

    name: str
    version: str
    model: Model
    signature: Signature
    settings: Settings  # the server's, with this model's own limits on work
    batcher: Batcher
    named_version: dict[str, str]  # for its replies; empty unless it is in a numbered folder
    _codecs: dict[object, Any] = field(default_factory=dict)

    def codec(self, kind: "Callable[[Served], T]") -> T:
        """Made on first use. It must not keep this object, since a cycle would keep a replaced model's weights."""
        found: T = self._codecs.get(kind) or self._codecs.setdefault(kind, kind(self))
        return found


class Registry:
    def __init__(self, settings: Settings, metrics: Metrics, threads: int) -> None:
        self._settings, self._metrics, self._threads = settings, metrics, threads
        self._executor = ThreadPoolExecutor(threads, "rnnserve-batch")
        self._staged: dict[Key, Served] = {}
        # By name. A value is replaced whole, since the event loop may be reading it.
        self.models: dict[str, Served] = {}  # the newest
        self.versions: dict[str, dict[str, Served]] = {}  # oldest first
        self.choices: dict[str, list[Served]] = {}  # only where there are several: newest first, then those staged
        self.batchers: WeakSet[Batcher] = WeakSet()  # also those of replaced models, while they have work

    def get(self, name: str, version: str | None = None) -> Served:
        served = self.models.get(name)
        if served is None:
            names = ", ".join(list(self.models)[:20]) or "none"
            raise NotFoundError(f"there is no model {name[:200]!r}; this server has: {names}", code="model_not_found")
        if version is None:
            return served
        versions = self.versions.get(name, {})
        if version not in versions:
            message = f"model {name!r} has no version {version[:40]!r}; it has: {', '.join(list(versions)[-20:])}"
            raise NotFoundError(message, code="model_not_found")
        return versions[version]

    def maker_of(self, fingerprints: Iterable[str], default: Served) -> Served:
        """The version whose weights made these states."""
        choices = self.choices.get(default.name, ())
        makers = {next((served for served in choices if served.signature.accepts(each)), None) for each in fingerprints}
        first, *others = list(filter(None, makers)) or [default]
        if others:
            numbers = " and ".join(sorted((served.version for served in (first, *others)), key=int))
            raise ConflictError(f"the states were made by versions {numbers}; send each version's in its own request")
        return first

    def describe(self, served: Served) -> dict[str, Any]:
        versions = list(self.versions.get(served.name, ()))
        return served.model.info() | ({**served.named_version, "versions": versions} if served.named_version else {})

    def failure(self) -> str | None:
        """Why this process can never serve again, if so."""
        models = (served.model for versions in list(self.versions.values()) for served in versions.values())
        return next(filter(None, (model.backend.failure for model in models)), None)

    def stage(self, key: Key, found: Found) -> Staged:
        """Loads a model. Until `commit` it answers only its own states, which another worker may give out first."""
        started, stamps = time.time_ns(), {file: stamp_of(file) for file in model_files(found.path)}
        opened = (open_model if found.numbered else open_located)(found.path)
        opened = replace(opened, manifest=replace(opened.manifest, name=key.name))
        settings = self._settings
        asked = Asked(settings.precision, settings.max_precision_error)
        model, opener, *_ = load_opened(opened, settings.device, self._threads, settings.strict, asked)
        for file in set(opened.files) - stamps.keys():  # found only by reading, so it may have changed since
            stamp = stamp_of(file)
            stamps[file] = stamp if stamp and stamp[-1] < started else None
        if opened.example:
            model.sample = Sample.of(opened.example, model.signature, opened.manifest.public_example)
        parts = model.graph, model.signature, opener, _notes(model)
        has = {"manifest": is_manifest(opened.path), "example": opened.example is not None}
        self._stage(key, found, model)
        backend, signature = model.backend, model.signature
        kinds = " > ".join(layer["type"] for layer in model.info()["layers"]) or "its own graph"
        narrow = "" if model.precision_error is None else f", int16 with an error of {model.precision_error:g}"
        return Staged(
            stamps,
            f"{backend.device} ({backend.kernels}{narrow}), {signature.fingerprint}: {kinds}",
            frozenset(filter(has.get, has)),
            pickle.dumps(parts) if settings.processes > 1 else None,
        )

    def stage_copy(self, key: Key, found: Found, copy: bytes) -> None:
        """As `stage`, from what that gave in another worker."""
        graph, signature, opener, notes = pickle.loads(copy)
        model = Model(key.name, graph, opener(self._settings.device, self._threads), signature)
        vars(model).update(notes)
        self._stage(key, found, model)

    def _stage(self, key: Key, found: Found, model: Model) -> None:
        signature, backend, version = model.signature, model.backend, str(key.version)
        named = {"version": version} if found.numbered else {}
        old = self.versions.get(key.name, {}).get(version)
        if old and (_identity(old.model), old.named_version) == (_identity(model), named):
            vars(old.model).update(_notes(model))  # it keeps its queue
        else:
            _warm(model)
            settings = sized_for(self._settings, signature, backend.speed)
            batcher = Batcher(key.name, signature, backend, settings, self._threads, self._executor, self._metrics)
            self.batchers.add(batcher)
            self._staged[key] = Served(key.name, version, model, signature, settings, batcher, named)
            self._publish(key.name, self.versions.get(key.name, {}))

    def commit(self, key: Key, keep: bool = True) -> None:
        served = self._staged.pop(key, None)
        self._publish(key.name, self.versions.get(key.name, {}) | ({served.version: served} if served and keep else {}))

    def remove(self, key: Key) -> None:
        versions = self.versions.get(key.name, {})
        self._publish(key.name, {number: served for number, served in versions.items() if number != str(key.version)})

    def tidy(self) -> None:
        gc.collect()  # readers leave cycles that hold weights, and a quiet server would not get round to them

    def _publish(self, name: str, versions: dict[str, Served]) -> None:
        ordered = sorted(versions.values(), key=lambda served: int(served.version))
        staged = [served for key, served in self._staged.items() if key.name == name]
        if len(staged + ordered) > 1:
            self.choices[name] = (staged + ordered)[::-1]
        if ordered:
            self.versions[name] = {served.version: served for served in ordered}
            self.models[name] = ordered[-1]
            # By name: the gauge is part of a cycle, and would keep the batchers and their weights.
            self._metrics.queued.labels(name).set_function(
                lambda: sum(served.batcher.queued for served in self.versions.get(name, {}).values())
            )
        elif self.models.pop(name, None):
            del self.versions[name]
            self._metrics.queued.remove(name)
        if len(staged + ordered) <= 1:
            self.choices.pop(name, None)


def stamp_of(file: Path) -> Stamp | None:
    try:
        facts = file.stat()
    except OSError:
        return None
    return (facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns) if stat.S_ISREG(facts.st_mode) else None


def _warm(model: Model) -> None:
    signature = model.signature
    length = signature.nearest_length(1)
    batch = Batch(np.zeros((length, signature.input_columns), np.float32), [length], [1])
    with suppress(InputError):  # zeros need not be a valid request for an ONNX graph
        model.backend.advance(batch, Carry.first(signature, 1))


def _notes(model: Model) -> dict[str, object]:
    """What is only shown, and changes no answer."""
    names = "assumptions", "sample", "description", "public_table", "precision_error"
    return {name: getattr(model, name) for name in names}


def _identity(model: Model) -> tuple[object, ...]:
    """With what a manifest may change without changing the fingerprint."""
    signature, place = model.signature, (model.device, type(model.backend), model.precision)
    lengths = signature.shortest, signature.longest, signature.streamable
    windows = signature.window, signature.keep_state, signature.last_run, signature.file_steps, signature.example_steps
    meaning = signature.names, signature.horizon, signature.distribution, signature.lead, signature.same_units
    ports = signature.inputs, signature.outputs
    return signature.fingerprint, ports, lengths, windows, meaning, signature.nan_when, place
