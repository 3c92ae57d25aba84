"""Recognises a secret by its shape, or by the name that stands before it.

Every pattern here takes linear time: it starts only at the edge of a word, or looks a bounded way ahead.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from doctor.report.redaction.logins import credentials_in

Span = tuple[int, int]

HIDDEN = "[redacted]"
SHAPES = re.compile(
    r"\b(?:hf_|api_org_|gh[pousr]_|github_pat_|glpat-|xox[abp]-|sk-|nvapi-|AKIA|ASIA|AIza)"
    r"(?=[\w-]{0,64}[A-Z\d]|\w{24})[\w-]{16,}|(?<![\w-])eyJ[\w-]{8,}\.[\w-]+\.[\w-]+"
    r"|(?:(?<=\bBearer )|(?<=\bBasic ))(?![a-z]+\b)[\w.~+/=-]{8,}"
)
# A password may hold a slash or an @. An image's digest follows a port and a path in much the same way.
LOGIN = re.compile(r"""(?<=://)(?:[^\s/:"]*:(?:(?!://)[^\s"])+|[^\s/]+)(?=@(?!sha256:))""")

ALWAYS = re.compile(r"(passw(or)?d|passphrase|secret|credentials?|authorization|cookie|apikey|\bhft| pwd)( id)?$")
# These words also have innocent uses, in tokenizers and dictionaries.
OFTEN = re.compile(r"(token|key|api keys|\bpass|\bpat|\bcreds|\bauth|\bsig|signature)( id)?$")
OWNERS = re.compile(r"\b(api|access|secret|private|licen[sc]e|auth|hf|hub|master|account|session|refresh|bearer|amz)")
INNOCENT = re.compile(
    r"\b([eb]os|pad|unk|sep|cls|mask|max|per|first|image|video|audio|start|end|next|stop|batched) token"
)
# argparse takes the start of a flag for the whole: --api-key, --admin-api-key, --hf-token, --ssl-keyfile-password.
ABBREVIATED = re.compile(r"ap(i( ke?)?)?|admin?( a(p(i( ke?)?)?)?)?|hf t(o(ke?)?)?|.*keyfile p\w*")
MAX_NAME_LENGTH = 80
ENOUGH_TO_TELL = 100  # characters of a value

# What a word processor or a web page makes of a command's dashes, spaces and quotes.
TYPESET = {
    **dict.fromkeys([*range(0x2010, 0x2016), 0x2212, 0xFE63, 0xFF0D], "-"),
    **dict.fromkeys([0xA0, *range(0x2000, 0x200E), 0x202F, 0x205F, 0x2060, 0x3000, 0xFEFF], " "),
    **dict.fromkeys([0x2018, 0x2019], "'"),
    **dict.fromkeys([0x201C, 0x201D], '"'),
}
ESCAPED_TYPESET = re.compile(r"\\{1,2}(?:xa0|u00a0|u20[0-6][\da-f])")
# A real flag is made of words. Anything else that follows a secret's flag is the secret, dash or no dash.
FLAG = re.compile(
    r"(--[a-z]+(\d\d?[a-z]*)?([-_.][a-z]+(\d\d?[a-z]*)?)*|-[A-Za-z]{1,5}(\.[a-z_.]+)?|-O\d|--?)(=.*)?", re.S
)
WRITTEN_FLAG = re.compile(r"\s*(?P<name>-{1,3}[A-Za-z][\w.-]*)(?P<joint>=|\s+|$)")

QUOTE = r"""\\{0,4}['"]"""
NEXT_ITEM = rf"(?:{QUOTE})?(?:,\s{{0,80}}|[ \t]{{0,80}}\r?\n[ \t]{{0,80}}- +)"  # of a list in Python, JSON or YAML
NEXT_WORD = r"(?:[ \t]|\\\r?\n)+"
LABEL = re.compile(
    rf"(?<![\w-])(?P<name>-{{0,3}}[A-Za-z][\w-]{{0,{MAX_NAME_LENGTH}}})"
    rf"(?:(?P<assigns>(?:{QUOTE})? ?(?:=|:[ \t]{{0,80}}) ?)|(?P<lists>{NEXT_ITEM})|{QUOTE} (?={QUOTE})|{NEXT_WORD})"
)
QUOTED = r"""\\{1,4}"[^"]*"?|(?:'(?:\\'|[^'\n])*'?|"(?:\\"|[^"\n])*"?)+"""
BARE = r"""[^\s'",;&)}]+"""
OPENING = r"(?:Some\(\s{0,80}|SecretStr\()?"
# In a record, a comma or an ampersand ends the value only if another field follows.
FIELD_VALUE = re.compile(
    rf"{OPENING}((?:(?:Bearer|Basic|Token) )?"
    rf"(?:{QUOTED}|\[[^\]\n]*\]?|\([^)\n]*\)|{BARE}(?:[,;&](?![\w.-]{{1,80}}[=:][^=\s]){BARE})*))"
)
WORD_VALUE = re.compile(rf"""{OPENING}((?:Bearer |Basic |Token )?(?:{QUOTED}|\[[^\]\n]*\]|\S*[^\s'",;)\]}}\\]))""")
FURTHER_ITEM = re.compile(rf"{NEXT_ITEM}({QUOTED}|(?<=- )\S+)")
FURTHER_WORD = re.compile(rf"{NEXT_WORD}((?=\S{{1,64}}[A-Z\d])[\w+=-]{{6,}})(?![\w/.])")
NOT_A_VALUE = re.compile(r"None|null|[Tt]rue|[Ff]alse|<.*>|\[redacted\]|")


class Labelled(NamedTuple):
    name: str
    span: Span


def is_secret(name: str, value: str = "") -> bool:
    """Tells whether a variable, a flag, a header or a key holds a secret."""
    words = _words_of(name[-MAX_NAME_LENGTH:])
    if ALWAYS.search(words) or (name.startswith("--") and ABBREVIATED.fullmatch(words)):
        return True
    if not OFTEN.search(words) or INNOCENT.search(words):
        return False
    looks_random = bool(re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=%,&-]{8,}", value))
    return name.isupper() or name.startswith("-") or looks_random or bool(OWNERS.search(words))


@functools.lru_cache(maxsize=4096)
def _words_of(name: str) -> str:
    return re.sub(r"[-_]+|(?<=[a-z])(?=[A-Z])", " ", name).strip().lower()


def as_typed(text: str) -> str:
    """Undoes typesetting, and leaves each character in its place."""

    def unescaped(escape: re.Match[str]) -> str:
        return TYPESET.get(int(escape[0].lstrip("\\xu"), 16), escape[0]).rjust(len(escape[0]))

    return ESCAPED_TYPESET.sub(unescaped, text if text.isascii() else text.translate(TYPESET))


def unquoted(value: str) -> str:
    return value.strip("\\'\"")


def labelled_secrets(text: str) -> Iterator[Labelled]:
    """Finds each value that a secret's name stands before."""
    text, position = as_typed(text), 0
    for label in LABEL.finditer(text):
        name = label["name"]
        # A word of letters and digits is the most that any name needs to make it a secret's.
        if label.start() >= position and (label["assigns"] or name.startswith("-")) and is_secret(name, "a1" * 4):
            for value in _values_after(label, text):
                yield Labelled(name, value.span(1))
                position = value.end()


def _values_after(label: re.Match[str], text: str) -> Iterator[re.Match[str]]:
    name = label["name"]
    is_in_command = name.startswith("-") or name.isupper()
    pattern = WORD_VALUE if is_in_command else FIELD_VALUE
    opening = pattern.match(text, label.end(), label.end() + ENOUGH_TO_TELL)
    if not opening or NOT_A_VALUE.fullmatch(unquoted(opening[1])) or not is_secret(name, unquoted(opening[1])):
        return
    value = pattern.match(text, label.end())
    if value and label["assigns"]:
        yield value
        return
    further = FURTHER_ITEM if label["lists"] else FURTHER_WORD  # a flag may take several keys
    while value and not FLAG.fullmatch(unquoted(value[1])):
        yield value
        value = further.match(text, value.end())


def without_secrets(text: str) -> str:
    shaped = (found.span() for pattern in (SHAPES, LOGIN) for found in pattern.finditer(text))
    return hiding(text, [*shaped, *credentials_in(as_typed(text)), *(each.span for each in labelled_secrets(text))])


def hiding(text: str, spans: Iterable[Span]) -> str:
    """Puts one mark in the place of each run of spans that touch."""
    kept: list[str] = []
    position = 0
    for start, end in sorted(spans):
        if start > position or not kept:
            kept += [text[position:start], HIDDEN]
        position = max(position, end)
    return "".join(kept) + text[position:]


def secrets_among(words: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yields the place of each word of a command that holds a secret flag's value, and where in it the value starts."""
    name, first = "", 0  # the flag whose values these are, and the place of the first
    for place, word in enumerate(map(as_typed, words)):
        flag = WRITTEN_FLAG.match(word)
        if flag and is_secret(flag["name"]):
            name, first = "" if flag["joint"] == "=" else flag["name"], place + 1
            if word[flag.end() :]:
                yield place, flag.end()
        elif FLAG.fullmatch(word.strip()) or (place > first and "/" in word and "key" not in name):
            name = ""  # only keys come in lists, so after any other secret this is the model
        elif name:
            yield place, 0
