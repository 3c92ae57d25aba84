"""Weights that a load left unfilled. Shared by the dry run's check and the warm-up's."""

from doctor.facts import Finding, Fix, failed, warned

ONE_CHECKPOINT = Fix("Use the config and the weight files of one and the same checkpoint.")


def some(names: tuple[str, ...]) -> str:
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")


def missing_weights(names: tuple[str, ...], summary: str) -> Finding:
    # A missing pooler or task head is common, and often unused.
    in_layers = any(part.isdigit() for name in names for part in name.split("."))
    return (failed if in_layers else warned)(summary, some(names), fix=ONE_CHECKPOINT, id="model.files")
