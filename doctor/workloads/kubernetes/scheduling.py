"""Whether the scheduler would put a pod on a node, by its labels and its taints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from doctor.facts import Fact
from doctor.workloads.kubernetes.fields import Field

KEEPS_PODS_OFF = ("NoSchedule", "NoExecute")


class Taint(Fact, frozen=True):
    key: str = ""
    value: str = ""
    effect: str = ""


class _Requirement(NamedTuple):
    key: str
    operator: str
    values: tuple[str, ...]

    def is_met_by(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        if self.operator in ("Gt", "Lt"):
            numbers = [each for each in (value or "", *self.values[:1]) if each.removeprefix("-").isdecimal()]
            difference = int(numbers[0]) - int(numbers[1]) if len(numbers) == 2 else 0
            return difference > 0 if self.operator == "Gt" else difference < 0
        holds = value is not None if self.operator in ("Exists", "DoesNotExist") else value in self.values
        return holds if self.operator in ("In", "Exists") else not holds


class _Toleration(NamedTuple):
    key: str
    value: str | None  # None tolerates any
    effect: str

    def tolerates(self, taint: Taint) -> bool:
        return self.key in ("", taint.key) and self.value in (None, taint.value) and self.effect in ("", taint.effect)


@dataclass(frozen=True)
class Scheduling:
    """What a pod requires of a node. A node's name is looked up among its labels, as `metadata.name`."""

    required: tuple[_Requirement, ...]
    terms: tuple[tuple[_Requirement, ...], ...]  # one of them must be met whole
    tolerations: tuple[_Toleration, ...]
    resource: str  # by which it asks for GPUs

    def objection_to(self, labels: Mapping[str, str], taints: Sequence[Taint]) -> str | None:
        """Says why the pod cannot go on a node, as the end of a sentence about the node."""
        if unmet := next((each for each in self.required if not each.is_met_by(labels)), None):
            return f"lacks {unmet.key}={unmet.values[0]}"
        if self.terms and not any(all(each.is_met_by(labels) for each in term) for term in self.terms):
            return "does not match the pod's affinity"
        for taint in taints:
            if taint.effect in KEEPS_PODS_OFF and not any(each.tolerates(taint) for each in self.tolerations):
                return f"has the taint {taint.key}, which the pod does not tolerate"
        return None


def scheduling_of(spec: Field, resource: str) -> Scheduling:
    selected = {key: value.text() for key, value in spec["nodeSelector"].entries().items()}
    selected |= {"metadata.name": spec["nodeName"].text()} if spec["nodeName"] else {}
    terms = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    # Managed clusters have a pod that asks for a resource tolerate the taint of that name.
    for_its_gpus = [_Toleration(resource, None, "")] if resource else []
    return Scheduling(
        required=tuple(_Requirement(key, "In", (value,)) for key, value in selected.items()),
        terms=tuple(
            tuple(map(_requirement, (*term["matchExpressions"].items(), *term["matchFields"].items())))
            for term in terms.items()
        ),
        tolerations=(*map(_toleration, spec["tolerations"].items()), *for_its_gpus),
        resource=resource,
    )


def _requirement(written: Field) -> _Requirement:
    values = tuple(each.text() for each in written["values"].items())
    return _Requirement(written["key"].text(), written["operator"].text(), values)


def _toleration(written: Field) -> _Toleration:
    value = None if written["operator"].value == "Exists" else written["value"].text()
    return _Toleration(written["key"].text(), value, written["effect"].text())
