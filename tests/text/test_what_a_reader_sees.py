"""The words that a person sees reach the model, in order and unjoined, or the file is refused with the cause."""

import io
import re
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from writing_documents import BOOK, cell, lines, paragraph, pdf, read, run, table, w, word

from xpos_hf.errors import InputError

BLOCKS = ["section", "article", "aside", "nav", "main", "header", "footer", "figure", "address", "fieldset", "center"]
BLOCKS += ["form", "dd", "dt", "li", "div", "h2", "pre"]
PAGES = {
    "<dl><dt>Floor 1<dd>200<dt>Floor 2<dd>300</dl>": "Floor 1\n200\nFloor 2\n300",
    "Price <del>100</del><ins>80</ins>, <s>5 </s>4": "Price ~~100~~ 80, ~~5~~ 4",
    "10<sup>6</sup> x<sup>n + 1</sup> H<sub>2</sub>O 1<sup>st</sup> 5<sup>[1]</sup>": "10^6 x^(n + 1) H₂O 1st 5[1]",
    "un<b>believ</b><!-- -->able <ruby>漢<rp>(<rt>kan<rp>)</ruby>字 lo<wbr>ng so&shy;ft": "unbelievable 漢字 long soft",
    "<img alt=T>he<img alt='a cat'>sat": "The a cat sat",
    "<title>no</title>one</body></html><p>two<table><td>three": "one\n\ntwo\n\nthree",
    "a<i hidden>no</i><i style='display: none'>no</i><template>no</template><dialog>no</dialog>": "a",
    "<i style='display:block'>a</i>b<br>c<br><br>d<pre>e\n    f  g\n</pre>": "a\nb\nc\n\nd\n\ne\n    f  g",
    "<ol start=3><li>a<li value=9>b<ol type=I start=14><li>c</ol><li>d</ol>": "3. a\n9. b\nXIV. c\n10. d",
    "<ol reversed type=a><li>x<li>y</ol><ul><li><p>z</ul>": "b. x\na. y\n* z",
    "Name<input value=Ada><input type=password value=no><select><option>no<option selected>Blue": "Name Ada Blue",
    "<input type=checkbox checked>Yes<input type=radio>No<button>Go</button>": "☒ Yes ☐ No Go",
    "<math><mfrac><mn>1</mn> <mn>2</mn></mfrac><annotation>no</annotation></math>": "(1)/(2)",
    "<table><caption>C<tr><td rowspan=2>A<td>1<td rowspan=0>Z<tr><td>2<tr><td colspan=2>B": (
        "C\nA | 1 | Z\nA | 2 | Z\nB | | Z"
    ),
    "10<span style='vertical-align: super'>6</span><p style='display:flex'><b>a</b><b>b</b>": "10^6\n\na b",
    "<style>.a, b{vertical-align:sub} span.b{text-decoration: line-through} .c{display:none}</style>"
    "H<span class='x a'>2</span>O <span class=b>100</span> <b class=c>80</b>": "H₂O ~~100~~ 80",
    "<style>.a{display:block} .b{float:left}</style><i class='a b'>T</i>he<i class=a>end": "The\nend",
    "<table><tr><td>1<td>2<td rowspan=2>Z<tr><td>3": "1 | 2 | Z\n3 | | Z",
    "<table><tr><td><p>a<p>b<td><table><td>c<td>d</table></table>": "a b | c | d",
}


@pytest.mark.parametrize("page", PAGES)
def test_html(page):
    assert read(page, ".html").text == PAGES[page]


@pytest.mark.parametrize("tag", ["div", "font", "b", "ul><li", "table><tr><td"])
def test_text_after_many_unclosed_tags_is_read(tag):
    text = read("".join(f"<{tag}>w{number} " for number in range(3000)), ".html").text
    assert re.findall(r"\w+", text) == [f"w{number}" for number in range(3000)]


def test_a_notebook_with_large_pictures_is_read_to_its_end():
    picture = f'<img src="data:image/png;base64,{"A" * 11_000_000}">'
    assert read(f"<p>one{picture}<p>two{picture}<p>three", ".html").text.split() == ["one", "two", "three"]


def test_a_long_cell_pads_no_other_and_keeps_its_headings():
    found = read(f"<table><tr><td><h1>Top</h1><p>{'word ' * 800}<td>b{'<tr><td>c<td>d' * 200}", ".html")
    assert len(found.text) < 5300
    assert found.headings == ((0, "Top"),)


@pytest.mark.parametrize("cells", [f"<td rowspan=9999>{'a' * 9999}{'<tr><td>b' * 9999}", "<td colspan=999>a" * 9999])
def test_merged_cells_cannot_swell_a_file_without_bound(cells):
    with pytest.raises(InputError, match="merged cells repeat more than"):
        read(f"<table><tr>{cells}", ".html")


@pytest.mark.parametrize(
    ("head", "saved_as", "given_as", "text"),
    [
        ("<meta charset=iso-8859-1>", "cp1252", "utf-8", "“Zoë” €"),
        ("<meta charset=gb2312>", "gbk", "utf-8", "朱镕基"),
        ("<meta charset=shift_jis>", "cp932", "utf-8", "①番"),
        ("<meta charset=iso-2022-jp>", "iso2022_jp", "utf-8", "日本"),
        ('<?xml version="1.0" encoding="iso-8859-2"?>', "iso8859_2", "utf-8", "Łódź"),
        ("", "utf-16", "utf-8", "Zoë"),
        ("", "utf-8-sig", "utf-8", "Zoë"),
        ("<meta charset=iso-8859-1>", "utf-8", "utf-8", "Zoë"),
        ("<meta charset=utf-8>", "cp1251", "cp1251", "кот"),
        ("<meta charset=iso-8859-1>", "cp1251", "cp1251", "кот"),
    ],
)
def test_encodings_are_a_browsers_unless_one_is_given(head, saved_as, given_as, text):
    assert read(f"{head}<p>{text}".encode(saved_as), ".html", given_as).text == text


def test_a_page_in_an_unknown_encoding_is_not_guessed():
    with pytest.raises(UnicodeError):
        read("<p>кот".encode("cp1251"), ".html")


def test_xhtml_has_empty_elements_and_cdata():
    page = '<html><head><title/><script src="a"/></head><body>a<br/>b&nbsp;<![CDATA[<c> & d]]></body></html>'
    assert read(page, ".xhtml").text == "a\nb <c> & d"
    assert read(BOOK.as_epub("a", {"b/c 9999.xhtml": page}), ".epub").text == "a\nb <c> & d\n\n"


def test_a_books_style_sheet_raises_an_exponent():
    page = '<link href="../styles/a.css" rel="stylesheet"/><p>10<span class="up">6</span></p>'
    with zipfile.ZipFile(book := io.BytesIO(BOOK.as_epub("a", {"b/c 9999.xhtml": page})), "a") as archive:
        archive.writestr("styles/a.css", ".up { font-size: 0.58em; position: relative; top: -0.33em }")
    assert read(book.getvalue(), ".epub").text == "10^6\n\n"


def item(text, level=0, series=1):
    return paragraph(text, settings=w("numPr", w("ilvl", val=level), w("numId", val=series)))


def level(index, kind, label, start=1):
    return w("lvl", w("start", val=start), w("numFmt", val=kind), w("lvlText", val=label), ilvl=index)


def field(code, shown="", data=""):
    marks = [w("r", w("fldChar", data * (kind == "begin"), fldCharType=kind)) for kind in ("begin", "separate", "end")]
    return marks[0] + w("r", w("instrText", code)) + (marks[1] + run(shown)) * bool(shown) + marks[2]


def control(content):
    return w("sdt", w("sdtPr"), w("sdtContent", content))


def math(text):
    return f"<m:r><m:t>{text}</m:t></m:r>"


RAISED = w("vertAlign", val="superscript")
BOX = w("txbxContent", paragraph("boxed"))
DRAWING = f"<wp:anchor><a:graphic><a:graphicData><wps:wsp><wps:txbx>{BOX}</wps:txbx></wps:wsp></a:graphicData></a:graphic></wp:anchor>"  # noqa: E501
TEXT_BOX = w(
    "r",
    f'<mc:AlternateContent><mc:Choice Requires="wps">{w("drawing", DRAWING)}</mc:Choice><mc:Fallback>',
    w("pict", f"<v:shape><v:textbox>{BOX}</v:textbox></v:shape>"),
    "</mc:Fallback></mc:AlternateContent>",
)
PARTS = {
    "numbering": w("abstractNum", level(0, "decimal", "%1."), level(1, "lowerLetter", "%1(%2)"), abstractNumId=1)
    + w("abstractNum", level(0, "upperRoman", "%1.", 4), abstractNumId=2)
    + "".join(w("num", w("abstractNumId", val=number), numId=number) for number in (1, 2)),
    "styles": w("style", w("name", val="Up"), w("rPr", RAISED), type="character", styleId="Up"),
}
CHOICES = w("ddList", w("result", val=1), w("listEntry", val="Red"), w("listEntry", val="Blue"))
BODIES = {
    "Due 1 May, Table 2": paragraph("Due ", w("fldSimple", run("1 May"), instr="DATE"), ", ", field("REF", "Table 2")),
    r"$\frac{1}{2}$": paragraph(f"<m:oMath><m:f><m:num>{math(1)}</m:num><m:den>{math(2)}</m:den></m:f></m:oMath>"),
    "one\ntwo three": paragraph("one", w("r", w("br", type="page")), "two", w("r", w("tab")), "three"),
    "10^12 2^3": paragraph("10", run(1, RAISED), run(2, RAISED), " 2", run(3, w("rStyle", val="Up"))),
    "H₂O": paragraph("H", run(2, w("vertAlign", val="subscript")), "O"),
    "80": paragraph(w("del", w("r", w("delText", "100"))), w("moveFrom", run("no")), w("ins", run(80))),
    "~~100~~ 80": paragraph(run(1, w("strike")), run("00", w("strike"), w("b")), " 80"),
    "seen": paragraph("se", run("no", w("vanish")), run("en", w("vanish", val=0))),
    "5μm e-mail": paragraph(
        "5", w("r", w("sym", font="Symbol", char="F06D")), "m e", w("r", w("noBreakHyphen")), "mail"
    ),
    "漢字": paragraph(w("r", w("ruby", w("rt", run("かん")), w("rubyBase", run("漢")))), "字"),
    "☒ Blue": paragraph(
        field("FORMCHECKBOX", data=w("ffData", w("checkBox", w("checked")))),
        " ",
        field("FORMDROPDOWN", data=w("ffData", CHOICES)),
    ),
    "before\n\nboxed": paragraph("before", TEXT_BOX),
    "a_b * <i> &amp; [1]": paragraph("a_b * &lt;i&gt; &amp;amp; [1]"),
    "1. a\n\nbetween\n\n2. b\n\n2(a) c\n\nIV. d": (
        item("a") + paragraph("between") + item("b") + item("c", level=1) + item("d", series=2)
    ),
    "A | 1\nA | 2": table([cell("A", w("vMerge", val="restart")), cell("1")], [cell("", w("vMerge")), cell("2")]),
    "a | b": w("tbl", control(w("tr", cell("a"), control(cell("b")))), w("tr", w("trPr", w("del")), cell("no"))),
}


@pytest.mark.parametrize("text", BODIES)
def test_word(text):
    assert read(word(BODIES[text], **PARTS), ".docx").text == text


def test_words_margins_and_notes():
    body = paragraph("Cost 5", w("r", w("footnoteReference", id=7)), " wo", w("r", w("commentReference", id=1)), "rd")
    parts = {"header": paragraph("Top"), "footer": paragraph("Bottom")}
    parts |= {"footnotes": w("footnote", paragraph("Noted"), id=7), "comments": w("comment", paragraph("Why?"), id=1)}
    found = read(word(body, **parts), ".docx").text
    assert found.split("\n\n") == ["Top", "Cost 5[1] word", "Bottom", "Why?", "[1] Noted"]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (word(paragraph("a") + w("unheardOf", paragraph("lost"))), "4 letters of its text are in a part"),
        (word(paragraph("a") + w("altChunk")), "embedded file"),
        (word("<w:p/>" * 2_000_001), "limit of 2,000,000 nodes"),
        (word(paragraph(), {"word/media/image1.png": ""}), "1 picture.*OCR"),
    ],
    ids=["unknown", "embedded", "large", "scan"],
)
def test_word_is_refused_where_text_would_be_lost(data, reason):
    with pytest.raises(InputError, match=reason):
        read(data, ".docx")


@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
@pytest.mark.parametrize("turns", range(4))
def test_a_rotated_page_keeps_its_lines(turns, rotate):
    texts = ["one two", "three four", "five car-", "penter"]
    assert read(pdf(lines(*texts, turns=turns), rotate=rotate), ".pdf").text.splitlines() == texts


def test_an_exponent_in_a_pdf_stays_one():
    page = "BT /F 10 Tf 100 400 Td (1990 had 10) Tj /F 7 Tf 3 Ts (12) Tj ET"
    assert read(pdf(page), ".pdf").text == "1990 had 10^12\n"


def test_a_forms_values_follow_their_labels():
    annotations = [
        "/Subtype/Widget/FT/Tx/T(a)/V(Lovelace)/Rect[400 383 500 395]",
        "/Subtype/Widget/FT/Tx/T(b)/V(Ada)/Rect[400 397 500 409]",
        "/Subtype/Widget/FT/Tx/T(c)/V(no)/F 2/Rect[400 397 500 409]",
        "/Subtype/Widget/FT/Btn/T(d)/V/Yes/AS/Yes/AP<</N<</Yes 4 0 R>>>>/Rect[400 369 410 381]",
        "/Subtype/FreeText/Contents(Typed)/Rect[400 355 500 367]",
    ]
    text = read(pdf(lines("First name:", "Last name:", "Member", "Notes"), annotations=annotations), ".pdf").text
    assert [line.strip() for line in text.splitlines()] == [
        "First name: Ada",
        "Last name: Lovelace",
        "Member ☒",
        "Notes Typed",
    ]


PICTURE = "q 600 0 0 800 0 0 cm /P Do Q "
STAMP = "Case 1:20-cv-01234 of the district court, filed under seal by the plaintiff on 2 May, page %d"


@pytest.mark.parametrize(
    ("pages", "reason"),
    [
        ([PICTURE + lines("Scanned with CamScanner")], "scan"),
        ([PICTURE + lines(STAMP % page) for page in range(3)], "scan"),
        (["".join(f"{x} 9 5 5 re f " for x in range(0, 500, 10))], "scan"),
        ([lines(r"\001\002\003\004\005\006" * 9)], "fonts do not say"),
    ],
    ids=["watermark", "stamp", "outlines", "unmapped"],
)
def test_a_pdf_with_implausibly_little_text_is_refused(pages, reason):
    with pytest.raises(InputError, match=f"{reason}.*OCR"):
        read(pdf(*pages), ".pdf")


def test_a_short_page_is_no_scan_and_nor_is_one_after_ocr():
    logo = "q 50 0 0 50 0 0 cm /P Do Q "
    found = read(pdf(logo + lines("Title"), PICTURE + lines("Chapter", mode=3), "", PICTURE + lines("Stamp")), ".pdf")
    assert (found.text.split(), found.scanned_pages) == (["Title", "Chapter", "Stamp"], 1)


WORDS = st.lists(st.text("abcxyzABC0189", min_size=2, max_size=8), min_size=1, max_size=4)
DOCUMENTS = st.lists(
    st.tuples(st.sampled_from(["paragraph", "lines", "list", "row", "control"]), WORDS), min_size=1, max_size=8
)


def as_html(blocks, choose):
    def split(text):
        tag = choose(["b", "span", "a", "mark", "ins", "abbr"])
        return f"{text[0]}<{tag}>{text[1:]}</{tag}>"

    forms = {"paragraph": ("<p>", " ", "</p>"), "lines": ("<div>", "<br/>", "</div>")}
    forms |= {"list": ("<ul><li>", "<li>", "</ul>"), "row": ("<table><tr><td>", "<td>", "</table>")}
    parts = []
    for kind, words in blocks:
        tag = choose(BLOCKS)
        start, between, end = forms.get(kind, (f"<{tag}>", f"</{tag}><{tag}>", f"</{tag}>"))
        parts.append(start + between.join(map(split, words)) + end)
    return "".join(parts)


def as_word(blocks, choose):
    def split(text):
        wrapper = choose(["ins", "smartTag", "hyperlink", "fldSimple", "customXml", "moveTo"])
        return run(text[0], w("b")) + w("bookmarkStart", id=1, name="a") + w(wrapper, run(text[1:]))

    breaks = [w("r", w("br")), w("r", w("br", type="page")), w("r", w("cr")), w("r", w("tab"))]
    forms = {
        "paragraph": lambda runs: paragraph(run(" ").join(runs)),
        "lines": lambda runs: paragraph(choose(breaks).join(runs)),
        "list": lambda runs: "".join(map(item, runs)),
        "row": lambda runs: table([cell(paragraph(each)) for each in runs]),
        "control": lambda runs: control("".join(map(paragraph, runs))),
    }
    numbering = w("abstractNum", level(0, "bullet", "•"), abstractNumId=1) + w(
        "num", w("abstractNumId", val=1), numId=1
    )
    return word("".join(forms[kind](list(map(split, words))) for kind, words in blocks), numbering=numbering)


@given(DOCUMENTS, st.randoms())
def test_every_word_of_a_generated_document_comes_back_whole_and_in_order(blocks, random):
    page = as_html(blocks, random.choice)
    pages = [lines(*words, turns=random.randrange(4)) for _, words in blocks]
    files = {
        ".html": page,
        ".epub": BOOK.as_epub("a", {"b/c 9999.xhtml": page}),
        ".docx": as_word(blocks, random.choice),
    }
    for suffix, data in (files | {".pdf": pdf(*pages, rotate=90 * random.randrange(4))}).items():
        assert re.findall(r"\w+", read(data, suffix).text) == [x for _, words in blocks for x in words], suffix
