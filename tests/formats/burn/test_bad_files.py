import gzip
import json
import struct

import cbor2
import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnserve.formats import detect
from rnnserve.formats.burn import recorder
from tests.formats.burn.cases import CASES, FIXTURES, write_manifest
from tests.support.damage import EDITS, edited, loaded_or_refused, memory_under, refusal
from tests.support.records import read_model
from tests.support.server import run_cli

# Each container, and each way of laying out a tensor
CONTAINERS = [
    "0.13/gru-f16.mpk",
    "0.13/gru-f16.bin",
    "0.13/gru.json",
    "0.16/cfc_wired.mpk",
    "0.16/cfc_wired.bin",
    "0.16/cfc.mpk.gz",
    "0.19/gru.bpk",
    "0.21/gru.json",
    "0.21/gru.json.gz",
    "0.21/gru.bin.gz",
    "0.21/nested.bin",
    "0.21/lstm_configured.mpk",
    "0.21/gru.safetensors",
    "0.16/ltc_mixed.bin",
    "0.21/heads.bin",
    "0.22/nested.bpk",
]
WEIGHT = "new_gate.hidden_transform.weight"
MPK_START = (FIXTURES / "0.21/gru.mpk").read_bytes().partition(b"\xa4item")[0] + b"\xa4item"
MPK_END = b"\xa2_b\x90"
JSON_START = (FIXTURES / "0.21/gru.json").read_bytes().partition(b'"item"')[0] + b'"item":'

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 300) | st.sampled_from([1 << 40, 0.5, "", "F16", "I32", b"\0" * 4]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["id", "param", "shape"]), inner),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has imported each reader's library, so that no memory limit counts an import."""
    folder = tmp_path_factory.mktemp("damaged")
    for name in CONTAINERS:
        read_model(CASES[name].install(folder / name))
    detect.reader_for(FIXTURES / "make.sh")
    return folder


def write(folder, data, name="net.mpk"):
    (folder / name).write_bytes(data)
    return folder / name


def in_place_of(name, folder, data):
    """Beside the manifest of that case."""
    return write(folder / name, data, CASES[name].path.name)


def with_tensor(**fields):
    envelope = msgpack.unpackb((FIXTURES / "0.21/gru.mpk").read_bytes())
    envelope["item"]["new_gate"]["hidden_transform"]["weight"]["param"] |= fields
    return msgpack.packb(envelope)


def burnpack(index, section=b""):
    head = b"NRUB" + struct.pack("<HI", 1, len(index)) + index
    return head + bytes(-len(head) % 256) + section


def burnpack_parts():
    data = (FIXTURES / "0.22/gru.bpk").read_bytes()
    end = 10 + int.from_bytes(data[6:10], "little")
    return cbor2.loads(data[10:end]), data[end + -end % 256 :]


def replace_somewhere(tree, choices, value):
    """Goes down one level for each of `choices`, as far as it can."""
    key = list(tree if isinstance(tree, dict) else range(len(tree)))[choices[0] % len(tree)]
    if len(choices) > 1 and isinstance(tree[key], dict | list) and tree[key]:
        replace_somewhere(tree[key], choices[1:], value)
    else:
        tree[key] = value


@pytest.mark.parametrize("name", CONTAINERS)
@settings(max_examples=25)
@given(at=st.integers(0, 1 << 16), from_end=st.booleans())
def test_a_cut_file_is_refused(name, folder, at, from_end):
    data = CASES[name].path.read_bytes()
    if name.endswith(".bin"):  # a struct may end in any number of constants, which hold nothing
        data = data[: len(data.rstrip(b"\0"))]
    at %= len(data)
    assert refusal(in_place_of(name, folder, data[: len(data) - 1 - at if from_end else at]))


@pytest.mark.parametrize("name", CONTAINERS)
@settings(max_examples=25)
@given(edits=EDITS)
def test_a_corrupt_file_loads_or_is_refused(name, folder, edits):
    data = edited(CASES[name].path.read_bytes(), edits)
    with memory_under(8):
        loaded_or_refused(in_place_of(name, folder, data))
        loaded_or_refused(write(folder, data))  # with no manifest, so that its modules are surveyed


@pytest.mark.parametrize(
    "name",
    ["0.13/gru-f16.mpk", "0.16/cfc_wired.mpk", "0.21/lstm_configured.mpk", "0.16/ltc_mixed.mpk", "0.16/heads.mpk"],
)
@settings(max_examples=50)
@given(choices=st.lists(st.integers(0, 50), min_size=1, max_size=8), value=VALUES)
def test_any_value_anywhere_in_a_record(name, folder, choices, value):
    envelope = msgpack.unpackb(CASES[name].path.read_bytes())
    replace_somewhere(envelope["item"], choices, value)
    loaded_or_refused(write(folder, msgpack.packb(envelope)))


@given(choices=st.lists(st.integers(0, 50), min_size=1, max_size=4), value=VALUES)
def test_any_value_anywhere_in_a_burnpack_index(folder, choices, value):
    index, section = burnpack_parts()
    replace_somewhere(index, choices, value)
    loaded_or_refused(write(folder, burnpack(cbor2.dumps(index), section)))


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_file_must_end_where_its_record_does(name, folder):
    assert "damaged" in refusal(in_place_of(name, folder, CASES[name].path.read_bytes() + b"more"))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1353\n", "git lfs pull"),
        (gzip.compress(b"some text"), "not a Burn record"),
        (with_tensor(dtype={"QFloat": {"value": "Q8S"}}), f"{WEIGHT} is quantised"),
        (with_tensor(dtype="I32"), f"{WEIGHT} does not hold floats"),
        (with_tensor(dtype="F8"), f"{WEIGHT} has an unknown type"),
        (with_tensor(bytes=np.full(9, np.nan, "<f4").tobytes()), "holds NaN"),
        (with_tensor(bytes=np.full(9, 1e300).tobytes(), dtype="F64"), "beyond float32"),
        (with_tensor(shape=[1, 9]), f"{WEIGHT} has shape [1, 9]; expected [3, 3]"),
        (with_tensor(shape=[1 << 20, 1 << 20]), "but holds 36"),
        (with_tensor().replace(b"0.21.0", b"0.12.1"), "load it in Burn 0.13 or later"),
        (MPK_START + b"\xdd\x7f\xff\xff\xff", "larger than the file"),
        (MPK_START + b"\xc6\x7f\xff\xff\xff", "larger than the file"),
        (MPK_START + b"\x91" * 100 + b"\xc0" + MPK_END, "more than 64 levels"),
        (MPK_START + b"\x91" * 100_000 + b"\xc0" + MPK_END, "more than 64 levels"),
        (JSON_START + b"[" * 100 + b"]" * 100 + b"}", "more than 64 levels"),
        (JSON_START + b"[" * 50_000 + b"]" * 50_000 + b"}", "too deeply nested"),
        (JSON_START + b"[" + b"{}," * 300_000 + b"{}]}", "over 200000 fields"),
        (b"NRUB" + struct.pack("<HI", 2, 0), "upgrade rnnserve"),
        (b"NRUB" + struct.pack("<HI", 1, 1 << 31), "larger than the file"),
        (burnpack(bytes(3 << 20)), "over the limit"),
        (burnpack(b"\x81" * 100_000 + b"\0"), "too deeply nested"),
        (burnpack(b"\x9b" + b"\x0f" * 8), "not valid CBOR"),
        (burnpack(cbor2.dumps({"tensors": {}, "scalars": 1 << 100})), "not the plain CBOR"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(data, cause, folder):
    path = write(folder, data, "net.mpk.gz")
    with memory_under(16):
        assert cause in refusal(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors[WEIGHT].update(dtype={"QFloat": {}}), "is quantised"),
        (lambda tensors: tensors[WEIGHT].update(data_offsets=[0, 36]), "overlaps"),
        (lambda tensors: tensors[WEIGHT].update(data_offsets=[1 << 40, 1 << 41]), "cut short"),
        (lambda tensors: tensors.update({"a." * 100 + "b": tensors.pop(WEIGHT)}), "more than 64 levels"),
        (lambda tensors: tensors.update({"update_gate": tensors.pop(WEIGHT)}), "both a tensor and a module"),
    ],
)
def test_a_bad_burnpack_index(change, cause, tmp_path):
    index, section = burnpack_parts()
    change(index["tensors"])
    assert cause in refusal(write(tmp_path, burnpack(cbor2.dumps(index), section)))


@pytest.mark.parametrize("name", ["0.19/gru.bpk", "0.22/gru.bpk"])
def test_a_burnpack_is_never_read_from_the_other_releases_offset(name, tmp_path):
    data = CASES[name].path.read_bytes()
    padding = -(10 + int.from_bytes(data[6:10], "little")) % 256
    assert "damaged" in refusal(write(tmp_path, data + bytes(padding) if "0.19" in name else data[:-padding]))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"\x02\x02\x03\x01", b"\x02\x02\x03\x0e", "is quantised"),  # rank, shape and type
        (b"\x02\x02\x03\x01", b"\x02\x03\x03\x01", "takes 36 bytes of F32, but holds 24"),
        (b"\x02\x02\x03\x01", b"\xfd" + b"\x7f" * 8, "damaged"),
    ],
)
def test_a_bad_tensor_in_a_bin(old, new, cause, folder):
    data = (FIXTURES / "0.21/gru.bin").read_bytes().replace(old, new, 1)
    with memory_under(8):
        assert cause in refusal(in_place_of("0.21/gru.bin.gz", folder, data))


@pytest.mark.parametrize("name", ["0.13/gru-f16.bin", "0.21/nested.bin"])
def test_a_length_in_a_bin_that_is_larger_than_the_file(name, folder):
    data = CASES[name].path.read_bytes()
    at = data.rindex(b"Settings") + len(b"Settings")
    at = len(data) - len(data[at:].lstrip(b"\0"))
    at += 1 + data[at]  # past the first tensor's id
    with memory_under(8):
        assert "larger than the file" in refusal(in_place_of(name, folder, data[:at] + b"\xfc\0\0\0\x7f" + data[at:]))


@pytest.mark.parametrize("start", [MPK_START, JSON_START, (FIXTURES / "0.21/gru.bin").read_bytes()])
def test_a_gzip_bomb_is_not_inflated(start, folder):
    path = write(folder, gzip.compress(start + bytes(32 << 20)))
    with memory_under(16):
        assert "unpack it first" in refusal(path)


def test_a_long_list_costs_no_more_than_its_pointers(folder):
    count = 1 << 17
    path = write(folder, MPK_START + b"\xdd" + count.to_bytes(4, "big") + b"\x80" + b"\xc0" * (count - 1) + MPK_END)
    with memory_under(4):
        assert "holds no tensors" in refusal(path)


@pytest.mark.parametrize("name", ["0.13/gru.mpk", "0.21/gru.json"])
@pytest.mark.parametrize("limit", ["MAX_FIELDS", "MAX_LISTED_NUMBERS"])
def test_fields_and_numbers_are_counted(name, limit, monkeypatch):
    monkeypatch.setattr(recorder, limit, 50)
    assert "over 50" in refusal(FIXTURES / name)


def test_a_bare_tensor_is_no_model(tmp_path):
    envelope = json.loads((FIXTURES / "0.21/gru.json").read_text())
    envelope["item"] = envelope["item"]["new_gate"]["input_transform"]["bias"]["param"]
    assert "one bare tensor, of shape [3]" in refusal(write(tmp_path, json.dumps(envelope).encode()))
    header = (FIXTURES / "0.21/positional.bin").read_bytes().rstrip(b"\0")
    assert "one bare tensor, of shape [3]" in refusal(write(tmp_path, header + b"\x0c" + bytes(12) + b"\1\3\1"))


def test_a_server_does_not_start_and_says_why(tmp_path):
    path = write(tmp_path, (FIXTURES / "0.21/gru.bin").read_bytes()[:300], "net.bin")
    done = run_cli("serve", write_manifest(tmp_path, path, [{"type": "gru"}]), "--port", 0)
    assert done.returncode != 0 and "Traceback" not in done.stderr
    assert "net.bin" in done.stderr and "cut short" in done.stderr
