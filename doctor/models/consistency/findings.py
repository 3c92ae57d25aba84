"""The two things that can be wrong with whole files."""

from doctor.facts.model import FileProblem


def absent(tensor: str, why: str, certain: bool = True) -> FileProblem:
    return FileProblem("", "incomplete", why, tensor=tensor, certain=certain)


def contradicted(detail: str, certain: bool = True) -> FileProblem:
    return FileProblem("config.json", "contradicted", detail, certain=certain)
