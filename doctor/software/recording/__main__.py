"""Adds each published release that has no record yet to its engine's file."""

from pathlib import Path
from typing import Annotated, Any

import typer
from packaging.version import Version

from doctor.engines.engine import Engine
from doctor.engines.records import Records
from doctor.engines.registry import installed_engines
from doctor.software.recording.releases import record_of
from doctor.software.recording.wheels import published_versions


def main(
    cache: Annotated[Path, typer.Argument(help="Keeps what was read from each wheel.")],
    again: Annotated[bool, typer.Option(help="Remake every record, after an observer has changed.")] = False,
) -> None:
    for engine in installed_engines().values():
        if engine.records:
            update(engine, engine.records, cache.absolute(), again)


def update(engine: Engine[Any, Any], records: Records, cache: Path, again: bool = False) -> None:
    """Writes the file even when it is stopped, so that the next run goes on from there."""
    made = {version: records.of(version) for version in records.releases}
    published = published_versions(engine.installation.distribution or engine.name)
    try:
        for version in (str(each) for each in published if each >= Version(records.first)):
            if again or version not in made:
                print(f"Recording {engine.name} {version}", flush=True)
                made[version] = record_of(engine, records, version, cache)
    finally:
        records.file.write_bytes(records.text_for(made))


if __name__ == "__main__":
    typer.run(main)
