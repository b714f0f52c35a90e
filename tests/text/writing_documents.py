"""Small Word and PDF files, written as their markup."""

import io

from helpers import book_formats

from xpos_hf.text.extraction import extract

BOOK = book_formats()
OFFICE = "http://schemas.openxmlformats.org/officeDocument/2006"
NAMESPACES = {
    "w": "http://schemas.openxmlformats.org/wordprocessingml/2006/main",
    "m": f"{OFFICE}/math",
    "r": f"{OFFICE}/relationships",
    "mc": "http://schemas.openxmlformats.org/markup-compatibility/2006",
    "v": "urn:schemas-microsoft-com:vml",
    "wp": "http://schemas.openxmlformats.org/drawingml/2006/wordprocessingDrawing",
    "a": "http://schemas.openxmlformats.org/drawingml/2006/main",
    "wps": "http://schemas.microsoft.com/office/word/2010/wordprocessingShape",
}


def read(data, suffix, encoding="utf-8"):
    return extract(io.BytesIO(data.encode() if isinstance(data, str) else data), suffix, encoding)


def word(body, more=None, **parts):
    """`parts` are the contents of `numbering`, `styles`, `header` and so on, and `more` any other files."""
    names = " ".join(f'xmlns:{prefix}="{address}"' for prefix, address in NAMESPACES.items())
    links = '<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships">%s</Relationships>'
    link = '<Relationship Id="{0}" Type="' + OFFICE + '/relationships/{0}" Target="{1}.xml"/>'
    files = {"_rels/.rels": links % link.format("officeDocument", "word/document")}
    files["word/_rels/document.xml.rels"] = links % "".join(link.format(name, name) for name in parts)
    for name, content in (parts | {"document": f"<w:body>{body}</w:body>"}).items():
        root = {"header": "hdr", "footer": "ftr"}.get(name, name)
        files[f"word/{name}.xml"] = f"<w:{root} {names}>{content}</w:{root}>"
    return BOOK.zipped(files | (more or {}))


def w(tag, *content, **attributes):
    listed = "".join(f' w:{name}="{value}"' for name, value in attributes.items())
    return f"<w:{tag}{listed}>{''.join(content)}</w:{tag}>"


def run(text, *settings):
    return w("r", w("rPr", *settings), f'<w:t xml:space="preserve">{text}</w:t>')


def paragraph(*pieces, settings=""):
    return w("p", w("pPr", settings), *(piece if piece.startswith("<") else run(piece) for piece in pieces))


def cell(text, settings=""):
    return w("tc", w("tcPr", settings), text if text.startswith("<") else paragraph(text))


def table(*rows):
    return w("tbl", *(w("tr", *row) for row in rows))


def pdf(*pages, annotations=(), rotate=0):
    """Each page is a content stream, which has the font /F and the picture /P. Annotations go on the first page."""
    first = 5 + len(annotations)
    fields = " ".join(f"{number} 0 R" for number in range(5, first))
    kids = " ".join(f"{first + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        f"<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[{fields}]>>>>",
        f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
        "<</Subtype/Image/Width 1/Height 1/ColorSpace/DeviceGray/BitsPerComponent 8/Length 1>>stream\nx\nendstream",
        *(f"<</Type/Annot{annotation}>>" for annotation in annotations),
    ]
    for index, content in enumerate(pages):
        page = f"/Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Rotate {rotate}/Annots[{fields * (index == 0)}]"
        objects.append(f"<<{page}/Resources<</Font<</F 3 0 R>>/XObject<</P 4 0 R>>>>/Contents {len(objects) + 2} 0 R>>")
        objects.append(f"<</Length {len(content)}>>stream\n{content}\nendstream")
    body = "".join(f"{number} 0 obj\n{content}\nendobj\n" for number, content in enumerate(objects, 1))
    return f"%PDF-1.7\n{body}trailer<</Root 1 0 R>>\n%%EOF".encode()


def lines(*texts, turns=0, mode=0):
    """They start in the middle of the page, and run in the direction of so many quarter turns."""
    cos, sin = [(1, 0), (0, 1), (-1, 0), (0, -1)][turns]
    shown = " T* ".join(f"({text}) Tj" for text in texts)
    return f"BT /F 10 Tf 14 TL {mode} Tr {cos} {sin} {-sin} {cos} 300 400 Tm {shown} ET "
