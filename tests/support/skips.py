"""The last line of a test run: what was skipped, and how to run it."""

import ctypes
import re
import sys
from collections import Counter

import pytest

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="this is not how Windows does it")
limits_memory = pytest.mark.skipif(
    sys.platform == "win32" and hasattr(ctypes.CDLL("ntdll"), "wine_get_version"),
    reason="Wine accepts a limit on memory, and does not enforce it",
)

# The first pattern that a skip's reason matches says what the test lacks, and how to get that.
WANTS = (
    (r"needs a real GPU", "need an NVIDIA GPU"),
    (r"the package \S+ is missing", 'need a package (pip install ".[test]")'),
    (r"WebGPU driver", "need a Vulkan driver (apt install mesa-vulkan-drivers)"),
    (r"chromium\S* is missing", "need Chromium (apt install chromium)"),
    (r"haproxy is missing", "need HAProxy (apt install haproxy)"),
    (r"Granite is missing", "need Granite (run .ci/granite)"),
    (r"llama.* is missing", "need llama.cpp or Ollama (run .ci/peers)"),
    (r" is missing", "need another program (see .ci/run)"),
    (r"not a target", "are left out by QDIFF_TEST_TARGETS"),
    (r"", "do not apply here (pytest -rs says why)"),
)


def summary(reasons):
    if not reasons:
        return "No test was skipped."
    wants = Counter(
        next(want for pattern, want in WANTS if re.search(pattern, reason, re.IGNORECASE))
        for reason in reasons
    )
    return f"Skipped: {'; '.join(f'{count} {want}' for want, count in wants.most_common())}."


def pytest_unconfigure(config):
    """No other hook comes after pytest's own last line. xdist's workers report to this process."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    is_worker = hasattr(config, "workerinput")
    if reporter and not is_worker and {"passed", "failed", "skipped"} & reporter.stats.keys():
        skipped = reporter.stats.get("skipped", [])
        reporter.write_line(summary([report.longrepr[2] for report in skipped]))
