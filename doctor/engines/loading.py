"""Which of the scanned libraries a deploy would load."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from doctor.facts import Stack

PYTHON_BASE = ("torch/*", "numpy/*", "tokenizers/*", "safetensors/*")


def loaded_by(patterns: Iterable[str], stack: Stack) -> tuple[str, ...]:
    """The names of the libraries that match, and of all that they link to."""
    patterns = list(patterns)
    by_name = {library.name: library for library in stack.libraries}
    names = [
        name for name, library in by_name.items() if library.is_root and any(fnmatchcase(name, p) for p in patterns)
    ]
    seen = set(names)
    for name in names:
        for need in by_name[name].needs:
            if need in by_name and need not in seen:
                seen.add(need)
                names.append(need)
    return tuple(names)
