"""--watch: reloads when the served files change.

It polls, because change notifications miss network volumes, Docker Desktop's mounts and Kubernetes's link swaps.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rnnserve.formats.scan import is_manifest, model_files
from rnnserve.serving.registry import Registry

_POLL_SECONDS = 0.5

_Snapshot = dict[Path, tuple[int, int, int, int]]


async def watch_files(registry: Registry) -> None:
    previous = await asyncio.to_thread(_snapshot, registry.paths)
    # A file that changed during start-up may have been read before it did.
    loaded = {file: facts for file, facts in previous.items() if facts[-1] < registry.started_ns}
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        current = await asyncio.to_thread(_snapshot, registry.paths)
        if current == previous and current != loaded:  # changed, and now at rest
            loaded = current
            await registry.reload()
        previous = current


def _snapshot(paths: Sequence[Path]) -> _Snapshot:
    files: set[Path] = set()
    for path in paths:
        with suppress(OSError):
            if path.is_dir():
                files.update(path.glob("[!.]*"), path.glob("[!.]*/[!.]*"))
            else:
                files.update([path, *model_files(path)], path.parent.glob(f"{path.stem}*"))
    files.update(named for file in list(files) if is_manifest(file) for named in model_files(file))
    snapshot = {}
    for file in files:
        with suppress(OSError):
            if file.suffix.lower() not in (".log", ".txt", ".out", ".md") and file.is_file():
                facts = file.stat()
                snapshot[file] = (facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)
    return snapshot
