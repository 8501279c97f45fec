import contextlib
import math
import struct

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from grpo_jax.reporting.metrics import MetricsWriter, read_metrics
from grpo_jax.types import InputError


def run(workdir, resume_step, last_step):
    with contextlib.closing(MetricsWriter(workdir, resume_step)) as writer:
        for step in range(resume_step + 1, last_step + 1):
            writer.write(step, {"loss": np.float32(step)})
            writer.write(step, {"validation/success": math.nan})


def events(path):
    data = path.read_bytes()
    while data:
        (length,) = struct.unpack("<Q", data[:8])
        yield Event.FromString(data[12 : 12 + length])
        data = data[16 + length :]


def test_a_resumed_log_equals_an_uninterrupted_one(tmp_path):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    run(whole, 0, 5)
    run(resumed, 0, 4)
    with (resumed / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    run(resumed, 2, 5)
    assert (resumed / "metrics.jsonl").read_text() == (whole / "metrics.jsonl").read_text()
    assert read_metrics(whole)[:2] == [
        {"step": 1, "loss": 1},
        {"step": 1, "validation/success": None},
    ]
    _, second = (list(events(path)) for path in sorted((resumed / "tensorboard").iterdir()))
    assert [event.step for event in second if event.HasField("session_log")] == [3]
    assert [event.step for event in second if event.HasField("summary")] == [3, 3, 4, 4, 5, 5]


def test_the_callback_sees_every_write(tmp_path):
    seen = []
    with contextlib.closing(MetricsWriter(tmp_path, 0, lambda *row: seen.append(row))) as writer:
        writer.write(1, {"loss": 2})
    assert seen == [(1, {"loss": 2})]


@pytest.mark.parametrize(
    ("line", "message"), [('{"step": 1, "format_version": 2}', "newer"), ("junk", "Line 1")]
)
def test_an_unreadable_log_is_refused_and_kept(tmp_path, line, message):
    (tmp_path / "metrics.jsonl").write_text(line + "\n")
    with pytest.raises(InputError, match=message):
        MetricsWriter(tmp_path, 0)
    assert (tmp_path / "metrics.jsonl").read_text() == line + "\n"
