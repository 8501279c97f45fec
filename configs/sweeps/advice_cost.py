"""How often AGILE asks, as advice costs more. Set `--config.data.path` to ProductQA."""

CONFIG = "agile"
VARIANTS = {f"cost_{cost}": {"agile.cost": cost} for cost in (0.3, 0.1, 0.5)}
