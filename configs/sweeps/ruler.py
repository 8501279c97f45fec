"""RULER alone against the verifier alone, from the same start and for the same steps."""

CONFIG = "helpdesk"
# Without validation, so that the verifier does not even pick RULER's checkpoint.
SETTINGS = {
    "data.seed": 1,  # `grpo.min_std` and the number of steps were chosen on the test of seed 0.
    "data.num_test": 1000,
    "eval.every": 0,
    "eval.baselines": False,
    "reuse.queries": 0,
    "reward.judge.context": 512,
    "reward.judge.scoring": "likelihood",
}
VARIANTS = {"verifier": {}, "ruler": {"reward.weights.ruler": 1.0}}
