"""A Word file as HTML. The `anydoc` library reads it, after what that library would drop is rewritten as plain runs."""

import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from html import escape, unescape
from typing import Any

import anydoc
from lxml import etree

from ..errors import InputError
from .html_text import numeral

_WITH_TEXT = re.compile(r"word/(document|footnotes|endnotes|header|footer|comments)\d*\.xml")

# The library's limit for one part of a file. It is checked here too, so that a refusal is quick.
MAX_NODES = 2_000_000

# Unicode's noncharacters, which carry the tags for raised and lowered text through the library.
_MARKS = {"superscript": "\ufdd0\ufdd1", "subscript": "\ufdd2\ufdd3"}
_TAGS = dict(zip(range(0xFDD0, 0xFDD4), ("<sup>", "</sup>", "<sub>", "</sub>"), strict=True))

# What the codes of two symbol fonts show.
_FONTS = {
    "Symbol": dict(
        zip(
            "abcdefghijklmnopqrstuvwxyzDFGLPQSWXY£¥®°±³´¹»",
            "αβχδεφγηιϕκλμνοπθρστυϖωξψζΔΦΓΛΠΘΣΩΞΨ≤∞→°±≥×≠≈",
            strict=True,
        )
    ),
    "Wingdings": dict(zip("¨oýþûüàè", "☐☐☒☑✗✓→→", strict=True)),
}
_OFF = ("0", "false", "off")
_LIST_TYPES = {"lower_alpha": "a", "upper_alpha": "A", "lower_roman": "i", "upper_roman": "I"}


def word_as_html(archive: zipfile.ZipFile) -> str:
    """Headers come before the body, and footers, comments and notes after it."""
    rewritten, expected = _rewritten(archive)
    try:
        document = anydoc.to_document(rewritten, "docx")
    except anydoc.ResourceLimitError as error:
        raise InputError(f"it is too large to read ({error}). Split it.") from None
    numbers = {note.id: f"[{number}]" for number, note in enumerate(document.notes, 1)}
    notes = (_labelled(numbers[note.id], note.blocks, numbers) for note in document.notes)
    html = "".join([*_blocks(document.blocks, numbers), *notes]).translate(_TAGS)
    # The library passes over what it does not know in silence, so count the letters.
    missing = expected - Counter(unescape(re.sub("<[^>]*>", "", html)))
    if count := sum(count for character, count in missing.items() if character.isalnum()):
        raise InputError(f"{count:,} letters of its text are in a part that cannot be read. Save it as PDF.")
    return re.sub(r"</(su[bp]|s)><\1>", "", html)


def _rewritten(archive: zipfile.ZipFile) -> tuple[bytes, Counter[str]]:
    """The file without pictures and with its margins' text in the body, and the characters of that body."""
    parts = {name: archive.read(name) for name in archive.namelist() if name.endswith((".xml", ".rels"))}
    if any(data.count(b"<") - data.count(b"</") > MAX_NODES for data in parts.values()):
        raise InputError(f"its markup has more than the limit of {MAX_NODES:,} nodes. Split it.")
    parser = etree.XMLParser(resolve_entities=False, huge_tree=True)
    roots = {name: etree.fromstring(parts[name], parser) for name in sorted(filter(_WITH_TEXT.match, parts))}
    [body] = [root.find("{*}body") for name, root in roots.items() if "document" in name]
    distinct = {(name[:9], *root.itertext()): root for name, root in roots.items()}.values()
    body[:0] = [block for root in distinct for block in root if root.tag.endswith("}hdr")]
    body.extend([block for root in distinct for block in root if root.tag.endswith("}ftr")])
    body.extend([block for root in distinct for block in root.iterfind("{*}comment/*")])
    styles = etree.fromstring(parts.get("word/styles.xml", "<styles/>"), parser)
    with zipfile.ZipFile(rewritten := io.BytesIO(), "w") as target:
        for name, data in parts.items():
            target.writestr(name, etree.tostring(_simplified(roots[name], styles)) if name in roots else data)
    return rewritten.getvalue(), Counter("".join(text.text or "" for text in body.iter(_word(body) + "t")))


def _simplified(root: Any, styles: Any) -> Any:
    """Change a part to what Word shows of it, with tracked changes accepted."""
    w = _word(root)
    if root.find(f".//{w}altChunk") is not None:
        raise InputError("some of its text is in an embedded file. Open it in Word, and save it again.")
    hidden = [x.getparent().getparent() for x in root.iter(f"{w}vanish") if x.get(f"{w}val") not in _OFF]
    hidden += [x.getparent().getparent() for x in root.iterfind(f".//{w}trPr/{w}del")]
    # Word stores a text box twice, the second time for older programs.
    hidden += [x for x in root.iter("{*}Fallback") if x.getparent().find("{*}Choice//" + w + "t") is not None]
    for element in (x for x in hidden if x.tag != f"{w}pPr"):
        element.clear()
    etree.strip_elements(root, *(w + name for name in ("rt", "rubyPr", "sdtPr", "sdtEndPr", "moveFrom")))
    etree.strip_tags(root, *(w + name for name in ("sdt", "sdtContent", "customXml")))
    for element in list(root.iter(*(w + name for name in ("noBreakHyphen", "sym", "ruby")))):
        _make_text(element, _shown_by(element, w), w)
    for field in list(root.iterfind(f".//{w}fldChar/{w}ffData")):
        field.getparent().addprevious(_make_text(root.makeelement("t"), _shown_by(field, w), w))
    raised = {x.getparent().getparent().get(f"{w}styleId"): x.get(f"{w}val") for x in styles.iter(f"{w}vertAlign")}
    for setting in root.iter(f"{w}vertAlign", f"{w}rStyle"):
        value = setting.get(f"{w}val")
        for text in setting.getparent().getparent().iterchildren(f"{w}t"):
            if (marks := _MARKS.get(raised.get(value, value))) and text.text and text.text[-1] != marks[1]:
                text.text = text.text.join(marks)
    return root


def _shown_by(element: Any, w: str) -> str:
    """The text of a special character, a ruby's base, or a form's check box or drop-down list."""
    values = {etree.QName(x).localname: x.get(f"{w}val", "1") for x in element.iter(f"{w}*")}
    if "sym" in values:
        code = int(element.get(f"{w}char", "20"), 16)
        character = chr(code - 0xF000 if 0xF020 <= code <= 0xF0FF else code)
        return _FONTS.get(element.get(f"{w}font"), {}).get(character, character if code < 0xF000 else "\ufffd")
    if "checkBox" in values:
        return "☐" if values.get("checked", values.get("default", "0")) in _OFF else "☒"
    if "listEntry" in values:
        return element.findall(f".//{w}listEntry")[int(values.get("result", values.get("default", 0)))].get(f"{w}val")
    return "-" if "noBreakHyphen" in values else "".join(text.text or "" for text in element.iter(f"{w}t"))


def _make_text(element: Any, text: str, w: str) -> Any:
    element.clear()
    element.tag = f"{w}t"
    element.text = text
    return element


def _word(element: Any) -> str:
    """The prefix of Word's own tags, which differs between its usual and its strict format."""
    return f"{{{etree.QName(element).namespace}}}"


def _blocks(blocks: Iterable[Any], notes: dict[str, str]) -> Iterator[str]:
    for block in blocks:
        if block.kind == "list":
            items = block.list
            for number, item in enumerate(items.items, items.start):
                usual = "*" if items.marker == "bullet" else f"{numeral(number, _LIST_TYPES.get(items.marker, '1'))}."
                yield _labelled(item.marker_label or usual, item.blocks, notes)
        elif block.kind == "table":
            yield "<table>" + "".join("<tr>" + "".join(_cells(row, notes)) for row in block.table.grid) + "</table>"
        elif block.kind == "block_quote":
            yield from _blocks(block.blocks, notes)
        else:
            tag = {"heading": "h1", "code_block": "pre"}.get(block.kind, "p")
            yield f"<{tag}>{escape(block.text or '')}{''.join(_inlines(block.content or (), notes))}</{tag}>"


def _labelled(label: str, blocks: Iterable[Any], notes: dict[str, str]) -> str:
    return f"<p>{escape(label)} {''.join(_blocks(blocks, notes)).removeprefix('<p>')}"


def _cells(row: Iterable[Any], notes: dict[str, str]) -> Iterator[str]:
    for cell in (slot.cell for slot in row if slot.kind == "origin"):
        yield f"<td rowspan={cell.row_span} colspan={cell.col_span}>{''.join(_blocks(cell.blocks, notes))}"


def _inlines(inlines: Iterable[Any], notes: dict[str, str]) -> Iterator[str]:
    for inline in inlines:
        text = escape(inline.text or notes.get(inline.note_id, ""))
        if inline.kind == "link":
            yield from _inlines(inline.content, notes)
        elif inline.kind == "text" and inline.style.strike:
            yield f"<s>{text}</s>"
        else:
            yield {"line_break": "<br>", "math": f"${text}$"}.get(inline.kind, text)
