"""What the `cuda_*` methods return."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PinnedTable:
    """A table that has a copy in GPU memory."""

    name: str
    rows: int
    bytes: int
    columns: list[str]
    skipped_columns: list[str]
    """Those of a type that the GPU does not hold."""
    notices_changes: bool = True
    """Whether a change from outside the context drops the pin."""


@dataclass(frozen=True)
class CachedColumn:
    """What the cache holds of one column."""

    source: str
    """The file's URL, or "memory"."""
    column: str
    rows: int
    bytes: int
    tier: str
    """Where the rows lie: "device" or "host"."""


@dataclass(frozen=True)
class Placement:
    """Where one operator of a query runs, and why."""

    operator: str
    detail: str
    on_device: bool
    reason: str
    cpu_expressions: list[str]
    """What DataFusion computes for it, although it runs on the GPU."""


@dataclass(frozen=True)
class Device:
    """A context's card."""

    device: int
    name: str
    total_bytes: int
    used_bytes: int
    """What the context holds beside the cache."""
    free_bytes: int
    """What it could still have."""
    process_bytes: int
    """What all contexts of the process have taken of the card for data, with the cache."""
