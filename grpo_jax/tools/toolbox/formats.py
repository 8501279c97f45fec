"""Extracts the text of each kind of file. `documents` runs it as a program, on standard input.

A scanned PDF gives no text, HTML is read without JavaScript, and a spreadsheet's formulas give the
values last saved with them. It imports nothing from this package, so that it starts quickly.
"""

import csv
import io
import resource
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import webencodings

_MAX_CHARS = 2_000_000
_MAX_MEMORY = 2 * 2**30
_BLOCKS = "p div br li tr h1 h2 h3 h4 h5 h6 title pre blockquote section article dt dd"

# Each reader imports its own library, since a process needs only one.


def decode(data: bytes, charset: str = "") -> str:
    """Decodes text by its byte-order mark, or else its WHATWG label, or else as UTF-8."""
    text, _ = webencodings.decode(data, webencodings.lookup(charset) or webencodings.UTF8)
    return str(text)


def _html(data: bytes, charset: str) -> Iterator[str]:
    import bs4

    labelled = webencodings.lookup(charset)
    encoding = labelled.codec_info.name if labelled else charset or None
    page = bs4.BeautifulSoup(data, "html.parser", from_encoding=encoding)
    for unseen in page(["script", "style", "noscript", "template", "svg"]):
        unseen.extract()
    for text in page(string=True):
        if type(text) is bs4.NavigableString and not text.find_parent("pre"):
            text.replace_with(text.replace("\n", " "))
    for cell in page(["td", "th"]):
        if cell.find_next_sibling(["td", "th"]):
            cell.append(" | ")
    for block in page(_BLOCKS.split()):
        block.insert(0, "\n")
        block.append("\n")
    return filter(None, (" ".join(line.split()) for line in page.get_text().split("\n")))


def _csv(data: bytes, charset: str) -> Iterator[str]:
    text = decode(data, charset)
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    return map(_row, csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))


def _pdf(data: bytes, charset: str) -> Iterator[str]:
    import pypdf

    return (page.extract_text() for page in pypdf.PdfReader(io.BytesIO(data)).pages)


def _docx(data: bytes, charset: str) -> Iterator[str]:
    import docx
    import docx.table

    for block in docx.Document(io.BytesIO(data)).iter_inner_content():
        yield from _table(block) if isinstance(block, docx.table.Table) else [block.text]


def _xlsx(data: bytes, charset: str) -> Iterator[str]:
    import openpyxl

    for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True):
        yield f"Sheet {sheet.title}"
        rows = sheet.iter_rows(values_only=True)
        yield from (_row(row) for row in rows if any(cell is not None for cell in row))


def _pptx(data: bytes, charset: str) -> Iterator[str]:
    import pptx

    def texts(shapes: Iterable[Any]) -> Iterator[str]:
        for shape in shapes:
            yield from texts(getattr(shape, "shapes", ()))
            if shape.has_text_frame:
                yield shape.text_frame.text
            elif getattr(shape, "has_table", False):
                yield from _table(shape.table)

    for number, slide in enumerate(pptx.Presentation(io.BytesIO(data)).slides, 1):
        yield f"Slide {number}"
        yield from texts(slide.shapes)


def _table(table: Any) -> Iterator[str]:
    return (_row(cell.text for cell in row.cells) for row in table.rows)


def _row(cells: Iterable[Any]) -> str:
    return " | ".join("" if cell is None else " ".join(str(cell).split()) for cell in cells)


READERS: dict[str, Callable[[bytes, str], Iterator[str]]] = {
    "html": _html,
    "csv": _csv,
    "pdf": _pdf,
    "docx": _docx,
    "xlsx": _xlsx,
    "pptx": _pptx,
}


def _main(kind: str, charset: str) -> None:
    if sys.platform == "linux":
        _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
        limit = _MAX_MEMORY if ceiling == resource.RLIM_INFINITY else min(ceiling, _MAX_MEMORY)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, ceiling))
    room = _MAX_CHARS
    for line in READERS[kind](sys.stdin.buffer.read(), charset):
        sys.stdout.buffer.write(f"{line[:room]}\n".encode(errors="replace"))
        if (room := room - len(line) - 1) <= 0:
            sys.stdout.buffer.write(b"[The rest is too long to read.]")
            break


if __name__ == "__main__":
    _main(*sys.argv[1:])
