"""Pod templates: their commands, variables, limits and selectors."""

import base64
import json

import pytest

from doctor.data import table
from doctor.engines.registry import command_lines
from doctor.launch.reading import read_workload
from doctor.launch.recognising import recognise
from doctor.machines.cards import card_named, known_gpus
from doctor.workloads.command.docker import on_host
from doctor.workloads.kubernetes.nodes import NodeLabels
from doctor.workloads.unknown import Unknown
from tests.support.manifests import IMAGE
from tests.support.pods import as_file, env, gpus, only, pod, pod_spec, problem, servers, thing

GIB = 1 << 30
TEMPLATE = {"template": {"spec": pod_spec()}}


@pytest.mark.parametrize(
    "manifest",
    [
        pod(),
        thing("Deployment", spec=TEMPLATE),
        thing("CronJob", spec={"jobTemplate": {"spec": TEMPLATE}}),
        thing("Service", api="serving.knative.dev/v1", spec=TEMPLATE),
        thing("Fleet", api="example.com/v1", spec={"roles": [TEMPLATE]}),
        thing("List", items=[pod()]),
        json.dumps(thing("List", items=[pod()]), indent="\t"),
        json.dumps(thing("ConfigMap", data={"a": "\U0001f600"})) + "\n" + json.dumps(pod()),
    ],
)
def test_a_pod_template_is_found_in_any_kind(manifest):
    server = only(manifest)
    assert (server.workload.command, server.workload.container.image) == (("--model", "a/b"), IMAGE)
    assert server.is_scheduled


def test_a_listing_of_a_cluster_holds_each_server_once():
    made = pod()
    made["metadata"]["ownerReferences"] = [{"kind": "StatefulSet", "name": "chat"}]
    assert only([thing("StatefulSet", spec=TEMPLATE), made]).definition.name == "StatefulSet/chat"
    assert only(made).definition.name == "Pod/chat"


@pytest.mark.parametrize(
    "container",
    [
        {"image": "nginx:1.27", "args": [8080], "resources": None},
        {"image": "vllm/vllm-router:1", "resources": None},
        {"image": "ghcr.io/vllm-project/extproc:1", "resources": None},
        {"command": ["hf", "download"], "resources": None},
        {"command": ["ray", "start", "--block"]},
        {"image": "pytorch/pytorch", "command": ["python", "train.py"], "args": None},
    ],
)
def test_what_stands_beside_a_server_is_none(container):
    assert servers(pod(**container)) == []


@pytest.mark.parametrize(
    "container", [{"command": ["/app/start.sh"]}, {"image": "corp/llm:1"}, {"image": "nvcr.io/nim/meta/llama"}]
)
def test_a_server_whose_command_is_unseen_is_reported(container):
    assert "looks like a model server" in problem(pod(**container))


def test_references_follow_the_rules_of_kubernetes():
    variables = env(EARLY="$(LATE)", LATE="x", BOTH="$(LATE)-$(LATE)")
    args = ["$(EARLY)", "$(BOTH)", "$$(LATE)", "$$$(LATE)", "$(MODEL)", "${LATE}"]
    assert only(pod(env=variables, args=args)).workload.command == (
        "$(LATE)",
        "x-x",
        "$(LATE)",
        "$x",
        "$(MODEL)",
        "${LATE}",
    )


def test_env_overrules_a_config_map_in_another_file():
    settings = as_file(thing("ConfigMap", "settings", data={"A": "1", "B": "2"}), "settings.yaml")
    sources = [{"configMapRef": {"name": "settings"}, "prefix": "X_"}]
    server = only(
        settings, pod(envFrom=sources, env=env(X_B="3", C={"configMapKeyRef": {"name": "settings", "key": "B"}}))
    )
    assert server.workload.env == {"X_A": "1", "X_B": "3", "C": "2"}
    assert server.definition.variables["X_A"].source.file == "settings.yaml"


def test_a_key_that_the_config_map_lacks_stops_the_pod_unless_it_is_optional():
    def using(optional):
        reference = {"configMapKeyRef": {"name": "chat", "key": "B", "optional": optional}}
        return [thing("ConfigMap", data={"A": "1"}), pod(env=env(B=reference))]

    assert "will not start" in problem(using(False))
    assert only(using(True)).workload.env == {}


def test_a_config_map_of_another_namespace_is_unseen():
    def read(namespace):
        user = pod(namespace="llm", envFrom=[{"configMapRef": {"name": "chat"}}], args=["$(MODEL)"])
        return only([thing("ConfigMap", namespace=namespace, data={"MODEL": "a/b"}), user])

    assert read("llm").workload.command == ("a/b",)
    assert "ConfigMap chat" in read("web").workload.command[0].problem
    assert "ConfigMap chat" in read("web").definition.not_checked[0]


def test_an_unseen_source_may_overrule_the_default_in_a_script():
    def last_word(**more):
        script = "echo $(date); vllm serve a/b --max-model-len ${LENGTH:-1024}"
        return only(pod(command=["sh", "-c"], args=[script], **more)).workload.command[-1]

    assert isinstance(last_word(envFrom=[{"secretRef": {"name": "s"}}]), Unknown)
    assert last_word() == "1024"


def test_a_secret_is_unknown_and_reaches_only_its_own_word():
    secret = thing("Secret", data={"key": base64.b64encode(b"hunter2-hunter2").decode()})
    user = pod(
        command=["sh", "-c", "vllm serve a/b --api-key '$(KEY)'"],
        args=None,
        env=env(KEY={"secretKeyRef": {"name": "chat", "key": "key"}}),
    )
    server = only([secret, user])
    assert [isinstance(word, Unknown) for word in server.workload.command] == [False] * 4 + [True]
    assert server.workload.command[-1].problem == "takes $KEY from the Secret chat"
    assert "hunter2-hunter2" in server.secrets
    assert "hunter2" not in repr((server.workload, server.definition))


@pytest.mark.parametrize(
    ("service", "spec", "is_linked"),
    [
        ({}, {}, True),
        ({}, {"enableServiceLinks": False}, False),
        ({"clusterIP": "None"}, {}, False),
        ({"type": "ExternalName"}, {}, False),
        ({"namespace": "web"}, {}, False),
    ],
)
def test_a_service_sets_variables(service, spec, is_linked):
    linked = thing("Service", "vllm", namespace=service.get("namespace"), spec={"ports": [{"port": 80}], **service})
    server = only([linked, pod(spec)])
    assert server.workload.env.get("VLLM_PORT") == ("tcp://CLUSTER-IP:80" if is_linked else None)
    if is_linked:
        edit = server.definition.variables["VLLM_PORT"]
        assert (edit.source.line, "The Service on this line" in edit.how) == (4, True)


def mounting(volume, path, **container):
    return pod({"volumes": [{"name": "v", **volume}]}, volumeMounts=[{"name": "v", "mountPath": path}], **container)


@pytest.mark.parametrize(
    "command", [["bash", "/app/run.sh", "a/b"], ["/app/run.sh", "a/b"], ["sh", "-c", "cd /app && ./run.sh a/b"]]
)
def test_a_mounted_script_is_followed(command):
    script = thing("ConfigMap", data={"run.sh": '#!/bin/bash\nexec vllm serve "$1" -tp $SHARDS\n'})
    user = mounting({"configMap": {"name": "chat"}}, "/app", command=command, args=None, env=env(SHARDS="2"))
    assert only([script, user]).workload.command == ("vllm", "serve", "a/b", "-tp", "2")
    assert "looks like a model server" in problem(user)


def test_a_mounted_config_file_gives_its_flags():
    config = thing("ConfigMap", data={"c.yaml": "model: a/b\nmax-model-len: 512\n"})
    workload = only(
        [config, mounting({"configMap": {"name": "chat"}}, "/etc/v", args=["--config", "/etc/v/c.yaml"])]
    ).workload
    start = recognise(workload, command_lines(), None, None)
    fields = read_workload(workload, start, command_lines()[start.engine], {}, lambda _: None)
    assert (fields["model_id"], fields["max_total_tokens"]) == ("a/b", 512)


def test_a_host_path_is_not_this_machines():
    container = only(mounting({"hostPath": {"path": "/tmp"}}, "/tmp")).workload.container
    assert "/tmp" in container.volumes
    assert on_host("/tmp/model", container) is None


@pytest.mark.parametrize(
    ("manifest", "size"),
    [
        (pod(), 64 << 20),
        (pod({"hostIPC": True}), None),
        (mounting({"emptyDir": {"medium": "Memory"}}, "/dev/shm/"), None),
        (mounting({"emptyDir": {"medium": "Memory", "sizeLimit": "1.5Gi"}}, "/dev/shm"), 1.5 * GIB),
        (pod({"volumes": [{"name": "never-mounted", "emptyDir": {"medium": "Memory"}}]}), 64 << 20),
    ],
)
def test_shared_memory(manifest, size):
    assert only(manifest).workload.container.shm_bytes == size


@pytest.mark.parametrize(("written", "size"), [("32Gi", 32 * GIB), ("32G", 32e9), ("1e9", 1e9), (4096, 4096)])
def test_the_memory_limit(written, size):
    assert only(pod(resources={"limits": {"memory": written}})).workload.container.memory_bytes == size


@pytest.mark.parametrize(
    ("resources", "count", "vendors"),
    [(gpus("2"), "2", ("nvidia",)), (gpus(4, "amd.com/gpu"), "4", ("amd",)), (gpus(0), None, ()), (None, None, ())],
)
def test_the_gpu_limit(resources, count, vendors):
    container = only(pod(resources=resources)).workload.container
    assert (container.gpus, container.gpu_vendors) == (count, vendors)


def test_a_claim_gives_its_count_and_card():
    selector = {"cel": {"expression": "device.attributes['gpu.nvidia.com'].productName == 'NVIDIA L4'"}}
    request = {"name": "g", "exactly": {"deviceClassName": "gpu.nvidia.com", "count": 2, "selectors": [selector]}}
    template = thing("ResourceClaimTemplate", spec={"spec": {"devices": {"requests": [request]}}})
    user = pod(
        {"resourceClaims": [{"name": "c", "resourceClaimTemplateName": "chat"}]}, resources={"claims": [{"name": "c"}]}
    )
    assert only([template, user]).cards == ("2xNVIDIA L4",)
    assert "not in the files" in problem(user)


def affinity(*terms):
    rows = [{"matchExpressions": [{"key": key, "operator": "In", "values": values}]} for key, values in terms]
    return {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": rows}}}
    }


GKE, TYPE, PRODUCT = "cloud.google.com/gke-accelerator", "node.kubernetes.io/instance-type", "nvidia.com/gpu.product"
KARPENTER = "karpenter.k8s.aws/instance-"


@pytest.mark.parametrize(
    ("spec", "resources", "cards"),
    [
        ({}, gpus(2), ()),
        ({"nodeSelector": {GKE: "nvidia-tesla-a100"}}, gpus(2), ("2xA100-40GB",)),
        ({"nodeSelector": {GKE: "nvidia-l4"}}, None, ("1xL4",)),
        ({"nodeSelector": {TYPE: "Standard_NC96ads_A100_v4"}}, gpus(2), ("4xA100-PCIe-80GB",)),
        ({"nodeSelector": {TYPE: "m5.large"}}, None, ()),
        ({"nodeSelector": {TYPE: "x9.new"}}, gpus(1), ("1xx9.new",)),
        ({"nodeSelector": {PRODUCT: "Tesla-T4-SHARED"}}, gpus(1), ("1xTesla-T4",)),
        ({"nodeSelector": {"gpu": "true"}}, gpus(1), ()),
        ({"nodeSelector": {f"{KARPENTER}family": "g6e"}}, gpus(2), ("2xL40S",)),
        (
            {"nodeSelector": {f"{KARPENTER}gpu-name": "a100", f"{KARPENTER}gpu-memory": "81920"}},
            gpus(1),
            ("1xA100-80GB",),
        ),
        ({"nodeSelector": {GKE: "nvidia-h100-80gb"}}, gpus(1, "nvidia.com/mig-3g.40gb"), ("1xH100:3g.40gb",)),
        (affinity((TYPE, ["g5.xlarge", "g5.12xlarge"]), (GKE, ["nvidia-l4"])), gpus(2), ("4xA10G", "2xL4")),
        (affinity((TYPE, ["g5.xlarge"])), gpus(2), ("1xA10G",)),
        (affinity((GKE, ["nvidia-l4", "nvidia-b200"])) | {"nodeSelector": {GKE: "nvidia-l4"}}, gpus(1), ("1xL4",)),
    ],
)
def test_selectors_name_the_machines(spec, resources, cards):
    assert only(pod(spec, resources=resources)).cards == cards


def test_the_table_names_known_cards():
    labels = table("node_labels", NodeLabels)
    assert {*labels.instances, *labels.names.values()} <= set(known_gpus())
    assert card_named("NVIDIA-A100-SXM4-80GB").card.name == "A100-80GB"
