"""Finds and decompresses input files. The file type is detected from content, not from the name."""

import bz2
import codecs
import gzip
import hashlib
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from nextclick_streams.errors import UserError

BLOCK_BYTES = 2**22
MAX_LINE_CHARACTERS = 2**24

_DATA_SUFFIXES = {".csv", ".tsv", ".dat", ".inter", ".item", ".json", ".jsonl", ".ndjson", ".parquet", ".xml"}
_COMPRESSED_SUFFIXES = {".gz", ".bz2", ".xz", ".zip"}
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
_UNSUPPORTED_FORMATS = {
    b"PK\x03\x04": "holds another archive. Unpack it first",
    b"\x28\xb5\x2f\xfd": "is packed with Zstandard. Unpack it first",
    b"7z\xbc\xaf": "is a 7z archive. Unpack it first",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV UTF-8",
}


def find_files(paths: Sequence[Path]) -> list[Path]:
    """Return the files in `paths`, expanding each directory recursively to its data files in name order."""
    files: list[Path] = []
    for path in map(Path, paths):
        if path.is_dir():
            data_files = [
                file
                for file in sorted(path.rglob("*"))
                if file.is_file()
                and _is_data_file(file.relative_to(path).as_posix(), _DATA_SUFFIXES | _COMPRESSED_SUFFIXES)
            ]
            if not data_files:
                raise UserError(f"{path}: the folder holds no CSV, TSV, JSON Lines or Parquet file.")
            files += data_files
        elif path.is_file():
            files.append(path)
        else:
            problem = (
                "is not a regular file. Save it to one" if path.exists() else "does not exist. Check the path"
            )
            raise UserError(f"{path} {problem}.")
    return list({file.resolve(): file for file in files}.values())


def compute_files_digest(files: Sequence[Path]) -> str:
    """Return the SHA-256 of a single file, or of the concatenated digests of several."""
    digests = []
    for path in files:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


@contextmanager
def open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    try:
        with ExitStack() as stack:
            stream: IO[bytes] = stack.enter_context(path.open("rb"))
            if has_magic_bytes(stream, b"PK\x03\x04"):
                stream = stack.enter_context(
                    _open_zip_member(path, stack.enter_context(zipfile.ZipFile(stream)))
                )
            for magic, decompress in _DECOMPRESSORS.items():
                if has_magic_bytes(stream, magic):
                    stream = stack.enter_context(decompress(stream))
            for magic, problem in _UNSUPPORTED_FORMATS.items():
                if has_magic_bytes(stream, magic):
                    raise UserError(f"{path} {problem}.")
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} cannot be read: {error}. Check that it is whole and readable.") from None


def has_magic_bytes(stream: IO[bytes], magic: bytes) -> bool:
    start = stream.read(len(magic))
    stream.seek(0)
    return start == magic


def iter_text_blocks(path: Path, stream: IO[bytes], encoding: str) -> Iterator[str]:
    """Yield decoded blocks of about BLOCK_BYTES, split at line boundaries."""
    try:
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
        text = ""
        while data := stream.read(BLOCK_BYTES):
            # Buffer the last read, so that an unterminated final line stays in the block of the preceding lines.
            block, line_break, rest = text.rpartition("\n")
            text = rest + decoder.decode(data)
            if len(rest) > MAX_LINE_CHARACTERS:
                raise UserError(
                    f"{path}: a line is longer than {MAX_LINE_CHARACTERS:,} characters. Write one event per line."
                )
            if line_break:
                yield block + line_break
        if text:
            yield text
    except LookupError:
        raise UserError(
            f"input.encoding: {encoding!r} is unknown. Use a name such as cp1252 or utf-16."
        ) from None
    except UnicodeError:
        raise UserError(
            f"{path} is not {encoding.removesuffix('-sig').upper()} text. Save the file as UTF-8, or set "
            "input.encoding: cp1252 for Excel's CSV on Windows, utf-16 for its Unicode text."
        ) from None


def _is_data_file(name: str, suffixes: set[str]) -> bool:
    path = PurePosixPath(name)
    return path.suffix.lower() in suffixes and not any(part.startswith((".", "_")) for part in path.parts)


def _open_zip_member(path: Path, archive: zipfile.ZipFile) -> IO[bytes]:
    names = [name for name in archive.namelist() if not name.endswith("/")]
    if "[Content_Types].xml" in names or "content.xml" in names:
        raise UserError(f"{path} is a spreadsheet workbook. Save the sheet as CSV UTF-8.")
    # Dataset archives often include a description file.
    data = [name for name in names if _is_data_file(name, _DATA_SUFFIXES)] or names
    if len(data) != 1:
        raise UserError(
            f"{path} holds {len(data)} files, such as {data[:5]}. Unpack it and name the one to read."
        )
    try:
        return archive.open(data[0])
    except (RuntimeError, ValueError) as error:
        raise UserError(f"{path} cannot be unpacked here: {error}. Unpack it first.") from None
