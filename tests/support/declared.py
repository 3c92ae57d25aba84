"""Writes Compose files and units, and reads them as --file does."""

from pathlib import Path

from doctor.engines.registry import command_lines
from doctor.launch.recognising import server_test
from doctor.workloads.deploy_file import Reading
from doctor.workloads.readers import read_files


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def servers(*names, env=None):
    reading = Reading(env=env or {}, is_server=server_test(command_lines(), False))
    return [server for reader, files in read_files(names)[0].items() for server in reader.read(files, reading)]
