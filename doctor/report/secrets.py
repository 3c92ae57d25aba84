"""Recognises a secret by its shape, or by the name that stands before it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

HIDDEN = "[redacted]"
SHAPES = re.compile(
    r"\b(?:hf_|api_org_|gh[pousr]_|github_pat_|glpat-|xox[abp]-|sk-|nvapi-|AKIA|ASIA|AIza)"
    r"(?=[\w-]*[A-Z\d]|\w{24})[\w-]{16,}|\beyJ[\w-]{8,}\.[\w-]+\.[\w-]+|(?<=://)[^/\s]+(?=@)"
    r"|(?:(?<=\bBearer )|(?<=\bBasic ))(?![a-z]+\b)[\w.~+/=-]{8,}"
)
LABEL = re.compile(r"""(?<![\w-])(?:(--?[A-Za-z][\w-]{0,60}) +(?!-)|(-{0,2}[A-Za-z][\w-]{0,60})['"]? ?(?:=|: ?) ?)""")
VALUE = re.compile(r"""(?:Some\(\s*)?((?:(?:Bearer|Basic|Token) )?(?:'[^']*'?|"[^"]*"?|\[[^\]]*\]|[^\s'",;&)}]+))""")
NOT_A_VALUE = re.compile(r"""['"]?(None|null|[Tt]rue|[Ff]alse|<.*>|\[redacted\])?['"]?""")
ALWAYS = re.compile(r"(passw(or)?d|passphrase|secret|credentials?|authorization|cookie|apikey|\bhft)( id)?$")
# These words also have innocent uses, in tokenizers and dictionaries.
OFTEN = re.compile(r"(token|key|\bpass|\bauth|\bsig|signature)( id)?$")
OWNERS = re.compile(r"\b(api|access|secret|private|licen[sc]e|auth|hf|hub|master|account|session|refresh|bearer|amz)")
INNOCENT = re.compile(r"\b([eb]os|pad|unk|sep|cls|mask|max|per|first|image|video|audio|start|end|next|stop) token")
# argparse takes the start of a flag for the whole: --api-key, --admin-api-key, --hf-token, --ssl-keyfile-password.
ABBREVIATED = re.compile(r"ap(i( ke?)?)?|admin?( a(p(i( ke?)?)?)?)?|hf t(o(ke?)?)?|.*keyfile p\w*")
SHORTEST = 6  # a shorter value is hidden where it is named, but not looked for elsewhere


def is_secret(name: str, value: str = "") -> bool:
    """The one definition, for variables, flags, headers and keys alike."""
    words = re.sub(r"[-_]+|(?<=[a-z])(?=[A-Z])", " ", name).strip().lower()
    if ALWAYS.search(words) or (name.startswith("--") and ABBREVIATED.fullmatch(words)):
        return True
    if not OFTEN.search(words) or INNOCENT.search(words):
        return False
    looks_random = bool(re.fullmatch(r"""['"]?(?=.*\d)(?=.*[A-Za-z])[\w+/=%-]{8,}['"]?""", value))
    return name.isupper() or name.startswith("-") or looks_random or bool(OWNERS.search(words))


def without_secrets(text: str) -> str:
    text, kept, position = SHAPES.sub(HIDDEN, text), [], 0
    for label in LABEL.finditer(text):
        value = VALUE.match(text, label.end()) if label.start() >= position else None
        if value and not NOT_A_VALUE.fullmatch(value[1]) and is_secret(label[1] or label[2], value[1]):
            kept += [text[position : value.start(1)], HIDDEN]
            position = value.end(1)
    return "".join(kept) + text[position:]


def follows_secret_flag(words: Sequence[Any], position: int) -> bool:
    """A flag may take several keys."""
    earlier = [str(word) for word in words[max(position - 8, 0) : position + 1]]
    flag = next((word for word in reversed(earlier) if word.startswith("-")), "")
    return flag not in ("", earlier[-1]) and "=" not in flag and is_secret(flag)


def known_secrets(env: Mapping[str, str], command: Sequence[str], named: str | None) -> Iterator[str]:
    """Values to look for everywhere, since an error may repeat one with nothing around it."""
    values = [value.strip() for name, value in env.items() if name == named or is_secret(name.upper())]
    words = [piece for word in command for piece in word.split("=", 1)]
    values += [word for position, word in enumerate(words) if follows_secret_flag(words, position)]
    return (value for value in values if len(value) >= SHORTEST and not value.startswith("/"))
