"""The text of PDF, Word, EPUB and HTML files, for chats and for training. Each library loads on first use."""

import io
import posixpath
import re
import zipfile
from collections.abc import Callable, Iterable
from functools import cache
from itertools import accumulate
from typing import IO, NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree

from ..errors import InputError, first_line

MAX_FILE_BYTES = 500_000_000

# A parser takes some fifty times the size of its markup in memory. War and Peace has 4 MB as EPUB, and 15 in Word.
MAX_MARKUP_BYTES = 100_000_000

# The containers of Word's older files, and of its encrypted ones.
_OFFICE_MAGIC = b"\xd0\xcf\x11\xe0"

UNREADABLE = (".zip", ".tar", ".tgz", ".7z", ".rar", ".doc", ".xls", ".xlsx", ".pptx", ".odt", ".mobi", ".rtf")

HOLDS_NUL = "it holds NUL bytes, so it is not text in this encoding. Try --encoding utf-16-le or utf-16-be."

Heading = tuple[int, str]  # The character where it starts, and its words.

# The styles of the sheet that a page links to. Only those inside an EPUB are opened.
Linked = Callable[[str], dict[str, str]]


class FileText(NamedTuple):
    text: str
    pages: tuple[int, ...] = ()  # The character where each starts.
    headings: tuple[Heading, ...] = ()
    scanned_pages: int = 0  # Those with an image and no text.


def extract(stream: IO[bytes], suffix: str, encoding: str) -> FileText:
    """Extract a file's text. `suffix` is a key of `EXTRACTORS`. The caller adds the file's name to any error."""
    if len(data := stream.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_FILE_BYTES // 10**6} MB.")
    try:
        return EXTRACTORS[suffix](data, encoding)
    except (InputError, UnicodeError, MemoryError, ImportError):
        raise
    except Exception as error:  # The parsers' errors share no base class.
        raise InputError(f"it is damaged, or is not a {suffix} file ({first_line(error)}).") from None


def _pdf(data: bytes, _: str) -> FileText:
    from .pdf_files import read_pages

    texts, scanned = read_pages(data)
    return FileText("".join(texts), (0, *accumulate(map(len, texts[:-1]))), scanned_pages=scanned)


def _word(data: bytes, _: str) -> FileText:
    from .word_files import word_as_html

    if data.startswith(_OFFICE_MAGIC):
        raise InputError("it is encrypted, or in Word's old format. Save a copy as .docx, without a password.")
    archive = _archive(data)
    _require_small(
        sum(member.file_size for member in archive.infolist() if member.filename.endswith((".xml", ".rels")))
    )
    return _more_than_pictures(_text_of_html(word_as_html(archive)), archive)


def _epub(data: bytes, _: str) -> FileText:
    """Extract the text of an EPUB's chapters, in the order of its spine."""
    from .html_styles import class_styles

    archive = _archive(data)
    sheets = {member.filename: member.file_size for member in archive.infolist() if member.filename.endswith(".css")}

    @cache
    def styles_in(name: str) -> dict[str, str]:
        return class_styles(archive.read(name).decode(errors="replace")) if name in sheets else {}

    def chapter(name: str) -> FileText:
        return _xhtml(archive.read(name), "utf-8", lambda link: styles_in(_beside(name, link)))

    def elements(name: str, tag: str) -> list[dict[str, str]]:
        _require_small(archive.getinfo(name).file_size)
        return [element.attrib for element in ElementTree.fromstring(archive.read(name)).iterfind(f".//{{*}}{tag}")]

    package = elements("META-INF/container.xml", "rootfile")[0]["full-path"]
    links = {item["id"]: item["href"] for item in elements(package, "item")}
    spine = (links[item["idref"]] for item in elements(package, "itemref"))
    chapters = [_beside(package, link) for link in spine]
    listing = "META-INF/encryption.xml"  # It may list only fonts.
    encrypted = elements(listing, "CipherReference") if listing in archive.namelist() else []
    if any(unquote(item["URI"]) in chapters for item in encrypted):
        raise InputError("it is encrypted, as with DRM.")
    _require_small(sum(archive.getinfo(name).file_size for name in chapters) + sum(sheets.values()))
    return _more_than_pictures(_joined(map(chapter, chapters)), archive)


def _beside(name: str, link: str) -> str:
    """The member of an archive that a link in the member `name` points to."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(name), unquote(link)))


def _html(data: bytes, encoding: str, linked: Linked = lambda _: {}) -> FileText:
    """Extract the text of an HTML page. `encoding` is tried first, and then the encoding that the page declares."""
    _require_small(len(data))
    try:
        markup = data.decode(encoding)
    except UnicodeDecodeError:
        return _text_of_html(data, linked)
    if "\0" in markup:
        raise InputError(HOLDS_NUL)
    return _text_of_html(data if markup.isascii() and data.isascii() else markup.removeprefix("\ufeff"), linked)


def _xhtml(data: bytes, encoding: str, linked: Linked = lambda _: {}) -> FileText:
    """Extract the text of XHTML, in which an HTML parser would misread `<title/>` and CDATA sections."""
    data = re.sub(rb"<(?!br\b)([\w:-]++)([^<>]*)/>", rb"<\1\2></\1>", data)
    data = re.sub(
        rb"(?s)<!\[CDATA\[(.*?)(?:]]>|\Z)", lambda x: x[1].replace(b"&", b"&amp;").replace(b"<", b"&lt;"), data
    )
    return _html(data, encoding, linked)


def _text_of_html(markup: str | bytes, linked: Linked = lambda _: {}) -> FileText:
    import turbohtml

    from .html_text import HEADING_MARK, marked_text

    in_xml = isinstance(markup, bytes) and re.match(rb"<\?xml[^>]*encoding=[\"'](?!utf)([\w-]+)", markup, re.IGNORECASE)
    page = turbohtml.parse(markup, encoding=in_xml[1].decode() if in_xml else None, positions=False)
    if isinstance(markup, bytes) and page.encoding_confidence != "certain" and not markup.isascii():
        raise UnicodeError("The page declares no encoding.")
    parts = marked_text(page, linked).split(HEADING_MARK)
    starts = list(accumulate(map(len, parts)))
    headings = ((starts[at - 1], " ".join(parts[at].split())) for at in range(1, len(parts), 2))
    return FileText("".join(parts), headings=tuple(headings))


def _more_than_pictures(found: FileText, archive: zipfile.ZipFile) -> FileText:
    pictures = sum(
        bool(re.search(r"(?<!thumbnail)\.(png|jpe?g|gif|tiff?|emf)$", x.lower())) for x in archive.namelist()
    )
    if len(found.text.split()) < pictures:
        raise InputError(f"it holds {pictures} picture(s), and little or no text. Run it through OCR first.")
    return found


def _joined(chapters: Iterable[FileText]) -> FileText:
    texts: list[str] = []
    headings: list[Heading] = []
    length = 0
    for chapter in chapters:
        headings += [(length + start, words) for start, words in chapter.headings]
        texts.append(chapter.text.rstrip() + "\n\n")
        length += len(texts[-1])
    return FileText("".join(texts), headings=tuple(headings))


def _archive(data: bytes) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(io.BytesIO(data))
    if any(member.flag_bits & 1 for member in archive.infolist()):
        raise InputError("it is encrypted. Save a copy without the password.")
    return archive


def _require_small(markup_bytes: int) -> None:
    if markup_bytes > MAX_MARKUP_BYTES:
        raise InputError(f"its markup is larger than the limit of {MAX_MARKUP_BYTES // 10**6} MB. Split it.")


EXTRACTORS: dict[str, Callable[[bytes, str], FileText]] = {
    ".pdf": _pdf,
    ".docx": _word,
    ".epub": _epub,
    ".xhtml": _xhtml,
    **dict.fromkeys((".html", ".htm"), _html),
}
