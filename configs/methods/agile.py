"""The settings of agile."""

from ml_collections import ConfigDict


def defaults() -> ConfigDict:
    return ConfigDict()


def ppo_defaults() -> ConfigDict:
    return ConfigDict()
