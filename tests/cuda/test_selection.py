"""Which kernels serve: the best that fit the GPU and pass the self-check on it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import cupy
import numpy as np
import pytest

from rnnserve.backends import open_backend
from rnnserve.backends.cuda import open_cuda_backend, why_unusable
from rnnserve.backends.cuda.channel import Channel
from rnnserve.backends.cuda.device import cache_folder
from rnnserve.errors import LoadError
from rnnserve.formats.builder import chain
from rnnserve.model.layers import Direction, Recurrent
from rnnserve.model.pieces import pieces
from tests.cuda.emulator.gpu import LOCAL_BYTES, MAX_SHARED_BYTES
from tests.cuda.variants import RAGGED
from tests.support.chains import CELLS, CHAINS, assert_matches_reference, random_work, recurrent
from tests.support.server import wait_for

WRONG_BLOCK = ("block.cu", "unit.u[gate] += sums[gate]", "unit.u[gate] += 1.01f * sums[gate]")
WRONG_GRID = ("grid.cu", "row == lane ? sums[gate]", "row == 0 ? sums[gate]")  # right for a batch of one
WRONG_GATES = ("gates.cu", "rows[rank], step, reverse", "rows[rank], 0, reverse")  # right for one step
WRONG_TEAM = ("team.cu", "onwards = reverse ? -1 : 1", "onwards = 0")
WRONG_TILE = ("tile.cu", "const int shortest = rows[first + live - 1].length", "const int shortest = 1")
WRONG_SPLIT = ("small_products.cu", "y[0] = low,", "y[0] = high,")


@pytest.fixture
def graph(rng):
    return chain([recurrent(rng, "gru", 5, 37)])


def assert_served_by(kernels, rng, graph):
    backend = open_cuda_backend(graph, 0)
    assert backend.kernels == kernels
    assert_matches_reference(backend, graph, *random_work(rng, graph, RAGGED))


def dropped(caplog):
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert all(message.startswith("SELF-CHECK FAILED on cuda:0: the ") for message in warnings)
    return [message.split()[5] for message in warnings]


def on_compiling(gpu, monkeypatch, action):
    """Calls `action` with each kernel as it is found in its module."""

    def get_function(*arguments, get=gpu.moduleGetFunction):
        action(gpu.held["function"][handle := get(*arguments)])
        return handle

    monkeypatch.setattr(gpu, "moduleGetFunction", get_function)


def test_sound_kernels_are_kept(emulated, rng, graph, caplog):
    assert_served_by("block", rng, graph)
    assert dropped(caplog) == []


@pytest.mark.parametrize(
    ("edits", "names", "kernels"),
    [
        ([WRONG_BLOCK, WRONG_TEAM], ["block", "team"], "grid"),
        ([WRONG_BLOCK, WRONG_GRID], ["block", "grid"], "team of 1"),
        ([WRONG_BLOCK, WRONG_GRID, WRONG_TEAM, WRONG_TILE], ["block", "grid", "team", "tile"], "cublas"),
        ([WRONG_SPLIT], ["split"], "block"),
        ([WRONG_GATES], ["cublas", "general"], "block"),
    ],
)
def test_a_wrong_kernel_is_dropped_and_the_next_serves(
    emulated, edit_kernel, rng, graph, caplog, edits, names, kernels
):
    for edit in edits:
        edit_kernel(*edit)
    assert_served_by(kernels, rng, graph)
    assert dropped(caplog) == names
    assert "for a gru of 37 units will not be used: its outputs are off by" in caplog.text


def test_a_kernel_that_loses_only_the_final_state_is_dropped(emulated, edit_kernel, rng, graph, caplog):
    edit_kernel("block.cu", "store_state(vectors, length,", "store_state(vectors, 0,")
    assert_served_by("team of 1", rng, graph)
    assert "its states are off by" in caplog.text


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("tile", ("tile.cu", "(first_row / tile_height * squares + slice", "(slice")),
        ("tile", ("tile.cu", "(first_row / tile_height * squares", "(first_row / tile_height % 3 * squares")),
        ("tile", ("tile.cu", "first += gridDim.x / team_blocks * tile_rows", "first += row_count")),
        ("block", ("block.cu", "__syncthreads();  // the vectors are free", "")),
        ("team", ("team.cu", "__syncthreads();  // the vectors are free", "")),
    ],
    ids=["over 8 rows", "over 24 rows", "a second tile", "a block's second row", "a team's second row"],
)
def test_a_fault_that_only_a_large_batch_would_show_is_found(emulated, edit_kernel, rng, graph, caplog, name, edit):
    emulated.hardware.multiprocessors = 64  # more than the check has rows, as on a real GPU
    emulated.hardware.shared_bytes = 227 << 10  # for tiles of 32 rows
    edit_kernel(*edit)
    backend = open_cuda_backend(graph, 0)
    assert dropped(caplog) == [name]
    assert_matches_reference(backend, graph, *random_work(rng, graph, RAGGED))


@pytest.mark.parametrize("unordered", [False, True])
def test_overlapped_copies_are_used_only_if_they_are_right(emulated, rng, graph, caplog, monkeypatch, unordered):
    if unordered:
        monkeypatch.setattr(Channel, "follow", lambda *_: None)
    monkeypatch.setattr("rnnserve.backends.cuda.backend.OVERLAP_BYTES", 100)
    backend = open_cuda_backend(graph, 0)
    assert dropped(caplog) == (["overlapped"] if unordered else [])
    backend.full_rows = 3
    for backend.max_steps in (1000, 5):
        emulated.log.clear()
        assert_matches_reference(backend, graph, *random_work(rng, graph, RAGGED))
        events = [name for name in emulated.log if name in ("copy in", "wait")]
        assert (("copy in", "copy in") in pairwise(events)) == (not unordered)


def test_pieces_that_are_wrong_without_any_overlap_are_an_error(emulated, graph, monkeypatch):
    def misplaced(*arguments, **options):
        return (piece._replace(first_output=0) for piece in pieces(*arguments, **options))

    monkeypatch.setattr("rnnserve.backends.cuda.backend.pieces", misplaced)
    with pytest.raises(LoadError, match="failed its self-check on cuda:0: its outputs are off"):
        open_cuda_backend(graph, 0)


def test_no_sound_kernel_is_an_error(emulated, edit_kernel, graph):
    for edit in (WRONG_BLOCK, WRONG_GRID, WRONG_GATES, WRONG_TEAM):
        edit_kernel(*edit)
    with pytest.raises(LoadError, match=r"no kernel for a gru of 37 units works on cuda:0.*--device cpu"):
        open_backend(graph, "cuda")


def test_a_wrong_layer_that_is_not_recurrent_is_an_error(emulated, edit_kernel, rng):
    edit_kernel("operations.cu", "(long long)to.position * width", "0")
    with pytest.raises(LoadError, match=r"failed its self-check on cuda:0.*--device cpu"):
        open_backend(chain(CHAINS["positional_alone"](rng)), "cuda")


@pytest.mark.parametrize("kind", ["gru", "rnn_tanh"])
def test_weights_that_magnify_rounding_drop_nothing(emulated, rng, caplog, kind):
    cell = CELLS[kind](rng, 5, 37)
    cell = replace(cell, hidden_weight=100 * cell.hidden_weight)
    assert open_cuda_backend(chain([Recurrent(directions=(Direction(cell=cell),))]), 0).kernels.startswith("block")
    assert dropped(caplog) == []


def test_without_cublas(emulated, rng, graph, caplog, monkeypatch):
    def missing():
        raise ImportError("libcublas.so.13: cannot open shared object file")

    monkeypatch.setattr(cupy.cuda.cublas, "create", missing)
    assert_served_by("block", rng, graph)
    assert dropped(caplog) == ["cublas"]


def test_a_cublas_as_coarse_as_tf32_is_dropped(emulated, rng, graph, caplog):
    sgemm, coarse_one = cupy.cuda.cublas.sgemm, np.array([1 + 2**-12], np.float32)
    cupy.cuda.cublas.sgemm = lambda *each: sgemm(*each[:6], coarse_one.ctypes.data, *each[7:])
    assert_served_by("block", rng, graph)
    assert dropped(caplog) == ["cublas"]


def test_a_kernel_that_does_not_compile(emulated, rng, graph, caplog, monkeypatch):
    def refuse(kernel):
        if kernel.name in ("block_recurrence", "team_recurrence", "add_positions"):
            raise cupy.cuda.compiler.CompileException("block.cu(1): error:\n  no", "", "block.cu", ())

    on_compiling(emulated, monkeypatch, refuse)
    assert_served_by("grid", rng, graph)
    assert "will not be used: block.cu(1): error: no" in caplog.text
    with pytest.raises(LoadError, match="cuda:0 cannot run the model"):
        open_cuda_backend(chain(CHAINS["positional_alone"](rng)), 0)


def test_a_compiler_that_spills_gets_fewer_weights_in_registers(emulated, rng, monkeypatch):
    made = []

    def spill_once(kernel):
        if kernel.name == "block_recurrence" and kernel not in made:
            kernel.attributes[LOCAL_BYTES] = 0 if made else 8
            made.append(kernel)

    on_compiling(emulated, monkeypatch, spill_once)
    assert_served_by("block", rng, chain([recurrent(rng, "gru", 5, 128)]))
    assert len(made) == 2
    assert made[1].attributes[MAX_SHARED_BYTES] == 4096 + 2 * 3 * 256 * 16  # two quads of three gates a thread


@pytest.mark.parametrize("change", [{"cooperative": False}, {"blocks_per_multiprocessor": 0}, {"multiprocessors": 1}])
def test_a_gpu_that_cannot_hold_the_grid(emulated, rng, caplog, change):
    vars(emulated.hardware).update(change)
    graph = chain([recurrent(rng, "gru", 5, 160)])
    backend = open_cuda_backend(graph, 0)
    assert backend.kernels in ("cublas", "team of 1")
    assert_matches_reference(backend, graph, *random_work(rng, graph, RAGGED))
    assert dropped(caplog) == []


def timed_like_a_gpu(hardware):
    """A team is quick for each sequence, and a tile takes many at once. Tensor cores repay their split at length."""
    hardware.seconds = {
        "block_recurrence": lambda *arguments: 3e-5 * arguments[8],
        "team_recurrence": lambda *arguments: 2e-5 * arguments[8],
        "tile_recurrence": lambda *arguments: 3e-4 + 1e-7 * arguments[8],
        "gates": lambda *_: 1e-3,
        "sgemm": lambda outputs, steps, inputs: 1e-5 + 1e-7 * steps,
        "gemmEx": lambda outputs, steps, inputs: 5e-5 + 1e-8 * steps,
    }


@pytest.mark.parametrize(
    ("lengths", "kernels"),
    [
        ([3] * 4, {"team_recurrence", "thin_product"}),
        ([2] * 40, {"tile_recurrence", "sgemm"}),
        ([1030], {"team_recurrence", "split_rows", "gemmEx"}),
    ],
)
def test_the_times_at_load_choose_for_each_batch(emulated, rng, graph, lengths, kernels):
    timed_like_a_gpu(emulated.hardware)
    backend = open_cuda_backend(graph, 0)
    assert backend.kernels == "team of 1, tile of 1 at 32 sequences"
    backend.small_steps = 20
    emulated.calls.clear()
    assert_matches_reference(backend, graph, *random_work(rng, graph, lengths))
    assert {name for name in emulated.calls if "copy" not in name and "states" not in name} - {"pin"} == kernels


def test_times_are_kept_beside_the_kernels(emulated, graph):
    timed_like_a_gpu(emulated.hardware)
    first = open_cuda_backend(graph, 0)
    emulated.hardware.seconds = {}
    again = open_cuda_backend(graph, 0)
    assert (again.kernels, again.speed) == (first.kernels, first.speed)
    for path in cache_folder().iterdir():
        path.write_text(path.read_text()[:-2])
    assert open_cuda_backend(graph, 0).kernels == "block"
    timed_like_a_gpu(emulated.hardware)
    emulated.hardware.multiprocessors = 5  # another GPU
    cupy.clear_memo()
    assert open_cuda_backend(graph, 0).kernels == first.kernels


@pytest.mark.parametrize(("seconds", "device", "words"), [(1e3, "cpu", "the CPU"), (1e-12, "cuda:0", "cuda:0")])
def test_auto_runs_a_model_where_it_is_faster(emulated, graph, caplog, monkeypatch, seconds, device, words):
    monkeypatch.setattr("tests.cuda.emulator.streams.LAUNCH_SECONDS", seconds)
    caplog.set_level("INFO")
    assert open_backend(graph, "auto").device == device
    assert f"runs on {words}, where it is" in caplog.text
    assert open_backend(graph, "cuda").device == "cuda:0"


def test_a_gpu_without_tensor_cores_compiles_nothing_for_them(emulated, graph):
    emulated.hardware.compute_capability = 70
    open_cuda_backend(graph, 0)
    assert emulated.calls["team_recurrence"] and not (emulated.calls["tile_recurrence"] or emulated.calls["gemmEx"])


@pytest.mark.parametrize(
    ("capability", "nvrtc", "works"), [(70, 13, False), (61, 13, False), (70, 12, True), (75, 13, True)]
)
def test_a_gpu_older_than_turing_needs_cuda_12(emulated, monkeypatch, capability, nvrtc, works):
    emulated.hardware.compute_capability = capability
    monkeypatch.setattr(emulated, "getVersion", lambda: (nvrtc, 0))
    reason = why_unusable(0)
    if works:
        assert reason is None
    else:
        assert f"older than Turing (compute capability {capability / 10})" in reason
        assert reason.endswith("pip install 'rnnserve[cuda12]'")


def test_device_names(emulated, rng, graph):
    second = open_backend(graph, "cuda:1")
    assert second.device == "cuda:1"
    with ThreadPoolExecutor(1) as thread:
        thread.submit(assert_matches_reference, second, graph, *random_work(rng, graph, RAGGED)).result()
    del second
    wait_for(lambda: ("rnnserve-cuda-free", 1) in emulated.freed_on)
    assert emulated.contexts == {device for _, device in emulated.freed_on} == {1}
    assert open_backend(graph, "cuda").device == "cuda:0"
    with pytest.raises(LoadError, match="there is no GPU 2; CUDA sees 2"):
        open_backend(graph, "cuda:2")


def test_auto_passes_over_a_gpu_that_cannot_compile(emulated, graph, caplog, monkeypatch):
    def refuse(kernel):
        raise RuntimeError("Failure finding libnvrtc.so")

    on_compiling(emulated, monkeypatch, refuse)
    caplog.set_level("INFO")
    assert open_backend(graph, "auto").device == "cpu"
    assert "could not compile and run a test kernel (Failure finding libnvrtc.so)" in caplog.text
