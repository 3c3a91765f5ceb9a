"""`earmark cache`."""

from earmark.cache import CacheUsage, clear_entries, measure_usage


def cache_show() -> CacheUsage:
    """Return the cache's location and size."""
    return measure_usage()


def cache_clear() -> CacheUsage:
    """Empty the cache, and return its remaining size. Every entry can be recomputed."""
    clear_entries()
    return measure_usage()
