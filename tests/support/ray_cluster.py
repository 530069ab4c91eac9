"""A real Ray cluster on loopback, which asks nothing of any other host."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import peers


@contextmanager
def running():
    """Two nodes of one CPU each. Yields the address, and a function that kills the second."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,  # Short, for sockets.
        pytest.MonkeyPatch.context() as patch,
    ):
        # Without this file in its home, a head node asks the clouds' metadata services where it
        # is, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        patch.setenv("HOME", home)
        patch.setenv("RAY_TMPDIR", home)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Loopback only. Read at import.
        cluster = peers.package("ray.cluster_utils").Cluster()
        try:
            for settings in {"include_dashboard": False}, {}:
                node = cluster.add_node(node_ip_address="127.0.0.1", **settings)
            yield cluster.address, lambda: cluster.remove_node(node, allow_graceful=False)
        finally:
            cluster.shutdown()
