"""SmolLM2-135M learns a generated helpdesk from memory, then serves a stream of queries from it.

Memory turns two demonstrations of each family into a warm start, which is the best use of the time
in the `guidance` sweep. Guided GRPO then goes on from there. To compare objectives or rewards, use
`helpdesk`, whose start leaves them room.
"""

from ml_collections import ConfigDict

from grpo_jax.configs import base, helpdesk


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is `helpdesk`'s: tiny, and needs no download."""
    config = helpdesk.get_config(variant)
    if variant:
        return config
    base.learn_from_memory(config, trajectories=234)
    config.grpo.steps = 6
    config.data.num_validation = 54
    config.reuse.queries = 200
    config.system.update(microbatch_tokens=384, buckets=3)  # Few shapes, since each is compiled.
    return config
