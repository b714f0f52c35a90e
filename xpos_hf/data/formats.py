"""What a file's name says of its format."""

from pathlib import PurePath

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".lzma": "xz", ".zst": "zstd", ".zstd": "zstd"}
TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst")
ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")


def format_of(file: str) -> tuple[str, str | None]:
    """The suffix that names the format, and the compression."""
    path = PurePath(file.lower())
    if path.name.endswith(".parquet.gzip"):  # pandas's name for a Parquet file with compression inside.
        return ".parquet", None
    compression = COMPRESSIONS.get(path.suffix)
    return (path.with_suffix("") if compression else path).suffix, compression
