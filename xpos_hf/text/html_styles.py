"""The CSS styles that change a page's text. Word processors export exponents and struck text as styled spans.

Only a style sheet's rules for a single class count, such as `.c3` or `span.c3`, since word processors write those.
"""

import re

from turbohtml import Element
from turbohtml.cssom import StyleSheet

# For each class, or `tag.class`, its declarations in lower case and without spaces.
ClassStyles = dict[str, str]

_LONGEST_STYLE = 1000  # It is searched again for each element of the class.
_ONE_CLASS = re.compile(r"\s*(\w*\.[\w-]+)\s*")
_LOOKS_LIKE = {
    "sup": re.compile(r"vertical-align:super"),
    "sub": re.compile(r"vertical-align:sub"),
    "s": re.compile(r"text-decoration[\w-]*:[^;]{0,80}line-through"),
}
_SMALL_AND_MOVED = re.compile(r"(?=.*font-size:(?:0?\.\d+em|\d\d%)).*(?<![\w-])top:(-?)0?\.\d+em")


def class_styles(sheet: str) -> ClassStyles:
    """A sheet's `display: none` is left out: scripts often undo it, as for tabs, and no text may be lost."""
    styles: ClassStyles = {}
    for rule in StyleSheet(sheet).rules:
        declarations = _compact(rule.style.text).replace("display:none", "")
        for selector in filter(None, map(_ONE_CLASS.fullmatch, rule.selector_text.split(","))):
            styles[selector[1]] = (styles.get(selector[1], "") + declarations + ";")[-_LONGEST_STYLE:]
    return styles


def style_of(element: Element, styles: ClassStyles) -> str:
    """Return an element's CSS declarations, from its classes and its `style` attribute."""
    classes = (element.attr("class") or "").split() if styles else ()
    of_classes = "".join(styles.get(f"{tag}.{name}", "") for name in classes for tag in ("", element.tag))
    return of_classes + _compact(element.attr("style") or "")


def apparent_tag(tag: str, style: str) -> str:
    """`sup`, `sub` or `s` for a span that is styled like one, and otherwise the `tag` itself."""
    if not style or tag not in ("span", "a"):
        return tag
    if moved := _SMALL_AND_MOVED.match(style):  # As LibreOffice writes them.
        return "sup" if moved[1] else "sub"
    return next((name for name, pattern in _LOOKS_LIKE.items() if pattern.search(style)), tag)


def _compact(declarations: str) -> str:
    return "".join(declarations.lower().split())
