"""Settings for property tests: the same few examples on every run, and no clock."""

import tempfile
from pathlib import Path

from hypothesis import HealthCheck, configuration, settings
from hypothesis import strategies as st

configuration.set_hypothesis_home_dir(Path(tempfile.gettempdir()) / "grpo-jax-hypothesis")

seeded = settings(
    derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck)
)


def made_of(*pieces, most=8):
    """Text from a format's own marks, which random characters would seldom hit."""
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)
