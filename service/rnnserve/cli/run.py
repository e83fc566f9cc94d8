"""rnnserve run"""

import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from io import BytesIO
from pathlib import Path
from stat import S_IMODE, S_IRWXG, S_ISREG
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

from rnnserve.cli.logs import start_logging
from rnnserve.errors import InputError
from rnnserve.formats.messages import error_context
from rnnserve.loading import load
from rnnserve.loading.model import Model
from rnnserve.loading.remote.url import LIKE_URL
from rnnserve.model.batch import Batch, Carry
from rnnserve.model.generation.generation import MAX_HORIZON, Generation
from rnnserve.model.request.prepare import prepare
from rnnserve.model.request.sequences import pack_sequences
from rnnserve.model.signature import Precision, Signature
from rnnserve.tables.model import TableModel
from rnnserve.tables.options import Options, read_options
from rnnserve.text import decode

if TYPE_CHECKING:
    from rnnserve.api.codec.schemas import InferRequest


def _table(text: str, metavar: str, **more: Any) -> Any:
    return typer.Option(help=f"Tables: {text}", metavar=metavar, show_default=False, **more)


def run(
    path: Annotated[str, typer.Argument(help="A model file, a manifest, or a folder with a model.toml; or its URL.")],
    request: Annotated[
        Path,
        typer.Argument(
            metavar="INPUT", help="CSV, TSV or Parquet; or .npy or an infer body as .json, which - reads from stdin."
        ),
    ],
    device: Annotated[str, typer.Option(envvar="RNNSERVE_DEVICE", help="auto, cpu, cuda or cuda:N.")] = "auto",
    threads: Annotated[int | None, typer.Option(envvar="RNNSERVE_THREADS", help="Threads for the CPU kernels.")] = None,
    strict: Annotated[
        bool, typer.Option(envvar="RNNSERVE_STRICT", help="Refuse a model that needs assumptions.")
    ] = True,
    precision: Annotated[
        Precision | None, typer.Option(envvar="RNNSERVE_PRECISION", help="Of the CPU's large products.")
    ] = None,
    max_precision_error: Annotated[
        float | None,
        typer.Option(envvar="RNNSERVE_MAX_PRECISION_ERROR", help="The share of an output's range that int16 may cost."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A file to write; a table's is .csv, .tsv or .parquet.")
    ] = None,
    horizon: Annotated[
        int | None, _table("forecast this many steps of each group.", "N", min=1, max=MAX_HORIZON)
    ] = None,
    quantiles: Annotated[
        str | None, _table("of the forecast, from a model that gives a distribution.", "0.1,0.9")
    ] = None,
    samples: Annotated[
        int | None, _table("the paths to draw for quantiles; 100 if not given.", "N", min=1, max=2**31 - 1)
    ] = None,
    seed: Annotated[int | None, _table("of those draws; 0 if not given.", "N", min=0, max=2**64 - 1)] = None,
    features: Annotated[str | None, _table("the model's inputs in order, if it does not name them.", "A,B")] = None,
    group_by: Annotated[list[str] | None, _table("each value is a sequence. May be repeated.", "COLUMN")] = None,
    time: Annotated[
        list[str] | None,
        _table("orders each sequence, and gives a CfC its timespans. Repeat it for a date and a time.", "COLUMN"),
    ] = None,
    time_unit: Annotated[str | None, _table("a timespan of 1, such as days or 15min.", "UNIT")] = None,
    date_format: Annotated[str | None, _table("of the time column, such as %d/%m/%Y.", "FORMAT")] = None,
    window: Annotated[
        int | None,
        _table(
            "answer each row, or forecast, from the last N rows alone; 0 reads each sequence whole.",
            "N",
            min=0,
            max=2**31 - 1,
        ),
    ] = None,
    fill: Annotated[str | None, _table("for blanks, and marks such as NA.", "forward|NUMBER")] = None,
    decimal: Annotated[str | None, _table("the decimal mark, where the numbers do not show it.", ".|,")] = None,
    encoding: Annotated[str | None, _table("if it is not UTF-8, such as cp1252.", "NAME")] = None,
    header_rows: Annotated[
        int | None, _table("the rows of the header; the first has the names. 0 is none.", "N", min=0, max=100)
    ] = None,
) -> None:
    """Run or forecast a table, or run one request, with no server. A request gets the reply that `infer` would give."""
    start_logging(level=logging.WARNING)
    options = read_options(
        features=features,
        group_by=group_by,
        time=time,
        time_unit=time_unit,
        date_format=date_format,
        window=window,
        fill=fill,
        decimal=decimal,
        encoding=encoding,
        header_rows=header_rows,
        horizon=horizon,
        quantiles=quantiles,
        samples=samples,
        seed=seed,
    )
    if LIKE_URL.match(str(request)) and not request.exists():
        raise InputError("only the model may be a URL; download INPUT, and give its path")
    with error_context(request):
        is_table = _is_table(request)
        if not is_table and options != Options():
            raise InputError("these options are for a CSV, TSV or Parquet file, not for a request or a pipe")
        if output and output.exists() and request.exists() and output.samefile(request):
            raise InputError("it is also the output; write to another file")
    model = load(path, device, threads, strict=strict, precision=precision, max_precision_error=max_precision_error)
    with _written(output) as draft:
        if is_table:
            _run_table(model, request, options, draft)
        else:
            draft.write_bytes(_answer(model, request))


def _is_table(path: Path) -> bool:
    if str(path) == "-" or not S_ISREG(path.stat().st_mode) or path.suffix.lower() in (".json", ".npy"):
        return False
    with path.open("rb") as file:
        head = file.read(4096)
    if head[:4] + head[8:12] == b"RIFFWAVE":
        raise InputError(
            "this is a WAV recording; save its samples as a .npy array of [steps, channels], and give that"
        )
    return not (head.startswith(b"\x93NUMPY") or decode(head, "replace").lstrip().startswith("{"))


def _run_table(model: Model, path: Path, options: Options, output: Path) -> None:
    from rich.console import Console
    from rich.progress import Progress

    try:
        from rnnserve.tables.run import run_table
    except ModuleNotFoundError:
        raise InputError("tables need DuckDB; run: pip install 'rnnserve[tables]'") from None
    if output.suffix.lower() in (".xlsx", ".xls", ".ods", ".json", ".npy", ".gz"):
        raise InputError(f"a table cannot be written as {output.suffix}; expected .csv, .tsv or .parquet")
    console = Console(stderr=True)
    console.quiet = not console.is_terminal  # some versions of rich end even a disabled bar with a blank line
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("reading", total=None)

    def show(stage: str, done: int, total: int | None) -> None:
        bar.update(task, description=stage, completed=done, total=total)

    with bar, tempfile.TemporaryDirectory() as scratch:
        run_table(TableModel(model.signature, model.backend.advance), path, options, output, Path(scratch), show)


@contextmanager
def _written(output: Path | None) -> Iterator[Path]:
    """A file to write, which becomes the output only once it is whole."""
    target = output.resolve() if output and (output.is_file() or not output.exists()) else None  # else such as a pipe
    shown = output or "the output"
    if target and target.exists() and not os.access(target, os.W_OK):
        raise InputError(f"{shown} is read-only")
    failing = shown if target else f"the output's draft in {tempfile.gettempdir()} (TMPDIR)"
    try:
        with tempfile.TemporaryDirectory(prefix=".rnnserve-", dir=target and target.parent) as folder:
            yield (draft := Path(folder, f"out{output.suffix if output else ''}"))
            failing = shown
            if target:
                _replace(target, draft)
                return
            with draft.open("rb") as whole, output.open("wb") if output else nullcontext(sys.stdout.buffer) as stream:
                shutil.copyfileobj(whole, stream)
                stream.flush()
    except BrokenPipeError:  # as `head` leaves it; Typer ends quietly
        raise
    except OSError as error:
        raise InputError(f"{failing} cannot be written: {error.strerror}") from None


def _replace(target: Path, draft: Path) -> None:
    """Whoever could not read the old file cannot read the new one."""
    if target.exists():
        old = target.stat()
        shutil.copystat(target, draft)  # with any access control list
        os.utime(draft)
        try:
            os.chown(draft, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
        except PermissionError:
            draft.chmod(S_IMODE(old.st_mode) & ~S_IRWXG)
    draft.replace(target)


def _answer(model: Model, request: Path) -> bytes:
    from rnnserve.api.codec.body import write_json
    from rnnserve.api.codec.sequences import reply_fields

    signature = model.signature
    with error_context(request):
        content = sys.stdin.buffer.read() if str(request) == "-" else request.read_bytes()
        batch, carry, options = (_read_npy if content.startswith(b"\x93NUMPY") else _read_json)(signature, content)
        generation = None
        if options.generate:
            generation = Generation(signature, options.generate, batch, carry, options.initial_states)
        outputs = model.run_batch(batch, carry, generation)
    reply = reply_fields(signature, options, batch, outputs, carry, generation)
    return write_json({"model": model.name} | reply) + b"\n"


def _read_json(signature: Signature, content: bytes) -> tuple[Batch, Carry, "InferRequest"]:
    from rnnserve.api.codec.body import BodyReader
    from rnnserve.api.codec.schemas import ExampleRequest
    from rnnserve.api.codec.sequences import array_fields, to_work
    from rnnserve.api.codec.wire import with_future

    content = decode(content, "replace").encode()
    request, arrays = BodyReader(ExampleRequest, array_fields(signature), len(content)).read(content)
    if request.generate:
        request = request.model_copy(update={"generate": with_future(signature, request.generate, arrays)})
    return *to_work(signature, request, arrays), request


def _read_npy(signature: Signature, content: bytes) -> tuple[Batch, Carry, "InferRequest"]:
    """[B, T, I], or [T, I] for one sequence; a token model's have no I."""
    from rnnserve.api.codec.schemas import InferRequest

    try:
        array = np.load(BytesIO(content), allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"not a whole .npy array of numbers ({error}); for ragged sequences use .json") from None
    if array.ndim == (1 if signature.vocabulary_size else 2):
        array = array[None]
    return *prepare(signature, *pack_sequences(array, signature.inputs[0])), InferRequest(sequences=0)
