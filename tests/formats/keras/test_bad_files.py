"""A damaged or hostile file gives a clear error or a model, and reaches nothing outside itself."""

import contextlib
import copy
import dataclasses
import functools
import json
import struct
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnserve.errors import LoadError
from rnnserve.formats.keras import hdf5
from rnnserve.formats.keras.archive import open_archive
from rnnserve.formats.keras.converter import convert
from tests.formats.keras.saved import (
    FILES,
    GRAPH_FILES,
    WEIGHTS,
    members_of,
    refusal,
    with_config,
    with_hdf5,
    write,
    zipped,
)
from tests.support.records import read_model

ZIP, LEGACY = "3.16.0/gru.keras", "2.22.0/gru.h5"
KERNELS = {ZIP: "layers/dense/vars/0", LEGACY: "model_weights/dense/dense/kernel:0"}
KERNEL = np.ones((4, 4), np.float32)
both_containers = pytest.mark.parametrize("name", KERNELS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("keras")


def with_kernel(name, create):
    def edit(file):
        del file[KERNELS[name]]
        create(file, KERNELS[name])

    return with_hdf5(name, edit)


@both_containers
@settings(max_examples=25)
@given(kept=st.floats(0, 0.9999))
def test_cut_short(name, folder, kept):
    refusal(write(folder, FILES[name][: 1 + int(kept * (len(FILES[name]) - 1))]))


def corrupted(data, seed):
    """Changes a few of the bytes that are in use; most of a small HDF5 file is zeros."""
    rng, changed = np.random.default_rng(seed), np.frombuffer(data, np.uint8).copy()
    places = rng.choice(np.flatnonzero(changed), rng.integers(1, 4)) + rng.integers(0, 4)
    changed[places % len(changed)] = rng.integers(0, 256, len(places))
    return changed.tobytes()


@pytest.mark.parametrize("part", ["zip", "weights in a sound zip", "legacy"])
def test_corrupted(part, folder):
    members, refused = members_of(ZIP), 0
    for seed in range(40):
        if part == "weights in a sound zip":
            data = zipped(members | {WEIGHTS: corrupted(members[WEIGHTS], seed)})
        else:
            data = corrupted(FILES[ZIP if part == "zip" else LEGACY], seed)
        try:
            assert read_model(write(folder, data)).graph.signature.output_columns == 4
        except LoadError as error:
            assert "model.keras" in str(error) and "ended early" not in str(error)
            assert error.__cause__ is None  # not a stray exception that the loader caught
            refused += 1
    assert refused > 5


def places_in(value):
    """(container, key) of everything in parsed JSON, less the many initializers."""
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(inner, dict | list) and not str(key).endswith("initializer"):
            yield from places_in(inner)


ODD_VALUES = [None, True, 0, -1, 1, 2**70, 10**400, 0.5, float("nan"), "", "GRU", "RNN", "Sequential", [], [[]], {}]
FUZZED = ["nested", "bidirectional_merged", "normalization_given", "normalization", "tokens", "cells", "layer_norm"]


@functools.cache
def archive_of(name, folder):
    return open_archive(write(folder, FILES.get(name) or GRAPH_FILES[name]))


CHAINS = [*FUZZED, "distributed_model", "newer_activations", "activation_layers"]
CONFIGS = [container.format(case) for case in CHAINS for container in ("3.16.0/{}.keras", "2.22.0/{}.h5")]


@settings(max_examples=600)
@given(
    name=st.sampled_from(CONFIGS) | st.sampled_from([name for name in GRAPH_FILES if name.endswith(".keras")]),
    seed=st.integers(0, 2**32),
)
def test_any_value_anywhere_in_the_config(folder, name, seed):
    archive, rng = archive_of(name, folder), np.random.default_rng(seed)
    model = copy.deepcopy(archive.model)
    places = list(places_in(model))
    (holder, key), (other, other_key) = (places[index] for index in rng.integers(len(places), size=2))
    choices = [*ODD_VALUES, *[copy.deepcopy(other[other_key])] * 4]
    if rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = choices[rng.integers(len(choices))]
    with contextlib.suppress(LoadError):
        assert convert(dataclasses.replace(archive, model=model))[0].signature.output_columns > 0


def test_a_file_that_hangs_the_hdf5_library(tmp_path):
    data = bytearray(FILES[LEGACY])
    heap = data.index(b"GCOL")
    data[heap + 16 : heap + 32] = bytes(16)  # a heap object of no length, which the library never gets past
    assert "damaged" in refusal(write(tmp_path, data))
    assert read_model(write(tmp_path, FILES[LEGACY])).graph.signature.output_columns == 4


def test_loads_from_several_threads_get_their_own_files(tmp_path):
    paths = [write(tmp_path, FILES[f"3.16.0/{case}.h5"], f"{case}.h5") for case in FUZZED]
    alone = [read_model(path).graph.signature.fingerprint for path in paths]
    with ThreadPoolExecutor(4) as pool:
        assert [record.graph.signature.fingerprint for record in pool.map(read_model, paths)] == alone


def test_a_worker_that_died_is_replaced(tmp_path):
    path = write(tmp_path, FILES[ZIP])
    before = read_model(path).graph.signature.fingerprint
    process = hdf5._worker.process
    process.kill()
    process.wait()
    assert read_model(path).graph.signature.fingerprint == before


@both_containers
@pytest.mark.parametrize("way", ["external link", "soft link", "external storage", "virtual dataset"])
def test_other_files_are_not_followed(name, way, tmp_path):
    other, raw = str(tmp_path / "other.h5"), write(tmp_path, KERNEL.tobytes(), "raw.bin")
    with h5py.File(other, "w") as file:
        file["kernel"] = KERNEL

    def create(file, at):
        if way == "external link":
            file[at] = h5py.ExternalLink(other, "kernel")
        elif way == "soft link":
            file["optimizer_link"] = h5py.ExternalLink(other, "/")
            file[at] = h5py.SoftLink("/optimizer_link/kernel")
        elif way == "external storage":
            file.create_dataset(at, KERNEL.shape, KERNEL.dtype, external=[(raw, 0, KERNEL.nbytes)])
        else:
            layout = h5py.VirtualLayout(KERNEL.shape, KERNEL.dtype)
            layout[:] = h5py.VirtualSource(other, "kernel", KERNEL.shape)
            file.create_virtual_dataset(at, layout)

    assert "not followed" in refusal(write(tmp_path, with_kernel(name, create)))


@both_containers
@pytest.mark.parametrize(
    ("dataset", "reason"),
    [
        ({"data": KERNEL * np.nan}, "(Dense) cannot be loaded: Linear weight holds NaN"),
        ({"data": KERNEL.astype(np.float64) * 1e300}, "beyond float32"),
        ({"data": KERNEL.astype(np.int8)}, "unquantised"),
        ({"data": "text"}, "(Dense) has a kernel of type"),
        ({"data": KERNEL[:3]}, "shape [3, 4], where the config needs [4, 4]"),
        ({"shape": (4, 4), "dtype": "f4"}, "no stored values"),
        ({"shape": (10**6, 10**6), "dtype": "f4", "chunks": (4, 4)}, "more than a file of this size can hold"),
    ],
)
def test_bad_tensors(name, dataset, reason, tmp_path):
    data = with_kernel(name, lambda file, at: file.create_dataset(at, **dataset))
    assert reason in refusal(write(tmp_path, data))


@both_containers
def test_a_missing_tensor(name, tmp_path):
    assert "config needs ['kernel', 'bias']" in refusal(write(tmp_path, with_kernel(name, lambda file, at: None)))


def test_groups_that_hold_each_other(tmp_path):
    data = with_hdf5(ZIP, lambda file: file["layers/gru"].__setitem__("loop", file["layers"]))
    assert read_model(write(tmp_path, data)).graph.signature.output_columns == 4


@pytest.mark.parametrize("member", ["config.json", WEIGHTS])
@pytest.mark.parametrize("honest", [True, False])
def test_a_zip_bomb_is_not_inflated(member, honest, tmp_path):
    size = 40 << 20
    data = zipped(members_of(ZIP) | {member: bytes(size)}, zipfile.ZIP_DEFLATED)
    path = write(tmp_path, data if honest else data.replace(struct.pack("<I", size), struct.pack("<I", 1000)))
    tracemalloc.start()
    try:
        assert ("over the limit" if honest else "damaged") in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < size / 4
    finally:
        tracemalloc.stop()


def test_a_compression_with_unbounded_output(tmp_path):
    assert "compressed in a way" in refusal(write(tmp_path, zipped(members_of(ZIP), zipfile.ZIP_BZIP2)))


@pytest.mark.parametrize("member", ["metadata.json", "config.json", WEIGHTS])
def test_a_missing_member(member, tmp_path):
    members = members_of(ZIP)
    del members[member]
    assert f"has no {member}" in refusal(write(tmp_path, zipped(members)))


def test_deeply_nested_json(tmp_path):
    data = zipped(members_of(ZIP) | {"config.json": "[" * 200_000})
    assert "not readable JSON" in refusal(write(tmp_path, data))


def test_deeply_nested_groups(tmp_path):
    data = with_hdf5(ZIP, lambda file: file.create_group("/".join(["layers"] * 200)))
    assert "over the limit of 1024" in refusal(write(tmp_path, data))


def test_nested_models_that_are_each_called_many_times(tmp_path):
    def nest(model):
        inner = {"class_name": "Identity", "config": {"name": "inner"}}
        for _ in range(12):
            calls = [[["inner" if call else "x", max(call - 1, 0), 0, {}]] for call in range(10)]
            layers = [{"class_name": "InputLayer", "config": {"name": "x"}}, inner | {"inbound_nodes": calls}]
            ends = {"input_layers": ["x", 0, 0], "output_layers": ["inner", 9, 0]}
            inner = {"class_name": "Model", "config": {"name": "inner", "layers": layers, **ends}}
        model["config"]["layers"].append(inner)

    assert "too many for a file of this size" in refusal(write(tmp_path, with_config(ZIP, nest)))


def test_deeply_nested_models(tmp_path):
    def nest(model):
        for _ in range(100):
            model["config"] = {"layers": [json.loads(json.dumps(model))]}

    assert "nested more than 16 deep" in refusal(write(tmp_path, with_config(ZIP, nest)))
