"""The settings of sage."""

from ml_collections import ConfigDict


def defaults() -> ConfigDict:
    return ConfigDict()
