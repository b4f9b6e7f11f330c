"""Makes the next call a cold one."""

import gc
from functools import _lru_cache_wrapper

import meshwright as mw

_CACHES = [c for c in gc.get_objects() if type(c) is _lru_cache_wrapper and c.__module__.startswith(mw.__name__)]


def clear_caches():
    for cache in _CACHES:
        cache.cache_clear()
