"""The settings of memento."""

from ml_collections import ConfigDict


def defaults() -> ConfigDict:
    return ConfigDict()
