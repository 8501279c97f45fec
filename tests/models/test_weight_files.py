import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from grpo_jax.models import weights
from grpo_jax.models.decoder import unembedding
from grpo_jax.models.hub import EMBEDDING, HEAD
from grpo_jax.types import InputError
from tests import tiny
from tests.models.test_decoder import save_random

INDEX = "model.safetensors.index.json"


def save(file, tensors):
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    safetensors.torch.save_file(copies, file, {"format": "pt"})


def changed(tensors):
    return {name: tensor + 1 for name, tensor in tensors.items()}


def without(tensors, left_out):
    return {name: tensor for name, tensor in tensors.items() if name != left_out}


def stray_files(folder, tensors):
    for name in ("a", "model-00001-of-00099", "z"):
        save(folder / f"{name}.safetensors", changed(tensors))


def a_file_beside_the_index(folder, tensors):
    save(folder / "model.safetensors", changed(tensors))


def a_file_that_the_config_names(folder, tensors):
    save(folder / "ours.safetensors", changed(tensors))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"transformers_weights": "ours.safetensors"})
    )


def a_head_of_its_own(folder, tensors):
    tensors[HEAD] = tensors[HEAD].clone()
    tensors[HEAD][-1, -1] += 1
    save(folder / "model.safetensors", {name: t.bfloat16() for name, t in tensors.items()})


def a_head_in_another_shard(folder, tensors):
    save(folder / "head.safetensors", changed({HEAD: tensors[HEAD]}))
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"][HEAD] = "head.safetensors"
    (folder / INDEX).write_text(json.dumps(index))


def the_head_alone(folder, tensors):
    save(folder / "model.safetensors", without(tensors, EMBEDDING))


def no_prefix(folder, tensors):
    bare = {name.removeprefix("model."): t for name, t in without(tensors, HEAD).items()}
    save(folder / "model.safetensors", bare)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize(
    "alter",
    [
        *(stray_files, a_file_beside_the_index, a_file_that_the_config_names),
        *(a_head_of_its_own, a_head_in_another_shard, the_head_alone, no_prefix),
    ],
)
def test_a_folder_is_read_and_exported_as_transformers_reads_it(tmp_path, alter):
    base, out = tmp_path / "base", tmp_path / "out"
    alter(base, save_random(base, "smollm2").state_dict())
    expected, params = load(base), weights.load_params(str(base), tiny.one_device())
    is_tied = expected.lm_head.weight is expected.model.embed_tokens.weight
    assert is_tied == (alter not in (a_head_of_its_own, a_head_in_another_shard))
    assert is_tied == weights.architecture_of(str(base)).tied_embeddings
    np.testing.assert_array_equal(unembedding({"params": params}), expected.state_dict()[HEAD])
    weights.save_params(params, str(base), out)
    exported = load(out)
    assert exported.config.tie_word_embeddings == is_tied
    torch.testing.assert_close(exported.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: min(folder.glob("*.safetensors")).unlink(), "00001-of.* is missing"),
        (lambda folder: min(folder.glob("*.safetensors")).write_text("x"), "00001-of.* damaged"),
        (lambda folder: (folder / INDEX).write_text("{}"), "needs a weight_map"),
        (lambda folder: (folder / INDEX).unlink(), "has neither model.safetensors nor"),
    ],
)
def test_an_incomplete_folder_is_refused(tmp_path, damage, message):
    save_random(tmp_path, "smollm2")
    damage(tmp_path)
    with pytest.raises(InputError, match=message):
        weights.load_params(str(tmp_path), tiny.one_device())
