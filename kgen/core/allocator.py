"""Tuning of glibc's malloc for tensor workloads. It does nothing on other C libraries."""


def _call_glibc(function: str, *arguments: int) -> None:
    import ctypes
    import platform

    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None)[function](*arguments)


def _tune_malloc(trim_bytes: int, mmap_bytes: int) -> None:
    trim_threshold, mmap_threshold = -1, -3
    _call_glibc("mallopt", trim_threshold, trim_bytes)
    _call_glibc("mallopt", mmap_threshold, mmap_bytes)


def trim_heap() -> None:
    """Return to the system the freed memory that glibc retains between blocks still in use."""
    _call_glibc("malloc_trim", 0)


def reuse_freed_memory() -> None:
    """Retain freed memory, so that each new tensor does not page-fault fresh memory."""
    _tune_malloc(256 << 20, 32 << 20)


def return_freed_memory() -> None:
    """Release memory eagerly. This is slower, but prevents heap growth from fragmentation."""
    _tune_malloc(0, 1 << 20)
    trim_heap()
