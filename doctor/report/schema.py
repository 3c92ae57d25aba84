"""The JSON report's schema. `make docs` ships it as doctor/data/report.schema.json."""

import json
from typing import Any

import msgspec

from doctor.facts import Fit
from doctor.facts.report import Explanation, Member, Report, ReportSet


def report_schema() -> str:
    references, definitions = msgspec.json.schema_components([Report, Explanation, ReportSet, Fit])
    schema: dict[str, Any] = {"oneOf": list(references), "$defs": definitions}
    for report, kind in ((Report, "check"), (Member, "check"), (Explanation, "explain")):
        # Callers must not rely on the inside of `facts`.
        definitions[report.__name__]["properties"] |= {"facts": {"type": "object"}, "kind": {"const": kind}}
        definitions[report.__name__]["required"] = list(report.__struct_fields__)
    definitions["ReportSet"]["properties"]["kind"] = {"const": "set"}
    definitions["Fit"]["required"] = list(Fit.__struct_fields__)
    used = {"Report", "Explanation", "ReportSet", "Fit"}
    while True:
        text = json.dumps([schema["$defs"][name] for name in used])
        if (reachable := used | {name for name in schema["$defs"] if f'#/$defs/{name}"' in text}) == used:
            break
        used = reachable
    definitions = {name: definitions[name] for name in sorted(used)}
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(header | schema | {"$defs": definitions}, indent=1)


if __name__ == "__main__":
    print(report_schema())
