"""What Ollama refuses, and what it quietly does not honour."""

from collections.abc import Iterator

from doctor.engines.common.ggml import QUANTIZED_BLOCK, architecture_objections
from doctor.engines.common.settings import length_objections
from doctor.engines.objections import caution, refusal
from doctor.engines.ollama.back_ends import why_unusable
from doctor.engines.ollama.defaults import architecture, asked_cache_type, asked_context, can_flash, runner
from doctor.engines.ollama.models import parameters_of
from doctor.engines.ollama.options import CACHE_TYPES, PREFIX, OllamaDeploy
from doctor.engines.parts import Choices, Lengths, Placement
from doctor.facts.base import release
from doctor.facts.finding import Basis, Finding
from doctor.facts.request import Launch

# What people set by analogy with a Modelfile, and what they mean.
INSTEAD = {
    "OLLAMA_NUM_CTX": "Set OLLAMA_CONTEXT_LENGTH.",
    "OLLAMA_NUM_GPU": "Set PARAMETER num_gpu in a Modelfile.",
    "OLLAMA_NUM_THREAD": "Set PARAMETER num_thread in a Modelfile.",
}
ON_THE_SERVER = "Set it where `ollama serve` starts. For the system's service, run `systemctl edit ollama`."


def objections(deploy: OllamaDeploy, choices: Choices) -> Iterator[Finding]:
    yield from length_objections(deploy)
    yield from _gpu(deploy, choices.placement)
    yield from _libraries(deploy)
    yield from _command(deploy, deploy.request.launch or Launch())
    yield from _variables(deploy, deploy.request.launch or Launch())
    yield from _lengths(deploy, choices.lengths)
    yield from _cache(deploy, choices.precision.kv_cache_dtype)
    yield from _model(deploy)


def _gpu(deploy: OllamaDeploy, placement: Placement) -> Iterator[Finding]:
    if placement.gpus and (unusable := why_unusable(deploy, placement.device, placement.gpus)):
        summary = f"This build of Ollama cannot use {placement.gpus[0].name}, and will run on the CPU without a word"
        fix = f"{unusable.fix} If the CPU is meant, pass --device cpu."
        basis: Basis = "rule" if deploy.installed.back_ends is None else "observed"
        yield refusal("gpu.visible", "build-suits-device", summary, unusable.why, fix=fix, basis=basis)


def _libraries(deploy: OllamaDeploy) -> Iterator[Finding]:
    """Warns of another release's ggml, which has the same symbols and other structures, so it links and crashes."""
    for path in deploy.installed.foreign_libraries:
        summary = "Ollama would load another program's library in the place of its own, and may crash"
        fix = "Install Ollama in a prefix of its own, apart from llama.cpp."
        yield caution("binary.links", "own-libraries", summary, f"The loader takes {path}.", fix=fix, basis="observed")


def _command(deploy: OllamaDeploy, launch: Launch) -> Iterator[Finding]:
    subcommand, container = deploy.options.subcommand, launch.container
    for flag in launch.flags if subcommand == "serve" else (each for each in launch.unmodelled if each[0] == "-"):
        fix = "Leave it out. Its settings are variables, such as OLLAMA_HOST and OLLAMA_CONTEXT_LENGTH."
        yield refusal("engine.flags", "flag-exists", f"`ollama {subcommand}` has no flag {flag}", fix=fix, subject=flag)
    if deploy.options.lacks_name:
        yield refusal("engine.flags", "name-is-given", f"`ollama {subcommand}` needs a model's name", fix="Add it.")
    shares_network = container and any(word.startswith("--net") for word in container.options)
    if container and subcommand != "serve" and not (deploy.options.address or shares_network):
        summary = f"`ollama {subcommand}` needs a server, and this container starts none"
        fix = "Start the container with `serve`, and pull the model afterwards."
        yield caution("engine.flags", "server-is-started", summary, fix=fix)


def _variables(deploy: OllamaDeploy, launch: Launch) -> Iterator[Finding]:
    options, read = deploy.options, deploy.installed.read_variables
    for name in options.ignored:
        summary, fix = f"{name} is not a whole number, so Ollama takes its default", "Write it in digits alone."
        yield caution("engine.flags", "variable-converts", summary, fix=fix, subject=name)
    for name in (each for each in launch.unmodelled if each.startswith(PREFIX)):
        if not any(each.startswith(name) for each in read) and (read or name in INSTEAD):
            summary, fix = f"Ollama does not read {name}", INSTEAD.get(name, "Correct it, or unset it.")
            yield caution(
                "engine.flags", "variable-exists", summary, fix=fix, basis="observed" if read else "rule", subject=name
            )
    of_the_server = {flag.variable for name, flag in deploy.command_line.flags.items() if name != "address"}
    for name in sorted(launch.env.keys() & of_the_server) if options.subcommand != "serve" else ():
        summary = f"`ollama {options.subcommand}` does not read {name}: only the server does"
        counted = "It was counted as if the server had it."
        yield caution("engine.flags", "variable-reaches-server", summary, counted, fix=ON_THE_SERVER, subject=name)


def _lengths(deploy: OllamaDeploy, lengths: Lengths) -> Iterator[Finding]:
    request, own, asked = deploy.request, parameters_of(deploy.model).num_ctx, asked_context(deploy)
    if own > 0 and request.max_total_tokens not in (None, own):
        summary = f"The model's own num_ctx of {own:,} wins over the {request.max_total_tokens:,} that was asked for"
        yield caution("model.context", "parameter-wins", summary, fix="Change PARAMETER num_ctx in its Modelfile.")
    if asked and asked > lengths.total:
        summary = f"Ollama will cut the context from {asked:,} tokens to the model's limit of {lengths.total:,}"
        yield caution("model.context", "context-is-cut", summary, fix=f"Ask for at most {lengths.total:,} tokens.")
    elif (request.max_input_tokens or 0) > lengths.total and not request.max_total_tokens:
        summary = f"The context is {lengths.total:,} tokens, and Ollama cuts a longer prompt without an error"
        setting = "PARAMETER num_ctx" if own else "OLLAMA_CONTEXT_LENGTH"
        yield caution("model.context", "prompt-is-cut", summary, fix=f"Raise {setting}.")
    if (request.batch_size or 1) > lengths.batch_size:
        summary = f"Ollama serves this {architecture(deploy)} model one request at a time, whatever is asked for"
        yield caution("engine.flags", "serves-in-parallel", summary, fix="Unset OLLAMA_NUM_PARALLEL.")


def _cache(deploy: OllamaDeploy, used: str | None) -> Iterator[Finding]:
    asked, head_dim = asked_cache_type(deploy), deploy.shape.head_dim if deploy.shape else 0
    if asked != used and asked not in CACHE_TYPES:
        summary = f"Ollama has no {asked} cache, and will keep it in f16"
        yield caution("engine.flags", "cache-type-exists", summary, fix="Set OLLAMA_KV_CACHE_TYPE to q8_0 or q4_0.")
    elif asked != used:
        summary = f"Ollama will keep the cache in f16, since one in {asked} needs flash attention"
        fix = (
            "Set OLLAMA_FLASH_ATTENTION=1." if can_flash(deploy) else "Unset OLLAMA_KV_CACHE_TYPE: this model has none."
        )
        yield caution("engine.flags", "quantized-cache-needs-flash", summary, fix=fix)
    elif used != "f16" and head_dim % QUANTIZED_BLOCK and runner(deploy) != "own":
        summary = f"A quantized cache needs heads in blocks of {QUANTIZED_BLOCK}, and these have {head_dim} values"
        yield refusal("engine.flags", "heads-fill-blocks", summary, fix="Unset OLLAMA_KV_CACHE_TYPE.")


def _model(deploy: OllamaDeploy) -> Iterator[Finding]:
    model = deploy.model
    if model is None or model.checkpoint is None:
        return
    yield from architecture_objections(model, "Ollama", "Name it in a Modelfile, in a FROM line after its model's.")
    if not model.checkpoint.has_tokenizer and architecture(deploy) != "clip":
        summary, fix = "The file holds no tokenizer", "Fetch or convert it again."
        yield refusal("model.files", "has-tokenizer", summary, fix=fix, basis="observed")
    if parameters_of(model).has_draft:
        summary = "The Modelfile's DRAFT was not counted, and Ollama 0.24 refuses one beside a GGUF file"
        yield caution("engine.flags", "draft-is-taken", summary, fix="Leave it out, or create the model to be sure.")
    required, installed = parameters_of(model).requires, deploy.request.engine_version or deploy.installed.version
    if any(release(installed)) and (*release(installed), 0) < release(required.removeprefix("v")):
        summary = f"The model asks for Ollama {required}, and this is {installed}"
        yield caution("model.architecture", "release-suffices", summary, fix="Upgrade Ollama.", basis="observed")
