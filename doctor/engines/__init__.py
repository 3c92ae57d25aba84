"""One module for each engine. Each turns a request into the Plan of what that engine would really do."""

from doctor.engines.base import Engine
from doctor.engines.llama_cpp import LlamaCpp
from doctor.engines.sglang import Sglang
from doctor.engines.tgi import Tgi
from doctor.engines.transformers import Transformers
from doctor.engines.vllm import Vllm

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (Transformers(), Vllm(), Tgi(), Sglang(), LlamaCpp())}
