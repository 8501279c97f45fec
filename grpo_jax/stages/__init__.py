"""Steps between rollout and learner: score, select, compute advantages."""
