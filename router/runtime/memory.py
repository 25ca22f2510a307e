"""Tunes the garbage collector and the allocator for a process that relays many streams, for months."""

import ctypes
import gc
import platform

LARGE_BUFFER_BYTES = 2**20  # an agent's usual prompt is smaller

# The parameters of glibc's `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def shorten_gc_pauses() -> None:
    """Keep the collector's pauses short, since each one stalls every stream. Call it once start-up is over."""
    gc.freeze()  # full collections need not walk what start-up made
    gc.set_threshold(5_000, 1, 60)  # open streams are all young objects, and a large generation of them is slow to walk


def release_large_buffers_when_freed() -> None:
    """Make glibc give a large buffer back to the system as soon as it is freed.

    Left alone, it raises these two thresholds to fit the largest buffer so far. A few huge bodies would then leave each
    thread holding tens of megabytes for good.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, LARGE_BUFFER_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * LARGE_BUFFER_BYTES)
