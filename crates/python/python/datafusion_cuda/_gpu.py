"""Finds NVRTC among pip's packages and the wheel's own kernels, and warns if there is no GPU to use."""

import functools
import glob
import importlib.metadata
import logging
import os
import threading
import warnings
from contextlib import suppress

from . import _native

NVRTC_PACKAGES = ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")


class NoGpuWarning(RuntimeWarning):
    """There is no usable GPU, so queries run on the CPU."""


def add_nvrtc() -> None:
    for package in NVRTC_PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            for file in importlib.metadata.files(package) or ():
                if file.name.startswith("libnvrtc.so."):
                    _native.add_nvrtc(str(file.locate()))


warned = threading.Lock()
missing_gpu = functools.cache(_native.missing_gpu)


def warn_once(message: str, stacklevel: int) -> None:
    if warned.acquire(blocking=False):
        warnings.warn(message, NoGpuWarning, stacklevel=stacklevel + 1)


def seems_present() -> bool:
    """To be sure, the driver would have to start, which takes 0.2 seconds if there is a card."""
    return (
        bool(glob.glob("/dev/nvidia[0-9]*") or os.path.exists("/dev/dxg"))
        and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
        and os.path.exists(os.environ.get("DATAFUSION_CUDA_NVRTC", "/"))
    )


def warn_if_missing(stacklevel: int) -> None:
    if not seems_present() and (cause := missing_gpu()):
        warn_once(f"queries run on the CPU: {cause}", stacklevel + 1)


class LateWarnings(logging.Handler):
    """Some faults show only when a query opens the card, such as a card that is too old."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            warn_once(record.getMessage(), 1)
        except NoGpuWarning:
            # Warnings are errors, and this thread has no caller to raise it to.
            self.handleError(record)


add_nvrtc()
_native.add_kernels(os.path.join(os.path.dirname(__file__), "kernels"))
logger = logging.getLogger("datafusion_cuda.no_gpu")
logger.addHandler(LateWarnings())
logger.propagate = False
