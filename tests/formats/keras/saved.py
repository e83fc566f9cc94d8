"""The files that real Keras wrote (see tests/fixtures/keras/make.py), and ways to alter them."""

import io
import json
import tarfile
import zipfile
from pathlib import Path

import h5py
import pytest

from rnnserve.errors import LoadError
from tests.support.records import read_model

FIXTURES = Path(__file__).parents[2] / "fixtures" / "keras"


def unpack(prefix, folder=FIXTURES):
    files = {}
    for path in sorted(folder.glob(f"{prefix}-*.tar.xz")):
        version = path.name.removeprefix(f"{prefix}-").removesuffix(".tar.xz")
        with tarfile.open(path) as packed:
            files |= {f"{version}/{entry.name}": packed.extractfile(entry).read() for entry in packed}
    return files


FILES = unpack("keras")  # "3.16.0/gru.keras" -> bytes
GRAPH_FILES = unpack("graphs")
MODELS = [name for name in FILES if not name.endswith(".json")]
WEIGHTS = "model.weights.h5"


def case_of(name):
    return Path(name).name.split(".")[0]


def example_of(name):
    """Keras's own inputs and outputs, if they were recorded."""
    text = FILES.get(f"{name.rpartition('.')[0]}.json")
    return text and json.loads(text)


def write(folder, data, name="model.keras"):
    path = folder / name
    path.write_bytes(data)
    return path


def refusal(path):
    with pytest.raises(LoadError) as caught:
        read_model(path)
    assert path.name in str(caught.value)
    assert caught.value.__cause__ is None  # the reader's own refusal, not a stray exception that the loader caught
    return str(caught.value).replace(str(path), "")


def members_of(name):
    with zipfile.ZipFile(io.BytesIO(FILES.get(name) or GRAPH_FILES[name])) as archive:
        return {member: archive.read(member) for member in archive.namelist()}


def zipped(members, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def with_config(name, edit):
    """A .keras file, after `edit` has changed its parsed config."""
    members = members_of(name)
    config = json.loads(members["config.json"])
    edit(config)
    return zipped(members | {"config.json": json.dumps(config)})


def with_hdf5(name, edit):
    """A file of either kind, after `edit` has changed its open HDF5 file."""
    members = members_of(name) if name.endswith(".keras") else None
    buffer = io.BytesIO(members[WEIGHTS] if members else FILES[name])
    with h5py.File(buffer, "r+") as file:
        edit(file)
    return zipped(members | {WEIGHTS: buffer.getvalue()}) if members else buffer.getvalue()
