"""glibc's allocator, tuned for tensors. With another C library these functions do nothing."""

import ctypes
import functools
import mmap
import platform

import psutil

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = 1, -1, -3, -4  # from glibc's malloc.h


@functools.cache
def keep_freed_memory() -> None:
    """glibc hands each large tensor's pages back to the kernel, and faulting them in again is a third of a step.

    So serve everything from a heap that never shrinks, and ask for huge pages on the part that it will grow into.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_MXFAST, 0)  # fast bins for small objects would stop freed tensors from merging
    size = psutil.virtual_memory().available // 2  # address space only: a page costs nothing until it is touched
    if start := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


def release_freed_memory() -> None:
    """From now on, each large tensor has a mapping of its own. Dequantized weights would fragment a heap."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 2**16)
        libc.mallopt(M_MMAP_THRESHOLD, 2**20)
        libc.malloc_trim(0)
