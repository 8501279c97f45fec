import datetime
import decimal
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from grpo_jax import api
from grpo_jax.tasks.own.rows import read_rows
from grpo_jax.tasks.own.users import row_of

COLUMNS = "prompt=question,reference=answer"


@pytest.fixture(autouse=True)
def _private_and_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def rows(name, count):
    return [{"Question": f"{name} {n}?", "answer": f"00{n}"} for n in range(count)]


def write_parquet(file, records):
    file.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)


def read(path, splits=""):
    found = read_rows(str(path), COLUMNS, splits)
    return [(row.split, row.task.prompt, row.task.reference) for row in found]


EXPECTED = [("test", "b 0?", "000"), ("train", "a 0?", "000"), ("train", "a 1?", "001")]


def test_parquet_gives_json_data_and_each_call_its_own_arguments(tmp_path):
    def row(arguments):
        call = {"function": {"name": "find", "arguments": arguments}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "x"}]
        first = {"role": "user", "content": "Hi"}
        others = {"day": datetime.date(2024, 1, 5), "gap": float("nan")}
        return {"messages": [first, *turns], "reference": decimal.Decimal("1.50"), **others}

    write_parquet(file := tmp_path / "rows.parquet", [row({"a": 1}), row({"b": "two"})])
    tasks = [found.task for found in read_rows(str(file))]
    assert [t.messages[1].tool_calls[0].arguments for t in tasks] == ['{"a": 1}', '{"b": "two"}']
    assert (tasks[0].reference, row_of(tasks[0])) == ("1.50", {"day": "2024-01-05", "gap": None})
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(api.InputError, match="damaged or cut off"):
        read_rows(str(file))


def test_a_parquet_map_is_an_object(tmp_path):
    stock = pyarrow.array([[("pens", 2)]], pyarrow.map_(pyarrow.string(), pyarrow.int8()))
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["Hi"], "stock": stock}), tmp_path / "p")
    assert row_of(read_rows(str(tmp_path / "p"))[0].task) == {"stock": {"pens": 2}}


def test_a_saved_data_set_keeps_its_splits_and_may_be_sliced(tmp_path):
    parts = {"train": rows("a", 2), "test": rows("b", 1)}
    saved = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in parts.items()})
    saved.save_to_disk(tmp_path / "both")
    assert read(tmp_path / "both") == EXPECTED
    sliced = read(tmp_path / "both", "train=train[1:]+test,test=train[:50%]")
    assert [x[:2] for x in sliced] == [("train", "a 1?"), ("train", "b 0?"), ("test", "a 0?")]
    assert [split for split, *_ in read(tmp_path / "both/train")] == ["", ""]
    with pytest.raises(api.InputError, match="no column prompt, only question, answer"):
        read_rows(str(tmp_path / "both"))


def test_a_class_label_is_a_name_as_a_reference_and_a_number_as_a_column(tmp_path):
    data = datasets.Dataset.from_list([{"question": "Good?", "answer": 1}])
    data.cast_column("answer", datasets.ClassLabel(names=["no", "yes"])).save_to_disk(
        tmp_path / "d"
    )
    (row,) = read_rows(str(tmp_path / "d"), COLUMNS)
    assert (row.task.reference, row.columns["answer"]) == ("yes", 1)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
def test_a_folder_of_files_is_split_by_their_names(tmp_path, suffix):
    (folder := tmp_path / "set/data").mkdir(parents=True)
    for split, records in {"train": rows("a", 2), "test": rows("b", 1)}.items():
        file = folder / f"{split}-00000-of-00001.{suffix}"
        if suffix == "parquet":
            write_parquet(file, records)
        elif suffix == "csv":
            file.write_text("\n".join(map(",".join, [records[0], *(r.values() for r in records)])))
        else:
            file.write_text("\n".join(map(json.dumps, records)))
    assert read(tmp_path / "set") == EXPECTED


def test_a_name_gives_the_library_its_config_and_revision(tmp_path, monkeypatch):
    card = "---\nconfigs:\n"
    for config in ("main", "other"):
        card += f"- config_name: {config}\n  data_files:\n"
        for split, records in {"train": rows("a", 2), "test": rows("b", 1)}.items():
            write_parquet(tmp_path / f"hub/{config}/{split}.parquet", records * (len(config) - 3))
            card += f"  - split: {split}\n    path: {config}/{split}*\n"
    (tmp_path / "hub/README.md").write_text(card + "---\n")
    asked, load = [], datasets.load_dataset_builder

    def from_hub(name, config, revision):
        asked.append((name, revision))
        return load(str(tmp_path / "hub"), config)

    monkeypatch.setattr(datasets, "load_dataset_builder", from_hub)
    path = api.load_config("own", {"data.path": "hf:acme/sums:main@v2"}).data.path
    assert read(path) == EXPECTED and asked == [("acme/sums", "v2")]
    with pytest.raises(api.InputError, match="Name one of its configs: hf:acme/sums:CONFIG"):
        read("hf:acme/sums")
    with pytest.raises(api.InputError, match="write hf:OWNER/NAME"):
        read("acme/sums")
