"""The JSON report's schema. `make docs` ships it as doctor/data/report.schema.json."""

import json

import msgspec

from doctor.facts import Report


def report_schema() -> str:
    schema = msgspec.json.schema(Report)
    # Callers must not rely on the inside of `facts`.
    schema["$defs"]["Report"]["properties"]["facts"] = {"type": "object"}
    schema["$defs"]["Report"]["required"] = list(Report.__struct_fields__)
    used = {"Report"}
    while True:
        text = json.dumps([schema["$defs"][name] for name in used])
        if (reachable := used | {name for name in schema["$defs"] if f'#/$defs/{name}"' in text}) == used:
            break
        used = reachable
    definitions = {name: schema["$defs"][name] for name in sorted(used)}
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(header | schema | {"$defs": definitions}, indent=1)


if __name__ == "__main__":
    print(report_schema())
