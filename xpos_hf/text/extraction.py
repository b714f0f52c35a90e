"""The text of PDF, Word, EPUB and HTML files, for chats and for training. Each library loads on first use."""

import io
import posixpath
import re
import zipfile
from collections.abc import Callable, Iterable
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

UNREADABLE = (".zip", ".tar", ".tgz", ".7z", ".rar", ".doc", ".xls", ".xlsx", ".pptx", ".odt", ".mobi")

HOLDS_NUL = "it holds NUL bytes, so it is not text in this encoding. Try --encoding utf-16-le or utf-16-be."

Heading = tuple[int, str]  # The character where it starts, and its words.


class FileText(NamedTuple):
    text: str
    pages: tuple[int, ...] = ()  # The character where each starts.
    headings: tuple[Heading, ...] = ()
    scanned_pages: int = 0  # Those with an image and no text.


def extract(stream: IO[bytes], suffix: str, encoding: str) -> FileText:
    """`suffix` is one of `EXTRACTORS`. An error does not name the file."""
    if len(data := stream.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_FILE_BYTES // 10**6} MB.")
    try:
        return EXTRACTORS[suffix](data, encoding)
    except (InputError, UnicodeError, MemoryError, ImportError):
        raise
    except Exception as error:  # The parsers' errors share no base class.
        raise InputError(f"it is damaged, or is no {suffix} file ({first_line(error)}).") from None


def _pdf(data: bytes, _: str) -> FileText:
    import pypdfium2
    from pypdfium2 import raw

    try:
        pdf = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise InputError("it is encrypted. Save a copy without the password.") from None
        raise
    texts = []
    scanned = 0
    with pdf:
        for page in pdf:
            # PDFium has a code of its own for a hyphen at a line's end.
            text = page.get_textpage().get_text_bounded().replace("\x02", "-\n").replace("\0", "")
            texts.append(text.replace("\r\n", "\n") + "\n")
            scanned += not text.strip() and any(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
            page.close()
    if 2 * scanned > len(texts):
        raise InputError(f"it is a scan: {scanned} of its {len(texts)} page(s) have no text. Run it through OCR first.")
    return FileText("".join(texts), (0, *accumulate(map(len, texts[:-1]))), scanned_pages=scanned)


def _word(data: bytes, _: str) -> FileText:
    """By way of HTML, which keeps a table's rows, the headings and the footnotes."""
    import mammoth

    if data.startswith(_OFFICE_MAGIC):
        raise InputError("it is encrypted, or in Word's old format. Save a copy as .docx, without a password.")
    archive = _archive(data)
    _require_small(
        sum(member.file_size for member in archive.infolist() if member.filename.endswith((".xml", ".rels")))
    )
    return _text_of_html(mammoth.convert_to_html(io.BytesIO(data), convert_image=lambda _: []).value)


def _epub(data: bytes, _: str) -> FileText:
    """Its chapters, in the order of its spine."""
    archive = _archive(data)

    def elements(name: str, tag: str) -> list[dict[str, str]]:
        _require_small(archive.getinfo(name).file_size)
        return [element.attrib for element in ElementTree.fromstring(archive.read(name)).iterfind(f".//{{*}}{tag}")]

    package = elements("META-INF/container.xml", "rootfile")[0]["full-path"]
    links = {item["id"]: unquote(item["href"]) for item in elements(package, "item")}
    spine = (links[item["idref"]] for item in elements(package, "itemref"))
    chapters = [posixpath.normpath(posixpath.join(posixpath.dirname(package), link)) for link in spine]
    listing = "META-INF/encryption.xml"  # It may list only fonts.
    encrypted = elements(listing, "CipherReference") if listing in archive.namelist() else []
    if any(unquote(item["URI"]) in chapters for item in encrypted):
        raise InputError("it is encrypted, as with DRM.")
    _require_small(sum(archive.getinfo(name).file_size for name in chapters))
    return _joined(_html(archive.read(name), "utf-8") for name in chapters)


def _html(data: bytes, encoding: str) -> FileText:
    _require_small(len(data))
    declared = re.search(rb"<(?:meta[^>]*charset|\?xml[^>]*encoding)=[\"']?([\w-]+)", data[:2048], re.IGNORECASE)
    if "\0" in (markup := data.decode(declared[1].decode() if declared else encoding)):
        raise InputError(HOLDS_NUL)
    return _text_of_html(markup.removeprefix("\ufeff"))


def _text_of_html(markup: str) -> FileText:
    from inscriptis import get_annotated_text
    from inscriptis.css_profiles import CSS_PROFILES
    from inscriptis.model.config import ParserConfig

    rules = {f"h{level}": ["heading"] for level in range(1, 7)}
    found = get_annotated_text(markup, ParserConfig(CSS_PROFILES["strict"], annotation_rules=rules))
    text = found.get("text", "")
    headings = [(start, " ".join(text[start:stop].split())) for start, stop, _ in found.get("label", ())]
    return FileText(text, headings=tuple(sorted(heading for heading in headings if heading[1])))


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
    **dict.fromkeys((".html", ".htm", ".xhtml"), _html),
}
