"""Prepared TFDS data sets, and `data.columns`, as tasks of the `own` suite."""

import io
import json
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest

from grpo_jax.tasks.own.users import row_of
from grpo_jax.types import InputError
from tests.tasks.episodes import act, every_task, suite_at

SPLITS = {"train": range(20), "dev": range(20, 24), "test": range(24, 30), "extra": range(30, 33)}
COLUMNS = "prompt=Question,reference=answers.text"


def example(split, n):
    return {
        "Question": f"Größe {n}?",
        "answers": [{"text": str(n), "start": 0}, {"text": f"size {n}", "start": 1}],
        "label": -1 if split == "test" else n % 2,
        "meta": {"tags": ["odd", "even"], "weight": 0.1, "raw": b"a\xff", "grid": [["a"], []]},
        "choices": ["S", "M"],
        "picture": io.BytesIO(b"never decoded"),
    }


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """The folder of a data set in the format array_record."""
    import tensorflow_datasets as tfds

    kinds = tfds.features

    class SizeQuiz(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            label = kinds.ClassLabel(names=["even", "odd"])
            meta = {"tags": kinds.Sequence(label), "weight": np.float32, "raw": np.str_}
            features = {
                "Question": kinds.Text(),
                "answers": kinds.Sequence({"text": kinds.Text(), "start": np.int32}),
                "label": label,
                "meta": meta | {"grid": kinds.Sequence(kinds.Sequence(kinds.Text()))},
                "choices": kinds.Sequence(kinds.Text()),
                "picture": kinds.Image(),
            }
            return self.dataset_info_from_configs(features=kinds.FeaturesDict(features))

        def _split_generators(self, dl_manager):
            return {split: self._generate_examples(split) for split in SPLITS}

        def _generate_examples(self, split):
            return ((n, example(split, n)) for n in SPLITS[split])

    root = tmp_path_factory.mktemp("tfds")
    builder = SizeQuiz(data_dir=root, file_format="array_record")
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    with pytest.MonkeyPatch.context() as patch:
        # Writing a sequence of sequences asks TensorFlow for this.
        patch.setattr(kinds.TensorInfo, "dtype", property(lambda info: info.np_dtype))
        builder.download_and_prepare(download_config=config)
    return root / "size_quiz" / "1.0.0"


@pytest.fixture
def as_tfrecord(prepared, tmp_path):
    """The same in TFDS's default format, which it cannot write without TensorFlow."""
    from array_record.python.array_record_module import ArrayRecordReader

    folder = shutil.copytree(prepared, tmp_path / "copy")
    for file in folder.glob("*.array_record-*"):
        records = ArrayRecordReader(str(file)).read_all()
        framed = b"".join(struct.pack(f"<Q4x{len(r)}s4x", len(r), r) for r in records)
        file.with_name(file.name.replace("array_record", "tfrecord")).write_bytes(framed)
        file.unlink()
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    return folder


def numbers(tasks):
    return sorted(int(task.prompt.split()[1].strip("?")) for task in tasks)


def test_published_splits_are_kept(prepared, caplog):
    suite = suite_at("own", prepared, columns=COLUMNS)
    found = [numbers(tasks) for tasks in (suite.train, suite.validation, suite.test)]
    assert found == [list(SPLITS[name]) for name in ("train", "dev", "test")]
    assert "left out the splits extra" in caplog.text and "video in picture" in caplog.text
    task = suite.test[0]
    assert act(suite, task, task.reference[1])[1].success and not act(suite, task, "no")[1].success


def test_features_become_json_and_the_reference_leaves_the_row(prepared):
    (task,) = (t for t in suite_at("own", prepared, columns=COLUMNS).train if " 7?" in t.prompt)
    assert (task.prompt, task.reference) == ("Größe 7?", ["7", "size 7"])
    assert row_of(task) == {
        "answers": {"start": [0, 1]},
        "label": "odd",
        "meta": {"tags": ["odd", "even"], "weight": 0.1, "raw": "a\ufffd", "grid": [["a"], []]},
        "choices": ["S", "M"],
    }


def test_a_name_and_a_folder_above_give_the_same_tasks(prepared, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(prepared.parents[1]))
    paths = (prepared, prepared.parent, "tfds:size_quiz", "tfds:size_quiz:1.0.0")
    first, *others = (every_task(suite_at("own", path, columns=COLUMNS)) for path in paths)
    assert others == [first] * 3
    with pytest.raises(InputError, match=r"tfds:no_quiz is not prepared in .*tfds build"):
        suite_at("own", "tfds:no_quiz")


def test_a_test_without_labels_is_replaced(prepared, caplog):
    suite = suite_at("own", prepared, columns="prompt=question+choices,reference=label")
    assert set(numbers(suite.test)) < set(SPLITS["train"]) and "left out test" in caplog.text
    assert numbers(suite.validation) == list(SPLITS["dev"])
    assert suite.test[0].prompt.endswith("?\n\nS\nM") and suite.test[0].reference in ("even", "odd")


def test_splits_can_be_chosen_and_sliced_in_either_format(prepared, as_tfrecord):
    given = {"columns": COLUMNS, "splits": "train=train[2:12]+extra,test=dev"}
    suite = suite_at("own", prepared, **given)
    assert numbers(suite.test) == list(SPLITS["dev"]) and len(every_task(suite)) == 10 + 3 + 4
    assert every_task(suite_at("own", as_tfrecord, **given)) == every_task(suite)


def test_a_single_split_serves_for_all(prepared):
    suite = suite_at("own", prepared, columns=COLUMNS, splits="train=train")
    assert numbers(every_task(suite)) == list(SPLITS["train"]) and len(suite.test) == 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"columns": ""}, "has no column prompt, only question, answers, .*data.columns"),
        ({"columns": "prompt"}, "Write NAME=VALUE"),
        ({"columns": "prompt=text"}, "split dev, example 1: data.columns names text, but .* label"),
        ({"columns": "prompt=label.name"}, "label has no fields"),
        ({"splits": "train=all"}, "has no split 'all', only .*train"),
        ({"splits": "learn=train"}, "names 'learn', not train"),
        ({"splits": "test=train"}, "is to train on"),
        ({"splits": "train=train[x]"}, "Cannot read"),
    ],
)
def test_mistakes_are_named(prepared, settings, message):
    with pytest.raises(InputError, match=message):
        suite_at("own", prepared, **{"columns": COLUMNS} | settings)


def test_damaged_missing_and_ambiguous_data_is_refused(prepared, as_tfrecord, tmp_path):
    def refused(folder, message):
        with pytest.raises(InputError, match=message):
            suite_at("own", folder, columns=COLUMNS)

    (file,) = as_tfrecord.glob("*-train.tfrecord-*")
    file.write_bytes(file.read_bytes()[:-9])
    refused(as_tfrecord, "should have 20 examples, but gives 19")
    other = shutil.copytree(prepared, tmp_path / "other")
    next(other.glob("*-train.array_record-*")).write_bytes(b"cut")
    refused(other, "prepare it again")
    refused(tmp_path, "holds 2 prepared data sets")
    (tmp_path / "empty").mkdir()
    refused(tmp_path / "empty", "Give a folder of data files, or one that save_to_disk or TFDS")


def test_columns_serve_files_too(tmp_path):
    rows = [(f"Size {n}?", str(n)) for n in range(12)]
    (tmp_path / "plain.csv").write_text("\n".join(map(",".join, [("prompt", "reference"), *rows])))
    (tmp_path / "a.csv").write_text("\n".join(map(";".join, [("The Question", "Gold"), *rows])))
    lines = (json.dumps({"q": {"Text": q}, "gold": a}) for q, a in rows)
    (tmp_path / "b.jsonl").write_text("\n".join(lines))
    plain = every_task(suite_at("own", tmp_path / "plain.csv"))
    table = suite_at("own", tmp_path / "a.csv", columns="prompt=The Question, reference=gold")
    nested = suite_at("own", tmp_path / "b.jsonl", columns="prompt=q.text,reference=gold")
    assert every_task(table) == plain
    assert [(t.prompt, t.reference) for t in every_task(nested)] == [
        (t.prompt, t.reference) for t in plain
    ]
    with pytest.raises(InputError, match=r"data\.splits is for data sets"):
        suite_at("own", tmp_path / "plain.csv", splits="train=a")


@pytest.mark.slow
def test_no_suite_imports_tfds():
    code = (
        "import pkgutil, sys, grpo_jax.tasks as tasks\n"
        "for module in pkgutil.walk_packages(tasks.__path__, 'grpo_jax.tasks.'):\n"
        "    __import__(module.name)\n"
        "assert 'tensorflow_datasets' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
