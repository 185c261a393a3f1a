"""Runs the modules of the package `datafusion` once more, under our name and over our library.

Our library has a copy of DataFusion of its own, which refuses the objects of any other. So
`datafusion_cuda.expr` is the file `datafusion/expr.py`, with its imports of `datafusion` sent
here. The official package itself is left as it is.
"""

import builtins
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import datafusion
import datafusion.dataframe_formatter

from . import _native

OFFICIAL = "datafusion"
OFFICIAL_RELEASE = "55.0"
OURS = "datafusion_cuda"
FOLDER = Path(datafusion.__file__).parent


def redirected_import(
    name: str,
    globals: Mapping[str, object] | None = None,
    locals: Mapping[str, object] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    if level == 0 and name.partition(".")[0] == OFFICIAL:
        name = OURS + name.removeprefix(OFFICIAL)
    return builtins.__import__(name, globals, locals, fromlist, level)


BUILTINS = vars(builtins) | {"__import__": redirected_import}


class Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = BUILTINS
        super().exec_module(module)


class Finder(MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, *parts = fullname.split(".")
        if package != OURS or not parts:
            return None
        stem = FOLDER.joinpath(*parts)
        for file in (stem / "__init__.py", stem.with_suffix(".py")):
            if file.is_file():
                loader = Loader(fullname, str(file))
                return importlib.util.spec_from_file_location(fullname, file, loader=loader)
        return None


class NoSubstrait:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise NotImplementedError(f"{OURS} is built without Substrait. Use {OFFICIAL}.substrait")


def add_module(name: str, module: ModuleType) -> None:
    sys.modules[f"{OURS}.{name}"] = module
    setattr(sys.modules[OURS], name, module)


def install() -> None:
    """Makes each module of the official package importable as one of ours."""
    if not datafusion.__version__.startswith(f"{OFFICIAL_RELEASE}."):
        raise ImportError(
            f"{OURS} needs {OFFICIAL} {OFFICIAL_RELEASE}, and {datafusion.__version__} is "
            f"installed. Run `pip install '{OFFICIAL}~={OFFICIAL_RELEASE}.0'`"
        )
    loader = ExtensionFileLoader(f"{OURS}._internal", _native.__file__)
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    internal = importlib.util.module_from_spec(spec)
    loader.exec_module(internal)
    vars(internal)["substrait"] = NoSubstrait()
    add_module("_internal", internal)
    # The native code asks for this one by its official name, so both packages share it.
    add_module("dataframe_formatter", datafusion.dataframe_formatter)
    sys.meta_path.insert(0, Finder())


def define_names(namespace: dict[str, Any]) -> None:
    """Adds what the official `__init__.py` defines to our package's `namespace`."""
    ours = namespace["__doc__"]
    namespace["__builtins__"] = BUILTINS
    code = Loader(OURS, datafusion.__file__).get_code(OURS)
    assert code is not None
    exec(code, namespace)  # noqa: S102  It is an import, into our namespace.
    namespace["__doc__"] = ours
