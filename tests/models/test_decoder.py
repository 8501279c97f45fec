import copy
import json
import operator
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
import transformers

from grpo_jax.learning import packing
from grpo_jax.learning.logprobs import target_logprobs
from grpo_jax.learning.losses import Objective
from grpo_jax.models import sharding, weights
from grpo_jax.models.attention import TreeAttention
from grpo_jax.models.decoder import Decoder, logits, unembedding
from grpo_jax.sampling.sampler import Sampler
from grpo_jax.sampling.scheduler import SamplingRequest
from grpo_jax.types import InputError
from tests import tiny

SMALL = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
WEIGHTED_YARN = {"mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False, "beta_fast": 4.0}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
DENSE = {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 40,
    "position_embedding_type": "rope",
    "mamba_n_heads": 4,
}
GRANITE4 = DENSE | {"model_type": "granitemoehybrid"}
GEMMA = {
    "head_dim": 16,
    "query_pre_attn_scalar": 24,
    "sliding_window": 11,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
    },
}
FAMILIES = {
    "smollm2": ("llama", {"tie_word_embeddings": True, "rope_theta": 1e5}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "biased_llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", {"rope_theta": 1e6}),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "yarn": ("qwen3", {"head_dim": 16, "rope_parameters": YARN}),
    "weighted_yarn": ("llama", {"rope_parameters": YARN | WEIGHTED_YARN}),
    "mistral": ("mistral", {"sliding_window": 11}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, **TOKENS}),
    "granite3": ("granite", MULTIPLIERS),
    "granite4": ("granitemoehybrid", MULTIPLIERS | DENSE),
    "gemma3": ("gemma3_text", GEMMA),
}


def save_random(folder, family):
    kind, settings = FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL, **copy.deepcopy(settings))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():  # Biases and norms too, or mistakes in them would hide.
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size="20KB")
    return model


def chain(tokens):
    return TreeAttention(np.full_like(tokens, tokens.size), block=16)


def our_logits(name, tokens, mesh, dtype=jnp.float32, frozen=True):
    decoder = Decoder(weights.architecture_of(name), dtype)
    tree = {"params": weights.load_params(name, mesh, dtype, frozen=frozen)}
    positions = np.arange(tokens.shape[1])[None]
    attend = chain(tokens)
    return jax.jit(lambda t: logits(unembedding(t), decoder.apply(t, tokens, positions, attend)))(
        tree
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(tmp_path, family):
    tokens = np.random.default_rng(0).integers(96, size=(1, 48))
    expected = save_random(tmp_path, family)(torch.tensor(tokens)).logits.detach().numpy()
    for frozen in (True, False) if family in ("biased_llama", "qwen3", "granite4") else (True,):
        found = our_logits(str(tmp_path), tokens, sharding.make_mesh(2, 2, 2), frozen=frozen)
        np.testing.assert_allclose(found, expected, atol=2e-4)


def test_yarn_extends_the_context(tmp_path):
    save_random(tmp_path, "yarn")
    assert weights.architecture_of(str(tmp_path)).context == 4 * 64


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def test_sampler_and_learner_match_transformers_past_a_window(tmp_path, platform):
    model, name, mesh = save_random(tmp_path, "gemma3"), str(tmp_path), tiny.one_device()
    decoder = Decoder(weights.architecture_of(name))
    tree = {"params": weights.load_params(name, mesh, frozen=True)}
    sampler = Sampler(decoder, mesh, replace(tiny.SIZES, context=64, max_batch=4), (), platform)
    sampler.load(tree)
    requests = [SamplingRequest((*range(3, 30), 40 + i % 2), 20, seed=i) for i in range(4)]
    while waiting := [request for request in requests if request.budget]:
        sampler.advance(waiting)

    group = [tiny.trajectory((request.prompt, request.ids)) for request in requests]
    (batch,) = packing.pack(group, Objective(), [128])
    learnt = jax.jit(target_logprobs, static_argnums=(0, 1))(decoder, 1.0, tree, batch)
    expected = []
    for request in requests:
        table = model(torch.tensor([[*request.prompt, *request.ids]])).logits[0].log_softmax(-1)
        expected += table[range(27, 47), request.ids].tolist()
    np.testing.assert_allclose([p for r in requests for p in r.logprobs], expected, atol=2e-4)
    np.testing.assert_allclose(np.sort(learnt[0, :80]), np.sort(expected), atol=2e-4)


@pytest.mark.parametrize("family", ["granite4", "gemma3", "smollm3", "mistral", "yarn"])
def test_transformers_and_peft_load_what_was_trained(tmp_path, family):
    base, name = save_random(tmp_path / "base", family), str(tmp_path / "base")
    params, rng = (
        weights.load_params(name, tiny.one_device(), frozen=True),
        np.random.default_rng(0),
    )
    architecture = weights.architecture_of(name)
    shapes = jax.eval_shape(lambda: weights.init_lora(architecture, 2, jax.random.key(0)))
    lora = jax.tree.map(lambda s: rng.normal(0, 0.2, s.shape).astype(s.dtype), shapes)
    tree, tokens = {"params": params, "lora": lora}, np.arange(24)[None]
    decoder, attend = Decoder(architecture, lora_scale=1.5), chain(tokens)
    expected = jax.jit(lambda t: logits(unembedding(t), decoder.apply(t, tokens, tokens, attend)))(
        tree
    )
    merged = jax.jit(weights.merge_lora)(tree, 1.5)["params"]
    weights.save_params(merged, name, tmp_path / "merged")
    weights.save_adapter(lora, name, 3.0, tmp_path / "adapter")

    assert np.abs(base(torch.tensor(tokens)).logits.detach().numpy() - expected).max() > 0.1
    for model in (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
        peft.PeftModel.from_pretrained(base, tmp_path / "adapter"),
    ):
        found = model(torch.tensor(tokens)).logits.detach().numpy()
        np.testing.assert_allclose(found, expected, atol=5e-4)


def test_bfloat16_is_close_and_gives_float32_logits(tmp_path):
    tokens = np.arange(16)[None]
    expected = save_random(tmp_path, "qwen3")(torch.tensor(tokens)).logits.detach().numpy()
    found = our_logits(str(tmp_path), tokens, tiny.one_device(), jnp.bfloat16)
    assert found.dtype == jnp.float32
    assert 1e-4 < np.abs(found - expected).mean() < 0.03


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"]
)
def test_logits_match_transformers_for_the_real_model(name):
    tokens = np.random.default_rng(0).integers(49152, size=(1, 32))
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = model(torch.tensor(tokens)).logits.detach().numpy()
    np.testing.assert_allclose(our_logits(name, tokens, tiny.one_device()), expected, atol=2e-3)


def test_weights_load_straight_into_their_shardings(tmp_path):
    save_random(tmp_path, "qwen2")
    params = weights.load_params(str(tmp_path), sharding.make_mesh(1, 4, 2))
    frozen = weights.load_params(str(tmp_path), sharding.make_mesh(1, 4, 2), frozen=True)
    kernels = params["layers"]["down"]["kernel"], frozen["layers"][1]["down"]["kernel_t"]
    for array in (params["embedding"], *kernels):
        assert {shard.data.size for shard in array.addressable_shards} == {array.size // 8}


def tiny_weights(frozen):
    params = weights.load_params("random:tiny", tiny.one_device(), frozen=frozen)
    return tiny.tiny_weights() | {"params": params}


@pytest.mark.parametrize(("frozen", "platform"), [(True, "cpu"), (False, "cpu"), (True, "gpu")])
def test_sampling_weights_share_what_is_frozen_and_outlive_what_is_trained(
    frozen, platform, monkeypatch
):
    tree, tokens = tiny_weights(frozen), np.arange(12)[None]
    expected = tiny.plain_logits(tiny.DECODER, tiny.tiny_weights(), tokens)
    monkeypatch.setattr(sharding, "platform", lambda mesh: platform)
    decoder = replace(tiny.DECODER, remat=platform)  # Or JAX reuses the other platform's trace.
    outer, layers = weights.for_sampling(decoder, tiny.one_device(), tree)
    assert ("joined" in layers[0]) == (platform == "gpu")
    if frozen:
        shared = outer["params"] | {"layers": tuple(layer["params"] for layer in layers)}
        assert jax.tree.all(jax.tree.map(operator.is_, shared, tree.pop("params")))
    for donated in jax.tree.leaves(tree):
        donated.delete()

    @jax.jit
    def layer_by_layer(outer, layers):
        x, (rotation,) = decoder.embed(outer, tokens, tokens)
        for layer in layers:
            x, _ = decoder.layer(layer, x, rotation, tiny.Causal(), None)
        return logits(unembedding(outer), decoder.final(outer, x), platform)

    np.testing.assert_allclose(layer_by_layer(outer, layers), expected, atol=1e-4)


@pytest.mark.parametrize("frozen", [True, False])
def test_merging_an_adapter_keeps_the_function(frozen):
    tree, tokens = tiny_weights(frozen), np.arange(12)[None]
    adapted = tiny.plain_logits(tiny.DECODER, tree, tokens)
    merged = tiny.plain_logits(tiny.DECODER, weights.merge_lora(tree, 2.0), tokens)
    base = tiny.plain_logits(tiny.DECODER, {"params": tree["params"]}, tokens)
    np.testing.assert_allclose(merged, adapted, atol=1e-4)
    assert np.abs(base - adapted).max() > 0.1


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}},
            "dynamic",
        ),
        ({"model_type": "gemma3"}, "gemma3"),
        (GRANITE4 | {"layer_types": ["mamba", "attention"]}, "Mamba"),
        (GRANITE4 | {"num_local_experts": 8}, "experts"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"num_hidden_layers": 3, "layer_types": None}, "no tensor model.layers.2"),
        ({"intermediate_size": 64}, "does not match"),
    ],
)
def test_what_cannot_be_loaded_is_refused_by_name(tmp_path, change, named):
    save_random(tmp_path, "qwen2")
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"sliding_window": 8} | change))
    with pytest.raises(InputError, match=named):
        weights.load_params(str(tmp_path), tiny.one_device())


def test_wrong_paths_and_meshes_are_refused(tmp_path):
    with pytest.raises(InputError, match="is not a folder"):
        weights.architecture_of(str(tmp_path / "absent"))
    with pytest.raises(InputError, match=r"no config\.json"):
        weights.architecture_of(str(tmp_path))
    with pytest.raises(InputError, match="does not fit the 8 device"):
        sharding.make_mesh(3)
