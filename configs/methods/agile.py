"""The settings of AGILE, and of PPO, which any suite can train with."""

from ml_collections import ConfigDict


def defaults() -> ConfigDict:
    agile = ConfigDict()
    agile.advice = "learned"  # The model decides when to ask. Or "never", or "forced".
    agile.forced_share = 0.25  # Under "forced", the start of each chain that is asked about.
    agile.expert = "gold"  # Or "remote": the model in `config.remote`. Or "person".
    agile.cost = 0.3  # Of one piece of advice. A right answer is worth 1.
    agile.bonus = 0.1  # The most that advice earns for later questions that are like this one.
    agile.memory = True
    agile.reflection = True
    agile.tools = True
    agile.min_similarity = 0.6  # The cosine from which two questions are alike.
    agile.chain_length = 16  # Questions that are answered in turn, with one memory.
    agile.training_chain_length = 0  # Of PPO's chains, if shorter ones are wanted. 0 is the same.
    agile.advice_chars = 400  # Of the expert's explanation.
    agile.lesson_chars = 200  # Of a demonstrated lesson.
    agile.demonstrated_share = 0.43  # How often a demonstration asks though it need not.
    agile.product_run = 1  # ProductQA: consecutive questions about one product.
    agile.product_chars = 600  # ProductQA: of the product's title and features.
    return agile


def ppo_defaults() -> ConfigDict:
    """Read under `grpo.variant="ppo"`. The clip, the KL and the batch's size are in `grpo`."""
    ppo = ConfigDict()
    ppo.discount = 1.0  # For each sampled token.
    ppo.gae_lambda = 0.95
    ppo.value_weight = 0.5
    ppo.value_clip = 0.2
    ppo.minibatches = 4  # Updates in each of the `grpo.updates_per_batch` passes over a batch.
    return ppo
