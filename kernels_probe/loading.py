"""Loads a model as its user would, under transformers 4.x or 5.x, and reads back what it got."""

from __future__ import annotations

import collections
import importlib.util
import re
from typing import Any

import torch
import transformers

from kernels_probe.channel import Job

AUTO_CLASSES = {
    "causal": ("AutoModelForCausalLM",),
    "encoder-decoder": ("AutoModelForSeq2SeqLM",),
    "vision-language": ("AutoModelForImageTextToText", "AutoModelForVision2Seq", "AutoModelForCausalLM"),
    "encoder": (),
    "speech": ("AutoModelForSpeechSeq2Seq", "AutoModelForCTC"),
}
RELEASE = tuple(int(number) for number in re.findall(r"\d+", transformers.__version__)[:2])
DTYPE = "dtype" if RELEASE >= (4, 56) else "torch_dtype"
BITSANDBYTES_METHODS = ("nf4", "fp4", "int8")
COMPUTED_BUFFERS = re.compile(r"inv_freq|attn.(masked_)?bias|position_ids")  # which old releases saved with the weights


def model_class(job: Job, config: Any) -> Any:
    """Gives the task's Auto class where that knows the model, and otherwise the class that the config declares."""
    remote = getattr(config, "auto_map", {}) if job["trust_remote_code"] else {}
    autos = [name for name in (*AUTO_CLASSES[job["task"]], "AutoModel") if hasattr(transformers, name)]
    usual = [name for name in AUTO_CLASSES[job["task"]][:1] if name in autos and _knows(name, config)]
    declared = [name for name in config.architectures or [] if hasattr(transformers, name)]
    return getattr(transformers, next(iter([*(name for name in autos if name in remote), *usual, *declared, *autos])))


def _knows(auto_class: str, config: Any) -> bool:
    return type(config) in getattr(getattr(transformers, auto_class), "_model_mapping", ())


def options(job: Job) -> dict[str, Any]:
    dtype = getattr(torch, job["dtype"])
    found: dict[str, Any] = {DTYPE: dtype}
    if job["attention"]:
        found["attn_implementation"] = job["attention"]
    if job["quantize"]:
        found["quantization_config"] = _quantization_config(job["quantize"], dtype, job["double_quant"])
    if len(job["devices"]) > 1:
        free = {index: torch.cuda.mem_get_info(index)[0] for index in range(len(job["devices"]))}
        found.update(device_map="auto", max_memory=free)
    elif importlib.util.find_spec("accelerate"):
        found["device_map"] = {"": job["devices"][0]}
    return found


def _as_the_user_calls(job: Job, config: Any) -> dict[str, Any]:
    """Leaves out of the options whatever the user did not ask for, so that the library decides it."""
    found, stored = options(job), getattr(config, "quantization_config", None)
    if not job.get("names_dtype", True):
        del found[DTYPE]
        stored_method = stored.get("quant_method") if isinstance(stored, dict) else None
        if RELEASE < (5, 0) and job["quantize"] not in BITSANDBYTES_METHODS and stored_method != "bitsandbytes":
            found[DTYPE] = "auto"  # the default of later releases, which the report tells the user to pass
    if job["devices"] == ["cpu"] and not (job["quantize"] or stored):  # a quantizer would look for a GPU
        found.pop("device_map", None)
    return found


def _quantization_config(method: str, dtype: Any, double_quant: bool) -> Any:
    settings: dict[str, Any] = {}
    if method == "int8":
        settings = {"load_in_8bit": True}
    elif method in BITSANDBYTES_METHODS:
        settings = {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": method,
            "bnb_4bit_compute_dtype": dtype,
            "bnb_4bit_use_double_quant": double_quant,
        }
    name = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}.get(method, "BitsAndBytesConfig")
    config = getattr(transformers, name)(**settings) if hasattr(transformers, name) else None
    # It drops a setting that it does not know without a word, and would load the model unquantized.
    lacking = name if config is None else next((each for each in settings if not hasattr(config, each)), None)
    if lacking:
        raise ImportError(
            f"transformers {transformers.__version__} has no {lacking}, which {method} needs. Upgrade it."
        )
    return config


def _revision(job: Job) -> dict[str, str]:
    return {"revision": job["revision"]} if job.get("revision") else {}


def read_config(job: Job) -> Any:
    trust = job["trust_remote_code"]
    return transformers.AutoConfig.from_pretrained(job["folder"], trust_remote_code=trust, **_revision(job))


def load_base(job: Job, config: Any) -> tuple[Any, list[str], list[str]]:
    """Returns the model without its adapter, the weights that it lacks, and those that it had no place for."""
    trust = {"trust_remote_code": job["trust_remote_code"]}
    loader = model_class(job, config)
    settings = {
        **_as_the_user_calls(job, config),
        **_revision(job),
        **(trust if loader.__name__.startswith("Auto") else {}),
    }
    model, info = loader.from_pretrained(job["folder"], output_loading_info=True, **settings)
    unused = [name for name in info["unexpected_keys"] if _is_in_a_layer(name, model.config)]
    if "device_map" not in settings and job["devices"] != ["cpu"]:
        model = model.to(job["devices"][0])
    return model, sorted(name for name in info["missing_keys"] if not COMPUTED_BUFFERS.search(name)), unused


def add_adapter(job: Job, model: Any) -> tuple[Any, list[str]]:
    """Returns the adapted model, and the adapter's weights that it had no place for."""
    import peft

    wrapped = peft.PeftModel(model, peft.PeftConfig.from_pretrained(job["adapter"]))
    loaded = wrapped.load_adapter(job["adapter"], "default", torch_device=job["devices"][0])
    return wrapped.get_base_model(), list(loaded.unexpected_keys)


def load(job: Job) -> tuple[Any, dict[str, list[str]]]:
    """Returns the model, and the names of the weights that did not arrive as they should."""
    model, missing, unused = load_base(job, read_config(job))
    if job["adapter"]:
        model, unused_in_adapter = add_adapter(job, model)
        unused += unused_in_adapter
    # A row first: reading every weight again would double the time of a large load.
    matrices = ((name, each) for name, each in model.named_parameters() if each.dim() == 2 and "lora_" not in name)
    zeroed = [
        name
        for name, each in matrices
        if not each.is_meta and not each.data[-1].bool().any() and not each.data.bool().any()
    ]
    return model.eval(), {"missing_weights": missing, "unused_weights": sorted(unused), "zeroed_weights": zeroed}


def _is_in_a_layer(name: str, config: Any) -> bool:
    """Tells whether an unused weight is a layer's. Unused heads, old buffers and speculative layers are normal."""
    is_extra = getattr(config, "num_nextn_predict_layers", 0) or "mtp" in name or COMPUTED_BUFFERS.search(name)
    return bool(re.search(r"(^|model\.|transformer\.)(layers|h)\.\d+\..*(weight|bias)$", name)) and not is_extra


def really_used(model: Any) -> dict[str, Any]:
    elements: collections.Counter[str] = collections.Counter()
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.element_size() > 1:
            elements[str(parameter.dtype)] += parameter.numel()
    embedding = _embedding(model)
    dtype = str(embedding.dtype) if embedding is not None else elements.most_common(1)[0][0]
    methods = collections.Counter(filter(None, (_quantization_of(module, model) for module in model.modules())))
    config = getattr(model.config, "text_config", None) or model.config
    return {
        "model_class": type(model).__name__,
        "devices": sorted({str(parameter.device) for parameter in model.parameters()}),
        "dtype": dtype.replace("torch.", ""),
        "attention": getattr(config, "_attn_implementation", None),
        "quantization": methods.most_common(1)[0][0] if methods else None,
        "quantized_modules": sum(methods.values()),
        "weights_bytes": _weights_bytes(model),
    }


def _embedding(model: Any) -> Any:
    try:
        return getattr(model.get_input_embeddings(), "weight", None)
    except NotImplementedError:  # it takes no tokens
        return None


def _quantization_of(module: Any, model: Any) -> str | None:
    weight = getattr(module, "weight", None)
    if getattr(weight, "quant_state", None) is not None:
        return str(weight.quant_state.quant_type)  # type: ignore[union-attr]
    if type(module).__name__ == "Linear8bitLt":
        return "int8" if module.weight.dtype == torch.int8 else None
    declared = getattr(model.config, "quantization_config", None)
    method = declared.get("quant_method") if isinstance(declared, dict) else getattr(declared, "quant_method", None)
    own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    packed = any(
        t.dim() > 1 and (t.element_size() == 1 or t.dtype == torch.int32) and t.dtype != torch.bool for t in own
    )
    named = re.search("quant|fp4|fp8|hqq", type(module).__name__, re.I)
    return str(getattr(method, "value", method)) if method and (packed or named) else None


def _weights_bytes(model: Any) -> int:
    """Counts the model's bytes, with bitsandbytes' scales, which are neither parameters nor buffers."""
    tensors = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    for parameter in model.parameters():
        state = getattr(parameter, "quant_state", None)
        for holder, name in ((parameter, "SCB"), (state, "absmax"), (getattr(state, "state2", None), "absmax")):
            scale = getattr(holder, name, None)
            if scale is not None:
                tensors[id(scale)] = scale
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
