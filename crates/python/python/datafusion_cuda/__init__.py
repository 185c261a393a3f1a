"""Apache DataFusion's Python API, with its queries on an NVIDIA GPU.

    from datafusion_cuda import SessionContext, col, functions as f

It has every name and submodule of the package `datafusion`, but for Substrait.
`SessionContext` gains the `cuda_*` methods, and `SessionConfig` the `cuda.*` settings.
"""

from typing import TYPE_CHECKING

from . import _official

_official.install()

# These extend DataFusion's classes.
from . import _process, _progress  # noqa: F401

# These replace classes of DataFusion's modules, so they come before all that import those.
from ._context import SessionConfig as SessionConfig
from ._context import SessionContext as SessionContext
from ._gpu import NoGpuWarning as NoGpuWarning
from ._handover import DeviceArray as DeviceArray
from ._handover import DeviceTable as DeviceTable
from ._handover import to_device as to_device
from ._records import CachedColumn as CachedColumn
from ._records import Device as Device
from ._records import PinnedTable as PinnedTable
from ._records import Placement as Placement

if TYPE_CHECKING:
    from datafusion import *  # type: ignore[assignment]

    # mypy goes by a name's first import, and Pyright by its last.
    from ._context import SessionConfig as SessionConfig
    from ._context import SessionContext as SessionContext
else:
    _official.define_names(globals())
    __all__ += ["CachedColumn", "Device", "DeviceArray", "DeviceTable"]
    __all__ += ["NoGpuWarning", "PinnedTable", "Placement", "to_device"]
