"""Matrix products: cuBLAS, or our own kernel where that cannot be used."""

import weakref
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from rnnserve.backends.cuda.device import FLOAT, Device, Pointer, ceil_div
from rnnserve.backends.cuda.source import kernel_source
from rnnserve.model.tensors import Array


class Matrix:
    """A weight [outputs, inputs] on the device."""

    def __init__(self, device: Device, weight: Array) -> None:
        self.outputs, self.inputs = weight.shape
        self.pointer = device.upload(weight)


class Product(Protocol):
    name: str

    def __call__(self, x: Pointer, x_stride: int, weight: Matrix, y: Pointer, rows: int, add: bool = False) -> None:
        """y [rows, outputs] = x [rows, inputs] @ weight.T, plus y itself if `add`. x's rows are `x_stride` apart."""
        ...


class CublasProduct:
    name = "cublas"

    def __init__(self, device: Device) -> None:
        self._cublas = device.cupy.cuda.cublas
        # A handle of our own: CuPy's are made for each thread on first use, which would be during a request.
        # A new handle computes in true float32, not TF32.
        self._handle = self._cublas.create()
        weakref.finalize(self, _destroy, self._cublas, self._handle).atexit = False
        self._factors = np.array([0, 1], np.float32)
        self._zero, self._one = self._factors.ctypes.data, self._factors.ctypes.data + FLOAT

    def __call__(self, x: Pointer, x_stride: int, weight: Matrix, y: Pointer, rows: int, add: bool = False) -> None:
        # cuBLAS is column-major, so it sees each of our matrices transposed. CuPy gives it the current stream.
        cublas = self._cublas
        cublas.sgemm(
            self._handle,
            *(cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N),
            *(weight.outputs, rows, weight.inputs),
            *(self._one, weight.pointer.ptr, weight.inputs, x.ptr, x_stride),
            *(self._one if add else self._zero, y.ptr, weight.outputs),
        )


def _destroy(cublas: Any, handle: int) -> None:
    with suppress(RuntimeError):  # a poisoned context refuses even this
        cublas.destroy(handle)


class GeneralProduct:
    name = "general"

    _THREADS, _TILE, _DEPTH = 256, 64, 16  # as in product.cu

    def __init__(self, device: Device) -> None:
        self._kernel = device.compile(kernel_source("product.cu"), "product")

    def __call__(self, x: Pointer, x_stride: int, weight: Matrix, y: Pointer, rows: int, add: bool = False) -> None:
        sizes = map(np.int32, (rows, weight.outputs, weight.inputs, add))
        self._kernel(
            (ceil_div(rows, self._TILE), ceil_div(weight.outputs, self._TILE)),
            (self._THREADS,),
            (x, np.int32(x_stride), weight.pointer, y, *sizes),
            shared_mem=2 * self._DEPTH * (self._TILE + 1) * FLOAT,
        )
