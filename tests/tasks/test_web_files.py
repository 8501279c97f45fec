import json

import pytest

from grpo_jax.data.splits import json_files
from grpo_jax.tasks import hotpotqa
from grpo_jax.tools.web import Page
from grpo_jax.types import InputError

TITLES, SENTENCES = ["Owl &amp; Co", "Ant"], [["Owls hoot.", " At night."], ["Ants dig."]]
COLUMNS = json.dumps({"context": {"title": TITLES, "sentences": SENTENCES}})
PAIRS = {"context": list(zip(TITLES, SENTENCES, strict=True))}


def read(folder, text):
    (folder / "dev.json").write_text(text)
    return hotpotqa.read_pages(json_files(str(folder), "HotpotQA"))


@pytest.mark.parametrize("text", [f"{COLUMNS}\n\n{COLUMNS}\n", json.dumps([PAIRS], indent=1)])
def test_both_published_layouts_give_each_page_once(tmp_path, text):
    assert read(tmp_path, text) == [
        Page("Ant", "https://en.wikipedia.org/wiki/Ant", "Ants dig."),
        Page("Owl & Co", "https://en.wikipedia.org/wiki/Owl_%26_Co", "Owls hoot. At night."),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f'{COLUMNS}\n{{"question": "Why?"}}', r"dev.json, line 2: context: Field required"),
        (f"{COLUMNS}\n{COLUMNS[:30]}", r"dev.json, line 2: not JSON"),
        ('{"context": {"title": ["A"], "sentences": []}}', "'title' has 1 items, but 'sentences'"),
        ('{"context": []}', "no paragraph"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_a_folder_without_json_is_refused(tmp_path):
    with pytest.raises(InputError, match="no HotpotQA"):
        json_files(str(tmp_path), "HotpotQA")


def test_real_paragraphs_are_read(public_data):
    assert len(hotpotqa.read_pages([public_data / "hotpotqa" / "dev.jsonl"])) > 2500


def test_supporting_facts_are_paired_like_paragraphs(tmp_path):
    def questions(facts):
        row = PAIRS | {"question": "Who digs?", "answer": "Ants", "supporting_facts": facts}
        (tmp_path / "dev.json").write_text(json.dumps(row))
        return list(hotpotqa.read_questions(tmp_path / "dev.json"))

    (question,) = questions({"title": ["Ant"], "sent_id": [0]})
    assert [question] == questions([["Ant", 0]]) and question.reference.explanation == "Ants dig."
    with pytest.raises(InputError, match=r"line 1: supporting_facts: .* 'sent_id' has 2"):
        questions({"title": ["Ant"], "sent_id": [0, 1]})
