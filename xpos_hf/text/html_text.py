"""The text that a browser shows of a parsed HTML page. Word and EPUB files become text by way of HTML too.

Ready-made converters either imitate a page's layout or join the words of neighbouring elements, hence these rules.
"""

import re
from collections.abc import Callable, Iterator

from turbohtml import Document, Element, Node, Text

from ..errors import InputError
from .html_styles import ClassStyles, apparent_tag, class_styles, style_of

# Marks for the breaks between words, lines and paragraphs, of which a run becomes one. Python counts all as whitespace.
_SPACE, _LINE, _FORCED_LINE, _PARAGRAPH = _BREAKS = "\x1c\x1d\x1e\x1f"
_RUN_OF_BREAKS = re.compile(f"[{_BREAKS}]+")
_WHITESPACE = re.compile(r"\s+")

# It stands before and after a heading. An HTML parser never leaves this character in text.
HEADING_MARK = "\0"

_HEADINGS = {f"h{level}" for level in range(1, 7)}
_SET_APART = {
    _SPACE: "button label legend option td text textarea th",
    _LINE: "address article aside caption center dd details dialog div dt fieldset figcaption footer form header "
    "hgroup li main menu mtr nav ol search section summary tr ul",
    _PARAGRAPH: "blockquote dl figure h1 h2 h3 h4 h5 h6 hr listing p pre table xmp",
}
_BREAK_AROUND = {tag: mark for mark, tags in _SET_APART.items() for tag in tags.split()}
# Pronunciation guides (`rt`) are left out, since they would split their word.
_NOT_SHOWN = re.compile("annotation(-xml)?|datalist|desc|head|iframe|noscript|rp|rt|script|style|template|title")
_PREFORMATTED = {"listing", "pre", "textarea", "xmp"}
_AROUND = {"del": "~~{}~~", "s": "~~{}~~", "strike": "~~{}~~", "q": "“{}”", "msqrt": "√({})"}
_FORMULAS = {"mfrac": "({})/({})", "msup": "{}^({})", "msub": "{}_({})", "mroot": "({})^(1/{})"}
_FORMULAS |= dict.fromkeys(("msubsup", "munderover"), "{}_({})^({})")

_SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}

# A longer cell keeps its line breaks, since it is more likely a page's column than a value.
_LONGEST_VALUE = 500
MAX_REPEATED_CHARACTERS = 10_000_000


def marked_text(page: Document, linked: Callable[[str], ClassStyles]) -> str:
    """Return a page's text, with `HEADING_MARK` around each heading. `linked` loads a style sheet by its URL."""
    styles: ClassStyles = {}
    for sheet in page.select("link[rel=stylesheet], style"):
        styles |= class_styles(sheet.text) if sheet.tag == "style" else linked(sheet.attr("href") or "")

    def whitespace(breaks: re.Match[str]) -> str:
        if _PARAGRAPH in breaks[0] or breaks[0].count(_FORCED_LINE) > 1:
            return "\n\n"
        return "\n" if breaks[0].strip(_SPACE) else " "

    return _RUN_OF_BREAKS.sub(whitespace, _Renderer(styles).text_of(page.root).strip(_BREAKS)).replace("\xad", "")


class _Renderer:
    def __init__(self, styles: ClassStyles) -> None:
        self._styles = styles
        self._repeated = 0

    def text_of(self, node: Node | None, is_preformatted: bool = False) -> str:
        """Return a node's text. This recurses once for each level of nesting, which the parser limits to 512."""
        if isinstance(node, Text):
            return node.text if is_preformatted else _WHITESPACE.sub(_SPACE, node.text)
        if not isinstance(node, Element) or _is_hidden(node):
            return ""
        tag = node.tag
        style = style_of(node, self._styles)
        # A floating block is mostly a word's large first letter.
        is_block = style and re.search("display:(block|flex|grid)", style) and "float:left" not in style
        around = _BREAK_AROUND.get(tag) or (_LINE if is_block else "")
        if tag in ("thead", "tbody", "tfoot"):
            return _LINE + _LINE.join(self._rows(node)) + _LINE
        is_preformatted = is_preformatted or tag in _PREFORMATTED or "white-space:pre" in style
        parts = []
        for child in node.children:
            parts.append(self.text_of(child, is_preformatted))
        if style and re.search("display:(inline-)?(flex|grid)", style):  # Each child has a box of its own.
            parts = [part + _SPACE for part in parts]
        return around + _element(node, apparent_tag(tag, style), parts) + around

    def _rows(self, section: Element) -> Iterator[str]:
        """A line for each row of a table. A cell that is merged over several rows is repeated in each."""
        merged: dict[int, tuple[int, str]] = {}  # By column: how many more rows it covers, and its text.
        for row in section.children:
            if not isinstance(row, Element) or row.tag != "tr" or _is_hidden(row):
                yield self.text_of(row)
                continue
            cells = {column: text for column, (_, text) in merged.items()}
            self._count_repeats(sum(map(len, cells.values())) + max(cells, default=0))
            merged = {column: (rows - 1, text) for column, (rows, text) in merged.items() if rows > 1}
            column = 0
            for cell in row.children:
                text = self.text_of(cell).strip(_BREAKS)
                if not text and _tag(cell) not in ("td", "th"):
                    continue
                while column in cells:
                    column += 1
                width = min(_number(cell, "colspan", 1), 1000) or 1
                self._count_repeats(3 * (width - 1))
                own = dict.fromkeys(range(column, column + width), "")
                own[column] = _WHITESPACE.sub(_SPACE, text) if len(text) <= _LONGEST_VALUE else text
                cells |= own
                if (rows := _number(cell, "rowspan", 1)) != 1:  # 0 is all that remain.
                    merged |= {at: ((rows or 2**31) - 1, text) for at, text in own.items()}
            last = max((column for column, text in cells.items() if text), default=-1)
            yield f"{_SPACE}|{_SPACE}".join(cells.get(column, "") for column in range(last + 1))

    def _count_repeats(self, characters: int) -> None:
        self._repeated += characters
        if self._repeated > MAX_REPEATED_CHARACTERS:
            raise InputError(f"its merged cells repeat more than {MAX_REPEATED_CHARACTERS:,} characters. Split it.")


def _is_hidden(element: Element) -> bool:
    is_closed = element.tag == "dialog" and element.attr("open") is None
    has_attribute = element.attr("hidden") not in (None, "until-found")
    has_style = "display:none" in style_of(element, {})
    return bool(_NOT_SHOWN.fullmatch(element.tag)) or is_closed or has_attribute or has_style


def _tag(node: Node | None) -> str:
    return node.tag if isinstance(node, Element) else ""


def _element(element: Element, tag: str, parts: list[str]) -> str:
    """Format an element's text. `tag` is the tag that it is styled like, and `parts` has the text of each child."""
    text = "".join(_with_markers(element, parts) if tag in ("ol", "ul") else parts)
    words = text.strip(_BREAKS)
    if tag in _FORMULAS and len(operands := [x for x in parts if x.strip()]) == _FORMULAS[tag].count("{}"):
        return _FORMULAS[tag].format(*operands)
    if tag in _HEADINGS and words:
        return HEADING_MARK + words.replace(HEADING_MARK, "") + HEADING_MARK
    if tag in _AROUND and words:
        is_replaced = _tag(element.next_sibling) == "ins"
        return text.replace(words, _AROUND[tag].format(words), 1) + _SPACE * is_replaced
    if tag in ("sup", "sub") and words:
        return text.replace(words, _raised(words) if tag == "sup" else _lowered(words), 1)
    if tag in ("input", "select", "img"):
        shown = _value(element)
        return shown if tag == "img" and len(shown) <= 1 else _SPACE + shown + _SPACE  # One letter is an initial.
    if tag in _PREFORMATTED:
        return text.rstrip("\n")
    return _FORCED_LINE if tag == "br" else text


def _raised(text: str) -> str:
    """Format a superscript. An exponent gets a caret, but an ordinal's ending or a sign such as † does not."""
    if re.fullmatch(r"st|nd|rd|th|[^\w+−–(-].*", text):
        return text
    return f"^{text}" if re.fullmatch(r"[+−–-]?\w*", text) else f"^({text})"


def _lowered(text: str) -> str:
    return text.translate(_SUBSCRIPTS) if text.isdigit() else f"_{text}"


def _value(control: Element) -> str:
    """What a form's field holds, or the description of a picture."""
    kind = (control.attr("type") or "").lower()
    if control.tag == "select":
        return ", ".join(x.text.strip() for x in control.select("option[selected]") or control.select("option")[:1])
    if kind in ("checkbox", "radio"):
        return "☒" if control.checked else "☐"
    return "" if kind in ("hidden", "password") else control.attr("alt") or control.attr("value") or ""


def _with_markers(items: Element, parts: list[str]) -> list[str]:
    """A list's parts, with a bullet or a number before each item."""
    shown = {at: child for at, child in enumerate(items.children) if _tag(child) == "li" and parts[at]}
    step = 1 if items.attr("reversed") is None else -1
    number = _number(items, "start", 1 if step == 1 else len(shown))
    for at, item in shown.items():
        number = _number(item, "value", number)
        marker = "*" if items.tag == "ul" else f"{numeral(number, items.attr('type') or '1')}."
        parts[at] = _LINE + marker + _SPACE + parts[at].strip(_BREAKS) + _LINE
        number += step
    return parts


def numeral(number: int, kind: str) -> str:
    """Format a list item's number. `kind` is the list's `type`: `1`, `a`, `A`, `i` or `I`."""
    if kind not in ("a", "A", "i", "I") or not 0 < number < 4000:
        return str(number)
    text = ""
    for letters, value in _ROMAN.items() if kind in "iI" else ():
        text += letters * (number // value)
        number %= value
    while number:
        number, letter = divmod(number - 1, 26)
        text = chr(ord("a") + letter) + text
    return text.upper() if kind.isupper() else text


def _number(node: Node, attribute: str, default: int) -> int:
    value = node.attr(attribute) if isinstance(node, Element) else None
    digits = value and re.match(r"\s*(\d{1,9})", value)
    return int(digits[1]) if digits else default
