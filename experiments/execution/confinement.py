"""The environment under which a Ray that we start contacts no other machine."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # or a cluster may report that reports are off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this means loopback only
    "RAY_worker_niceness": "0",  # at Ray's own 15, any other program would starve the run
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
# Even with usage reports off, Ray asks the metadata services of three clouds where it is. No option
# stops that. Under a proxy with no host, such a request fails before it opens a socket.
_NO_HTTP = {"http_proxy": "http://", "no_proxy": "localhost"}


@contextmanager
def confined() -> Iterator[dict[str, str]]:
    """Import and start Ray in here. Gives the user's own proxy settings, for the workers."""
    own = {name: os.environ.get(name, os.environ.get(name.upper(), "")) for name in _NO_HTTP}
    with patch.dict(os.environ, _SETTINGS | _NO_HTTP):
        yield own
