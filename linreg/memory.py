"""Refuse a job that cannot fit, before it allocates."""

from linreg.backends import Backend

UNCHECKED = 2**27
"""Asking the device for its free memory is not worth it below this many bytes."""


def require(backend: Backend, needed: int, purpose: str, way_out: str) -> None:
    if needed > UNCHECKED and needed > (free := backend.free_memory()):
        raise MemoryError(
            f"{purpose} needs about {needed:,} bytes ({needed / 1e9:.1f} GB), and {backend.name} "
            f"has {free:,} bytes ({free / 1e9:.1f} GB) free. {way_out}"
        )
