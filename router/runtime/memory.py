"""Tunes the garbage collector and the allocator for a process that relays many streams, for months."""

import asyncio
import ctypes
import gc
import platform

LARGE_BUFFER_BYTES = 2 * 2**20  # even a long prompt is smaller
KEPT_FREE_BYTES = 16 * 2**20
FULL_COLLECTION_INTERVAL_S = 60

# The parameters of glibc's `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def shorten_gc_pauses() -> None:
    """Keep the collector's pauses short, since each one stalls every stream. Call it once start-up is over."""
    gc.freeze()  # full collections need not walk what start-up made
    gc.set_threshold(5_000, 1, 60)  # open streams are all young objects, and a large generation of them is slow to walk


async def collect_garbage_regularly() -> None:
    """Free the reference cycles that failed requests, removed workers and reloads leave behind.

    Python starts a full collection only as the number of objects grows. Under a steady load that can take days.
    """
    while True:
        await asyncio.sleep(FULL_COLLECTION_INTERVAL_S)
        gc.collect()


def set_allocator_thresholds() -> None:
    """Make glibc reuse the memory of ordinary prompts, and give that of a large buffer back as soon as it is freed.

    Left alone, it starts with low thresholds, and so faults each long prompt's memory in again. It then raises them to
    fit the largest buffer so far, and a few huge bodies leave each thread holding tens of megabytes for good.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, LARGE_BUFFER_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, KEPT_FREE_BYTES)
