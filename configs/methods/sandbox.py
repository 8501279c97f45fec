"""The settings of sandbox."""

from ml_collections import ConfigDict


def defaults() -> ConfigDict:
    return ConfigDict()
