"""How KV connectors reach vLLM's cache, from each one's kv_cache_access in 0.36.0."""

from collections.abc import Iterator
from typing import Any, Literal

# It needs an ordinary allocation, it exports NVLink fabric handles, or it registers the memory for RDMA.
Access = Literal["plain", "fabric", "registered"]

REGISTERING = ("Mooncake", "MoRIIO", "UMBP")


def cache_access(transfer: dict[str, Any]) -> Iterator[Access]:
    """Reads the value of --kv-transfer-config."""
    name, extra = str(transfer.get("kv_connector")), transfer.get("kv_connector_extra_config")
    extra = extra if isinstance(extra, dict) else {}
    if name == "MultiConnector" and isinstance(extra.get("connectors"), list):
        for child in extra["connectors"]:
            yield from cache_access(child) if isinstance(child, dict) else ()
    if extra.get("custom_mem_pool"):
        yield "plain"
    if name == "LMCacheMPConnector":
        if str(extra.get("lmcache.mp.use_vmm_api")).lower() == "false":
            yield "plain"
        elif str(extra.get("lmcache.mp.isolated_ipc")).lower() == "true":
            yield "fabric"
    if name.startswith("Nixl"):
        yield from () if transfer.get("kv_buffer_device") == "cpu" else ("fabric", "registered")
    elif name.startswith(REGISTERING):
        yield "registered"
