"""Results that stay on the GPU, and tables of tensors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa

from . import _native
from .dataframe import DataFrame

CUDA = 2
# NumPy's letter for each of DLPack's codes.
KINDS = {0: "i", 1: "u", 2: "f", 6: "b"}


class DeviceArray:
    """A column on the GPU, which PyTorch and CuPy take without a copy. Lists make a matrix."""

    def __init__(self, native: _native.Array) -> None:
        self._held = native

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self._held.tensor()[1]

    # All work on it has ended, so it is ready on any stream.
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a column is handed over only as it is, on its own GPU")
        return self._held.dlpack()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        address, _, (code, bits), shape = self._held.tensor()
        return {
            "shape": tuple(shape),
            "typestr": f"{'<' if bits > 8 else '|'}{KINDS[code]}{bits // 8}",
            "data": (address if shape[0] else 0, False),
            "stream": None,
            "version": 3,
        }


class DeviceTable:
    """A query's result on the GPU. Each column lives as long as its last user."""

    def __init__(self, native: _native.Table) -> None:
        self._held = native

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(self._held)

    def __len__(self) -> int:
        return self._held.rows()

    def __getitem__(self, name: str) -> DeviceArray:
        if name not in self.schema.names:
            raise KeyError(f"there is no column {name!r}, but {', '.join(self.schema.names)}")
        return DeviceArray(self._held.column(name))

    def __repr__(self) -> str:
        return f"DeviceTable of {len(self)} rows\n{self.schema}"

    def __arrow_c_device_array__(
        self, requested_schema: object | None = None, **options: object
    ) -> tuple[object, object]:
        if unknown := [name for name, value in options.items() if value is not None]:
            raise NotImplementedError(f"these options are not supported: {', '.join(unknown)}")
        return self._held.__arrow_c_schema__(), self._held.arrow()


def to_device(self: DataFrame) -> DeviceTable:
    """Runs the query, and leaves its rows on the GPU."""
    if (session := vars(self).get("_session")) is None:
        raise ValueError("to_device needs a DataFrame that a SessionContext has made")
    return DeviceTable(_native.Table(session, self.df.logical_plan()))


def from_device(session: object, tensors: Mapping[str, Any]) -> DataFrame:
    for name, tensor in tensors.items():
        if not hasattr(tensor, "__dlpack__") or tensor.__dlpack_device__()[0] != CUDA:
            raise ValueError(f"{name!r} is no tensor on a GPU. Use from_pydict for other data")
    capsules = [(name, tensor.__dlpack__()) for name, tensor in tensors.items()]
    return DataFrame(_native.from_device(session, capsules))


def pass_on_session(kind: type, session_of: Callable[[Any], object]) -> None:
    """Has the DataFrames that the methods of `kind` give know their session, for `to_device`."""

    def passing(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
            result = method(self, *arguments, **keywords)
            if isinstance(result, DataFrame):
                vars(result).setdefault("_session", session_of(self))
            return result

        return call

    for name, method in inspect.getmembers(kind, inspect.isfunction):
        gives_frame = "DataFrame" in str(method.__annotations__.get("return"))
        if gives_frame and inspect.isfunction(inspect.getattr_static(kind, name)):
            setattr(kind, name, passing(method))


setattr(DataFrame, "to_device", to_device)  # noqa: B010
pass_on_session(DataFrame, lambda frame: vars(frame).get("_session"))
