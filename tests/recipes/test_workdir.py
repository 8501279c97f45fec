import asyncio

import pytest

from grpo_jax import api
from grpo_jax.recipes.workdir import Workdir


def train(workdir):
    return asyncio.run(api.train(api.load_config("quickstart:smoke"), workdir))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{"model_type": "llama"}', "not written by grpo-jax"),
        ("config.json", '{"format_version": 99}', "newer grpo-jax"),
        ("summary.json", '{"format_version": 1, "eval": {}}', "checkpoints are gone"),
    ],
)
def test_a_new_run_overwrites_nothing(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(api.InputError, match=message):
        train(tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == [content]


def test_a_workdir_in_use_or_in_a_bucket_is_refused(tmp_path):
    with Workdir(tmp_path).lock(), pytest.raises(api.InputError, match="Another process"):
        train(tmp_path)
    with pytest.raises(api.InputError, match="Mount the bucket"):
        train("gs://bucket/run")
