"""The faults in a TEMPLATE for which Go's text/template is sure to refuse it. Other faults show in a warm-up."""

import re

OPENING = ("if", "range", "with", "block", "define")
OF_GO = """
else end break continue template nil true false
and call html index slice js len not or print printf println urlquery eq ge gt le lt ne
"""
OF_OLLAMA = "json currentDate yesterdayDate toTypeScriptType"  # funcs, in template/template.go of 0.24
WORDS = {*OPENING, *OF_GO.split(), *OF_OLLAMA.split()}
QUOTED = re.compile(r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|`[^`]*+`""")
ACTION = re.compile(rf"""\{{\{{(?:-\s)?(?:/\*.*?\*/(?:\s-)?|((?:{QUOTED.pattern}|[^"'`{{}}])*+))\}}\}}""", re.S)
WORD = re.compile(r"(?<![\w.$])[A-Za-z_]\w*")


def template_fault(template: str) -> str:
    """Describes the first fault in a sentence, or gives an empty text if there is none."""
    depth, position, counted, line = 0, 0, 0, 1
    while (start := template.find("{{", position)) >= 0:
        line += template.count("\n", counted, start)
        counted = start
        action = ACTION.match(template, start)
        if action is None:
            return f"The braces that open on its line {line} are not closed by }}}}."
        words = WORD.findall(QUOTED.sub(" ", action[1] or ""))
        if unknown := next((word for word in words if word not in WORDS), None):
            return f"On its line {line}, {unknown} is no function. A field starts with a dot, as .Prompt does."
        first = words[0] if words else ""
        depth += (first in OPENING) - (first == "end")
        if depth < 0:
            return f"The `end` on its line {line} closes nothing."
        position = action.end()
    return "An `if`, `range` or `with` in it has no `end`." if depth else ""
