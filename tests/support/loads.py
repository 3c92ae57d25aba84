"""What transformers really holds after a load."""


def tensor_bytes(value, seen):
    import torch

    if id(value) in seen:
        return 0
    seen[id(value)] = value
    if torch.is_tensor(value):
        return value.numel() * value.element_size()
    members = value if isinstance(value, list | tuple) else value.values() if isinstance(value, dict) else None
    return sum(tensor_bytes(member, seen) for member in members or getattr(value, "__dict__", {}).values())


def measure(folder, task, dtype, quantize, tokens):
    """Bytes of the weights, and of the cache after a prefill of `tokens`, if there are any."""
    import torch

    from kernels_probe import loading

    job = {"folder": folder, "task": task, "dtype": dtype, "quantize": quantize, "devices": ["cpu"]}
    model, _ = loading.load(dict.fromkeys(("attention", "adapter", "double_quant", "trust_remote_code"), False) | job)
    weights, ids = loading.really_used(model)["weights_bytes"], torch.ones(1, tokens, dtype=torch.long)
    if not tokens:
        return weights, 0
    with torch.no_grad():
        output = model(ids, use_cache=True, **({"decoder_input_ids": ids} if task == "encoder-decoder" else {}))
    return weights, tensor_bytes(output.past_key_values, {})
