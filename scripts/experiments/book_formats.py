"""A text as the bytes of a PDF, Word or EPUB file. Each of its lines is a paragraph."""

import io
import textwrap
import zipfile
from html import escape
from pathlib import Path

import matplotlib
from fpdf import FPDF

_WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
_PARAGRAPHS_IN_A_CHAPTER = 50


def zipped(members: dict[str, str]) -> bytes:
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return data.getvalue()


def as_pdf(text: str, password: str | None = None) -> bytes:
    """Lines are wrapped, and each page has its number below."""
    pdf = FPDF()
    pdf.add_font("sans", fname=Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
    pdf.set_font("sans", size=10)
    if password:
        pdf.set_encryption(password, password)
    lines = [line for paragraph in text.splitlines() for line in textwrap.wrap(paragraph, 85)]
    for page, first in enumerate(range(0, len(lines), 45), 1):
        pdf.add_page()
        for row, line in enumerate([*lines[first : first + 45], "", str(page)]):
            pdf.text(15, 20 + 5.5 * row, line)
    return bytes(pdf.output())


def as_word(text: str) -> bytes:
    body = "".join(f"<w:p><w:r><w:t>{escape(line)}</w:t></w:r></w:p>" for line in text.splitlines() if line.strip())
    return word_with(body)


def word_with(body: str) -> bytes:
    return zipped({"word/document.xml": f'<w:document xmlns:w="{_WORD}"><w:body>{body}</w:body></w:document>'})


def as_epub(text: str, more: dict[str, str] | None = None) -> bytes:
    """The chapters' names sort against their order."""
    paragraphs = [f"<p>{escape(line)}</p>" for line in text.splitlines() if line.strip()]
    size = _PARAGRAPHS_IN_A_CHAPTER
    chapters = {f"c {9999 - at // size}": "".join(paragraphs[at : at + size]) for at in range(0, len(paragraphs), size)}
    items = "".join(f'<item id="{name}" href="{name.replace(" ", "%20")}.xhtml"/>' for name in sorted(chapters))
    spine = "".join(f'<itemref idref="{name}"/>' for name in chapters)
    package = (
        f'<package xmlns="http://www.idpf.org/2007/opf"><manifest>{items}</manifest><spine>{spine}</spine></package>'
    )
    members = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container><rootfiles><rootfile full-path="b/b.opf"/></rootfiles></container>',
        "b/b.opf": package,
    }
    page = '<?xml version="1.0" encoding="utf-8"?><html><head><title>Chapter</title></head><body>{}</body></html>'
    return zipped(
        members | {f"b/{name}.xhtml": page.format(body) for name, body in sorted(chapters.items())} | (more or {})
    )
