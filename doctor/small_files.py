"""Small files that may well be absent, such as those of /proc and /sys."""

from pathlib import Path


def text_of(path: Path) -> str:
    """Reads a file's text, which is empty when it cannot be read."""
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def number_in(path: Path) -> int | None:
    text = text_of(path)
    return int(text) if text.isdigit() else None


def counters_in(path: Path) -> dict[str, int]:
    """Reads a file of `name number` lines."""
    rows = (line.split() for line in text_of(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdigit()}
