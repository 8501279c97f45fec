"""The training step, evaluation, checkpoints, hosts, and the models that a config names."""
