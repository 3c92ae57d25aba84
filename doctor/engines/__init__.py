"""One module for each engine. Each turns a request into the Plan of what that engine would really do."""

from doctor.engines.base import Engine
from doctor.engines.transformers import Transformers

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (Transformers(),)}
