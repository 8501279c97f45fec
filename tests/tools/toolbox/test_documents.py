import asyncio
import base64
import os

import docx
import openpyxl
import pptx
import pypdf
import pytest
from pypdf.generic import DictionaryObject, NameObject, StreamObject

from grpo_jax.tools.functions import ToolError
from grpo_jax.tools.toolbox.documents import Documents, ReadLimits, Vision
from grpo_jax.types import InputError
from tests.remote import remote_model


def write_pdf(file):
    def names(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer, text = pypdf.PdfWriter(), StreamObject()
    page = writer.add_blank_page(200, 200)
    font = names(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    page[NameObject("/Resources")] = names(Font=names(F=font))
    text.set_data(b"BT /F 12 Tf 9 99 Td (Sales rose) Tj ET")
    page.replace_contents(text)
    writer.write(file)


def write_docx(file):
    document = docx.Document()
    document.add_paragraph("Sales rose")
    left, right = document.add_table(1, 2).rows[0].cells
    left.text, right.text = "May", "7"
    document.save(file)


def write_xlsx(file):
    book = openpyxl.Workbook()
    book.active.title = "Sales"
    book.active.append(["May", None, 7])
    book.save(file)


def write_pptx(file):
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[5])
    slide.shapes.title.text = "Sales rose"
    left, right = slide.shapes.add_table(1, 2, 0, 0, 99, 99).table.rows[0].cells
    left.text, right.text = "May", "7"
    deck.save(file)


def read(folder, path, **limits):
    return asyncio.run(Documents([folder], ReadLimits(**limits)).read_document(str(path)))


@pytest.mark.parametrize(
    "name, write, text",
    [
        ("a.txt", lambda file: file.write_text("é\nb", "utf-16"), "é\nb"),
        ("a.md", lambda file: file.write_text("é", "utf-8-sig"), "é"),
        ("a.CSV", lambda file: file.write_text('a;b\n"x;\ny";2'), "a | b\nx; y | 2"),
        ("a.htm", lambda file: file.write_text("<ul><li>a<li>b</ul>"), "a\nb"),
        ("a.pdf", write_pdf, "Sales rose"),
        ("a.docx", write_docx, "Sales rose\nMay | 7"),
        ("a.xlsx", write_xlsx, "Sheet Sales\nMay |  | 7"),
        ("a.pptx", write_pptx, "Slide 1\nSales rose\nMay | 7"),
    ],
)
def test_each_format(tmp_path, name, write, text):
    write(tmp_path / name)
    assert read(tmp_path, name, seconds=120) == text


def test_a_code_page_is_not_guessed(tmp_path):
    (tmp_path / "a.txt").write_text("Да 7", "cp1251")
    note, text = read(tmp_path, "a.txt").split("\n")
    assert "UTF-8" in note and text == "\ufffd\ufffd 7"


def test_only_plain_files_in_the_folders_are_seen(tmp_path):
    (inside := tmp_path / "docs").mkdir()
    (beside := tmp_path / "docs2").mkdir()
    (inside / "sub").mkdir()
    for file in (inside / "a.txt", inside / ".hidden", beside / "b.txt"):
        file.write_text("text")
    (inside / "link").symlink_to(beside)
    (inside / "loop").symlink_to(inside / "loop")
    os.mkfifo(inside / "pipe")
    assert read(inside, inside / "a.txt") == read(inside, "sub/../a.txt") == "text"
    for path in ("../docs2/b.txt", beside / "b.txt", "link/b.txt", ".hidden", "loop", "x", "\0"):
        with pytest.raises(ToolError, match=r"^no such file$"):
            read(inside, path)
    for path in ("pipe", "sub"):
        with pytest.raises(ToolError, match="not a file"):
            read(inside, path)
    assert asyncio.run(Documents([inside], ReadLimits()).list_files()) == "a.txt\npipe\nsub/"
    with pytest.raises(InputError, match="not a folder"):
        Documents([""], ReadLimits())


@pytest.mark.parametrize(
    "limits, problem",
    [({"seconds": 120}, "damaged"), ({"max_bytes": 5}, "larger"), ({"seconds": 1e-6}, "within")],
)
def test_a_bad_file_is_an_error(tmp_path, limits, problem):
    (tmp_path / "a.docx").write_text("not a zip")
    with pytest.raises(ToolError, match=problem):
        read(tmp_path, "a.docx", **limits)


def test_an_image_goes_to_the_vision_model(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "a.jpg").write_bytes(b"pixels")
    with remote_model(lambda said: "A cat.") as server:
        vision = Vision(Documents([tmp_path], ReadLimits()), "eye", server.url, "NO_KEY", 60)
        assert asyncio.run(vision.look_at_image("a.jpg", "What?")) == "A cat."
        with pytest.raises(ToolError, match="no such file"):
            asyncio.run(vision.look_at_image("../a.jpg"))
    ((text, image),) = [request["messages"][0]["content"] for request in server.requests]
    assert text["text"] == "What?"
    assert (
        image["image_url"]["url"]
        == f"data:image/jpeg;base64,{base64.b64encode(b'pixels').decode()}"
    )
