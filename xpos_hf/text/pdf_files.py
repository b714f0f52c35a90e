"""The text of a PDF's pages, with what was typed into their forms."""

import ctypes
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from statistics import mode
from typing import Any

import pypdfium2
from pypdfium2 import raw

from ..errors import InputError

# A page that is mostly a picture counts as a scan if it has fewer letters than this, stamps on other pages aside.
_FEWEST_LETTERS = 60
_LONGEST_STAMP = 1000
# A page without text counts as one if it has a picture, or so many shapes that they may be letters.
_FEWEST_SHAPES = 20

Box = tuple[float, float, float, float]  # Left, bottom, right, top.

_TICKED = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_UNMAPPED = re.compile(r"[\x01-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")
_NUMBER = re.compile(r"\d[\d−–-]*\d")


def read_pages(data: bytes) -> tuple[list[str], int]:
    """Each page's text, and how many pages are scans."""
    try:
        pdf = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise InputError("it is encrypted. Save a copy without the password.") from None
        raise
    texts = []
    pictured = []
    with pdf:
        if pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:
            raise InputError("it is a dynamic XFA form. Print it to a new PDF.")
        pdf.init_forms()
        for page in pdf:
            texts.append(_text_of(page) + "\n")
            pictured += [texts[-1]] * _is_a_picture(page, texts[-1])
            page.close()
    lines = [{re.sub(r"[\W\d]", "", line) for line in text.splitlines()} for text in pictured]
    repeats = Counter(line for page in lines for line in page)
    scanned = sum(sum(len(line) for line in page if repeats[line] == 1) < _FEWEST_LETTERS for page in lines)
    if 2 * scanned > len(texts):
        raise InputError(
            f"it is a scan: {scanned} of its {len(texts)} page(s) have little or no text. Run it through OCR first."
        )
    if 4 * sum(len(_UNMAPPED.findall(text)) for text in texts) > sum(map(len, texts)):
        raise InputError("its fonts do not say which letters they show. Run it through OCR first.")
    return texts, scanned


def _text_of(page: Any) -> str:
    """PDFium keeps the order of words only if they stand upright, so the page is turned to suit its text."""
    page.set_rotation(0)
    characters = page.get_textpage()
    count = characters.count_chars()
    angles = (raw.FPDFText_GetCharAngle(characters, at) for at in range(0, count, count // 16 + 1))
    turns = mode([round(angle / (math.pi / 2)) % 4 for angle in angles] or [0])
    if turns:
        page.set_rotation(-turns % 4 * 90)
        characters = page.get_textpage()
    # PDFium counts in UTF-16, so a character that takes two units is padded.
    text = re.sub("[\U00010000-\U0010ffff]", "\\g<0>\0", characters.get_text_range())

    def box(at: int) -> Box:
        return characters.get_charbox(raw.FPDFText_GetCharIndexFromTextIndex(characters, at), loose=True)

    def size(at: int) -> float:
        left, bottom, right, top = box(at)
        return right - left if turns % 2 else top - bottom

    def with_exponent(number: re.Match[str]) -> Iterator[tuple[int, str]]:
        """Smaller digits at a number's end are an exponent, or a subscript if they stand lower."""
        first, stop = number.span()
        if size(stop - 1) < (smaller := 0.85 * size(first)):
            at = next(at for at in range(first, stop) if size(at) < smaller)
            yield at, "_" if not turns and box(at)[1] < box(first)[1] else "^"

    added = [insertion for number in _NUMBER.finditer(text) for insertion in with_exponent(number)]
    if filled := list(_filled_in(page)):
        ends = {word.end(): box(word.end() - 1) for word in re.finditer(r"[^\s\0]+", text)}
        for field, value in filled:
            label = min(ends, key=lambda end: _distance(ends[end], field), default=0)
            added.append((label, f" {value} "))
    added.sort(key=lambda insertion: insertion[0])
    starts = [0, *(at for at, _ in added)]
    text = "".join(text[start:at] + more for start, (at, more) in zip(starts, [*added, (len(text), "")], strict=True))
    # PDFium has a code of its own for a hyphen at a line's end.
    return text.replace("\ufffe", "-\n").replace("\0", "").replace("\r\n", "\n")


def _distance(word_end: Box, field: Box) -> float:
    """A field's value follows the word that ends nearest to its left on the same line, or else one above or beside."""
    left, bottom, _, top = field
    height = (word_end[1] + word_end[3]) / 2
    if bottom <= height <= top and word_end[0] <= left:
        return -1 / (1 + left - word_end[0])
    return 20 * max(bottom - height, height - top, 0) + abs(word_end[2] - left)


def _filled_in(page: Any) -> Iterator[tuple[Box, str]]:
    """The place and the text of each form field and of each note that was typed onto the page."""
    form = page.formenv
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        value = ""
        if kind == raw.FPDF_ANNOT_FREETEXT:
            value = _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
        elif kind == raw.FPDF_ANNOT_WIDGET and form and raw.FPDFAnnot_GetFormFieldType(form, annotation) in _TICKED:
            value = "☒" if raw.FPDFAnnot_IsChecked(form, annotation) else "☐"
        elif kind == raw.FPDF_ANNOT_WIDGET and form:
            value = _string(raw.FPDFAnnot_GetFormFieldValue, form, annotation)
        is_shown = not raw.FPDFAnnot_GetFlags(annotation) & (raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW)
        raw.FPDFAnnot_GetRect(annotation, place := raw.FS_RECTF())
        raw.FPDFPage_CloseAnnot(annotation)
        if is_shown and value.strip():
            yield (place.left, min(place.bottom, place.top), place.right, max(place.bottom, place.top)), value


def _string(getter: Callable[..., int], *arguments: object) -> str:
    buffer = (ctypes.c_ushort * (getter(*arguments, None, 0) // 2))()
    getter(*arguments, buffer, ctypes.sizeof(buffer))
    return "\n".join(bytes(buffer).decode("utf-16-le", "replace").rstrip("\0").splitlines())


def _is_a_picture(page: Any, text: str) -> bool:
    """Whether a page's content is in pictures, and OCR has not laid invisible text over them."""
    if not text.strip():
        objects = list(islice(page.get_objects(), _FEWEST_SHAPES))
        return len(objects) == _FEWEST_SHAPES or any(x.type == raw.FPDF_PAGEOBJ_IMAGE for x in objects)
    if len(text) > _LONGEST_STAMP:
        return False
    modes = map(raw.FPDFTextObj_GetTextRenderMode, page.get_objects([raw.FPDF_PAGEOBJ_TEXT]))
    area = sum(map(_area, page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])))
    return 2 * area > math.prod(page.get_size()) and raw.FPDF_TEXTRENDERMODE_INVISIBLE not in modes


def _area(picture: Any) -> float:
    """A picture is a unit square, which its own matrix and those of the forms around it transform."""
    a, b, c, d, _, _ = picture.get_matrix().get()
    return abs(a * d - b * c) * (_area(picture.container) if picture.container else 1)
