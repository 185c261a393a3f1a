"""Results that stay on the GPU, and tables of tensors."""

import ctypes
import gc

import numpy as np
import pyarrow as pa
import pytest
from datafusion_cuda import col

VECTORS = pa.array([[i, -i, 0.5] for i in range(70)], pa.list_(pa.float32(), 3))


class ArrowArray(ctypes.Structure):
    pass


ArrowArray._fields_ = [
    *(
        (name, ctypes.c_int64)
        for name in ("length", "nulls", "offset", "buffer_count", "child_count")
    ),
    ("buffers", ctypes.POINTER(ctypes.c_uint64)),
    ("children", ctypes.POINTER(ctypes.POINTER(ArrowArray))),
    *((name, ctypes.c_void_p) for name in ("dictionary", "release", "private")),
]


class ArrowDeviceArray(ctypes.Structure):
    _fields_ = (
        ("array", ArrowArray),
        ("device", ctypes.c_int64),
        ("kind", ctypes.c_int32),
        ("event", ctypes.c_void_p),
    )


@pytest.fixture
def read(ctx):
    """Copies bytes from the card, as another library would."""
    driver = ctypes.CDLL(
        "libcuda.so" if ctx.cuda_device().name == "emulated GPU" else "libcuda.so.1"
    )
    card, stream = ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(card), 0) == 0
    assert driver.cuCtxSetCurrent(card) == driver.cuStreamCreate(ctypes.byref(stream), 1) == 0

    def copy(address, size):
        target = ctypes.create_string_buffer(size)
        assert (
            driver.cuMemcpyDtoHAsync_v2(
                target, ctypes.c_uint64(address), ctypes.c_size_t(size), stream
            )
            == 0
        )
        assert driver.cuStreamSynchronize(stream) == 0
        return pa.py_buffer(target.raw)

    return copy


def downloaded(array, of, read):
    addresses, rows = array.buffers[: array.buffer_count], array.length
    buffers = [read(addresses[0], (rows + 7) // 8) if addresses[0] else None]
    children = [
        downloaded(array.children[i].contents, of.field(i).type, read)
        for i in range(array.child_count)
    ]
    if of in (pa.string(), pa.binary()):
        buffers.append(read(addresses[1], 4 * rows + 4))
        buffers.append(read(addresses[2], int(np.frombuffer(buffers[1], np.int32)[-1])))
    elif not children:
        buffers.append(read(addresses[1], (rows * of.bit_width + 7) // 8))
    return pa.Array.from_buffers(of, rows, buffers, array.nulls, children=children or None)


def test_a_column_is_a_cuda_array(ctx, read):
    frame = ctx.from_arrow(pa.table({"id": range(70), "v": VECTORS}))
    table = (
        frame.with_column("odd", col("id") % 2 == 1)
        .sort(col("id").sort(ascending=False))
        .to_device()
    )
    assert len(table) == 70
    expected = {
        "id": np.arange(70),
        "odd": np.arange(70) % 2 == 1,
        "v": np.array(VECTORS.to_pylist(), np.float32),
    }
    for name, values in expected.items():
        found = table[name].__cuda_array_interface__
        copy = np.frombuffer(read(found["data"][0], values.nbytes), found["typestr"])
        assert np.array_equal(copy.reshape(found["shape"]), values[::-1])


def test_the_table_is_an_arrow_device_array(ctx, trips, read):
    ctx.from_arrow(trips.slice(0, 70).append_column("v", VECTORS), "t")
    frame = ctx.sql(
        "SELECT *, fare > 5000 AS dear, fare * 0.5::DECIMAL(3, 1) AS half FROM t ORDER BY v[1]"
    )
    table = frame.to_device()
    schema, capsule = table.__arrow_c_device_array__()
    schema = pa.Schema._import_from_c_capsule(schema)
    del table
    pointer = ctypes.pythonapi.PyCapsule_GetPointer
    pointer.restype, pointer.argtypes = (
        ctypes.POINTER(ArrowDeviceArray),
        [ctypes.py_object, ctypes.c_char_p],
    )
    found = pointer(capsule, b"arrow_device_array").contents
    assert (found.kind, found.device, found.event) == (2, 0, None)
    assert downloaded(found.array, pa.struct(schema), read).to_pylist() == frame.to_pylist()
    assert ctx.cuda_memory_used() > 0
    del capsule
    assert ctx.cuda_memory_used() == 0


def test_tensors_make_a_table(ctx):
    rows = pa.table({"id": range(70), "v": VECTORS})
    table = ctx.from_arrow(rows).to_device()
    frame = ctx.from_device({"id": table["id"], "v": table["v"]}, "t")
    del table
    assert frame.to_pydict() == rows.to_pydict()
    assert ctx.sql("SELECT sum(v[2] * id) AS s FROM t").to_pydict() == {
        "s": [-sum(i * i for i in range(70))]
    }
    ctx.deregister_table("t")
    del frame
    gc.collect()
    assert ctx.cuda_memory_used() == 0


def test_what_is_no_tensor_says_why(ctx, trips):
    table = ctx.from_arrow(trips).to_device()
    for name, cause in [("fare", "nulls"), ("driver", "Utf8")]:
        with pytest.raises(ValueError, match=f"{name}.*{cause}"):
            table[name].__dlpack__()
    with pytest.raises(KeyError, match="zone, fare, driver"):
        table["tip"]
    with pytest.raises(ValueError, match="no tensor on a GPU"):
        ctx.from_device({"x": np.arange(3)})
    with pytest.raises(ValueError, match="has 1 rows"):
        ctx.from_device({"a": table["zone"], "b": ctx.sql("SELECT 1 AS b").to_device()["b"]})


@pytest.mark.gpu
def test_pytorch_takes_and_gives_tensors(ctx, folder, trips):
    import torch

    ctx.register_parquet("t", folder / "trips.parquet")
    total = "SELECT sum(zone) AS s FROM t"
    before = ctx.sql(total).to_pydict()
    zones = torch.from_dlpack(ctx.sql("SELECT zone FROM t").to_device()["zone"])
    assert zones.is_cuda and zones.sum().item() == before["s"][0]
    zones += 1
    assert ctx.sql(total).to_pydict() == before
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 28)
        grid = torch.arange(12.0, device="cuda").reshape(3, 4)
        frame = ctx.from_device({"turned": grid.T, "last": grid[2], "large": grid[1] > 5})
    grid.zero_()
    expected = {
        "turned": [[i, i + 4, i + 8] for i in range(4)],
        "last": [8, 9, 10, 11],
        "large": [False, False, True, True],
    }
    assert frame.to_pydict() == expected
    assert (
        torch.as_tensor(frame.to_device()["turned"], device="cuda").tolist() == expected["turned"]
    )
