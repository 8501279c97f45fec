"""Whether code can be isolated here. It asks bubblewrap, so that our own faults skip nothing."""

import shutil
import subprocess

import pytest

_PROBE = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"]

needs_isolation = pytest.mark.skipif(
    not shutil.which("bwrap") or subprocess.run(_PROBE, capture_output=True).returncode != 0,
    reason="bubblewrap is not installed, or may not make namespaces here",
)
