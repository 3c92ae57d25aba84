"""The GPUs that a container asks for, as a resource or through a claim."""

import re
from dataclasses import dataclass, replace

from doctor.workloads.kubernetes.fields import Field
from doctor.workloads.kubernetes.objects import Objects
from doctor.workloads.kubernetes.pods import Pod

RESOURCE = re.compile(
    r"(?P<vendor>nvidia|amd)\.com/(p?gpu(\.shared)?|mig-(?P<profile>\dg\.\d+gb).*|(?P<card>[a-z]{1,3}\d[\w-]*))", re.I
)
OTHER_ACCELERATOR = re.compile(r"google\.com/tpu|habana\.ai/|aws\.amazon\.com/neuron|gpu\.intel\.com/|huawei\.com/Asc")
PART_OF_A_CARD = ("nvidia.com/gpu.shared", "nvidia.com/gpumem", "nvidia.com/gpumem-percentage")
ONLY_A_SHARE = "Whole GPUs were judged, though {} leaves it only a share."
DEVICE_CLASS = re.compile(r"(gpu|mig)\.(?P<vendor>nvidia|amd)\.com")
ATTRIBUTE = r"""\b{}\s*==\s*['"]([^'"]+)"""  # in a claim's selector, which is written in CEL


@dataclass(frozen=True)
class Gpus:
    count: int = 0
    vendor: str = "nvidia"
    resource: str = "nvidia.com/gpu"  # empty for a claim
    at: Field | None = None  # where the count is written
    profile: str = ""  # of a MIG slice
    card: str = ""
    not_checked: tuple[str, ...] = ()


def wants_accelerator(container: Field) -> bool:
    resources = container["resources"]
    names = [name for part in ("limits", "requests") for name, each in resources[part].entries().items() if each]
    return bool(resources["claims"]) or any(RESOURCE.fullmatch(name) or OTHER_ACCELERATOR.match(name) for name in names)


def gpus_of(container: Field, pod: Pod, objects: Objects) -> Gpus:
    limits = container["resources"]["limits"]
    for name, asked in container["resources"]["requests"].entries().items():
        if RESOURCE.fullmatch(name) and asked.quantity() != limits[name].quantity():
            asked.refuse("must be the same under `limits` as under `requests`, or Kubernetes refuses the pod")
    for name, limit in limits.entries().items():
        if OTHER_ACCELERATOR.match(name) and limit.quantity():
            limit.refuse("is a kind of accelerator that llmdoctor does not know")
        if (found := RESOURCE.fullmatch(name)) and limit.quantity():
            return _of_resource(found, limits)
    claimed = [gpus for claim in container["resources"]["claims"].items() for gpus in _claimed(claim, pod, objects)]
    return replace(claimed[0], count=sum(each.count for each in claimed)) if claimed else Gpus()


def _of_resource(resource: re.Match[str], limits: Field) -> Gpus:
    name, limit = resource[0], limits[resource[0]]
    if not limit.quantity().is_integer():
        limit.refuse("must be a whole number")
    notes = tuple(ONLY_A_SHARE.format(each) for each in PART_OF_A_CARD if limits[each])
    profile, card = resource["profile"] or "", resource["card"] or ""
    return Gpus(int(limit.quantity()), resource["vendor"].lower(), name, limit, profile, card, notes)


def _claimed(claim: Field, pod: Pod, objects: Objects) -> list[Gpus]:
    requests = _claim_spec(claim, pod, objects)["devices"]["requests"].items()
    found = []
    for request in requests:
        if claim["request"] and claim["request"].text() != request["name"].text():
            continue
        wanted = next(iter(request["firstAvailable"].items()), request["exactly"] or request)
        if not (device := DEVICE_CLASS.fullmatch(wanted["deviceClassName"].text())):
            continue
        if wanted["allocationMode"].value == "All":
            wanted["allocationMode"].refuse("claims every GPU of a node, and their number is not in the files")
        selectors = " ".join(each["cel"]["expression"].text() for each in wanted["selectors"].items())
        profile, card = (re.search(ATTRIBUTE.format(name), selectors) for name in ("profile", "productName"))
        unread = ("The selectors of its resource claim were not read.",) if selectors and not (profile or card) else ()
        gpus = Gpus(wanted["count"].whole(1), device["vendor"], "", wanted["count"], not_checked=unread)
        found.append(replace(gpus, profile=profile[1] if profile else "", card=card[1] if card else ""))
    return found


def _claim_spec(claim: Field, pod: Pod, objects: Objects) -> Field:
    entry = pod.spec["resourceClaims"].named(claim["name"].text())
    entry = entry["source"] or entry  # as it was until Kubernetes 1.31
    if template := objects.find("ResourceClaimTemplate", entry["resourceClaimTemplateName"].text(), pod.owner):
        return template.spec["spec"]
    if not (shared := objects.find("ResourceClaim", entry["resourceClaimName"].text(), pod.owner)):
        claim.refuse(f"names {claim['name'].text()}, whose ResourceClaim or template is not in the files")
    return shared.spec
