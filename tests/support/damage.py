"""Bad model files: making them, and what must happen when one is loaded."""

import tracemalloc
from contextlib import contextmanager

import pytest
from hypothesis import strategies as st

from rnnserve.errors import LoadError
from tests.support.records import read_model

# Each is (where, how many bytes go, what comes in their place). The long runs make huge lengths.
EDITS = st.lists(
    st.tuples(
        st.integers(0, 1 << 16),
        st.sampled_from([None, None, 0, 1, 9]),
        st.binary(min_size=1, max_size=2)
        | st.sampled_from([b"\0", b"\1", b"9", b"-", b"[", b"999999999", b"\xfd" + b"\x7f" * 8])
        | st.sampled_from([b"\xdd\x7f\xff\xff\xff", b"\xc6\x7f\xff\xff\xff", b"\x9b" + b"\x0f" * 8]),
    ),
    min_size=1,
    max_size=3,
)


def edited(data, edits):
    for at, removed, inserted in edits:
        at %= len(data)
        data = data[:at] + inserted + data[at + (len(inserted) if removed is None else removed) :]
    return data


@contextmanager
def memory_under(mebibytes):
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < mebibytes << 20


def _checked(error, name):
    assert name in str(error)
    assert error.__cause__ is None, error  # the reader's own refusal, not a stray exception that the loader caught
    return str(error).rpartition(f"{name}: ")[2]


def refusal(path):
    """The cause that is given for refusing a weights file, which is loaded through its manifest if it has one."""
    with pytest.raises(LoadError) as caught:
        read_model(path)
    return _checked(caught.value, path.name)


def loaded_or_refused(path):
    """The model's chain, or None."""
    try:
        return read_model(path).graph
    except LoadError as error:
        _checked(error, path.name if "The layers are" not in str(error) else "model.toml")
        return None
