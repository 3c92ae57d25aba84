"""What happened when kernels and weights really ran."""

import re
from typing import Literal

from doctor.facts.base import Fact
from doctor.facts.finding import Finding, Fix, failed, unanswered

ServedTask = Literal["generation", "embedding", "reranking", "classification", "pooling", "transcription"]

CHAT_TEMPLATE = "chat template"  # the subject of a finding that no other dtype or kernel could fix
_REPEATS = 6
_NOISE = re.compile(r"([^\w\s.=*#~`\u2500-\u257f-])\1{5,}\s*$|^(?=.*[^\s.=*#~`_-])\W+$", re.S)


class Failure(Fact, frozen=True, kw_only=True):
    """An exception, a signal or a hang, traced to the check id that owns its cause."""

    cause: str
    summary: str
    evidence: tuple[str, ...] = ()
    fix: Fix
    subject: str | None = None
    inconclusive: bool = False  # it stopped the run, but says nothing against the deploy

    def finding(self) -> Finding:
        say = unanswered if self.inconclusive else failed
        return say(self.summary, *self.evidence, fix=self.fix, subject=self.subject, id=self.cause)


class KernelResult(Fact, frozen=True, kw_only=True):
    name: str
    owner: str  # the id of the check that this kernel's health belongs to
    device: str
    error: float | None = None  # relative to the float32 reference; None when the result is not finite
    tolerance: float = 0.0
    skipped: str | None = None
    failure: Failure | None = None
    required: bool = False  # the plan counts on it, so a skip leaves a gap

    @property
    def healthy(self) -> bool:
        within = self.error is not None and self.error <= self.tolerance
        return self.failure is None and (self.skipped is not None or within)


class Rehearsal(Fact, frozen=True, kw_only=True):
    used: "Used | None" = None
    parameters: int = 0
    finite: bool = True
    skipped: str | None = None
    failure: Failure | None = None


class ProbeResults(Fact, frozen=True, kw_only=True):
    kernels: tuple[KernelResult, ...] = ()
    rehearsal: Rehearsal | None = None
    failure: Failure | None = None  # before any kernel could run
    not_checked: tuple[str, ...] = ()


class Used(Fact, frozen=True, kw_only=True):
    """Read back from the loaded model, not copied from the request."""

    model_class: str
    devices: tuple[str, ...]
    dtype: str
    attention: str | None = None
    quantization: str | None = None
    quantized_modules: int = 0
    weights_bytes: int = 0
    missing_weights: tuple[str, ...] = ()  # absent from the checkpoint, so filled with random numbers
    unused_weights: tuple[str, ...] = ()  # in the checkpoint's layers, and with no place in the model
    zeroed_weights: tuple[str, ...] = ()


class Sample(Fact, frozen=True, kw_only=True):
    prompt: str
    text: str
    tokens: int
    distinct_tokens: int
    finite: bool = True  # its log-probabilities, where a server gives them
    prompt_tokens: int = 0  # with the chat template's; zero where a server does not tell

    @property
    def is_stuck(self) -> bool:
        return self.tokens >= _REPEATS and self.distinct_tokens == 1

    @property
    def is_garbled(self) -> bool:
        """Tells NaN or noise. A sound model can get stuck on a word or on blank lines, but not on "!" or on no text."""
        is_noise = not self.text or bool(_NOISE.search(self.text))
        return not self.finite or (self.tokens >= _REPEATS and is_noise)


class NonFinite(Fact, frozen=True, kw_only=True):
    module: str | None = None  # the first whose output holds NaN or infinity
    weight: str | None = None  # a weight of that module that is itself not finite


class Likelihood(Fact, frozen=True, kw_only=True):
    """Nats per token on plain text, beside what a uniform guess would score."""

    loss: float
    chance: float
    decisive: bool = True  # False where a healthy model may never have been trained to predict such text
    of_own_answers: bool = False  # in reports of 0.1.0, of a server that would not score a given text


class Copying(Fact, frozen=True, kw_only=True):
    """Whether the model went on with a list of words that it had read."""

    # The list lay a few hundred tokens back, or right before; or, in the longest prompt, at its start or at its end.
    place: Literal["across", "beside", "across-context", "beside-at-end"]
    copies: bool
    words: int = 0  # that came in their order
    was_begun: bool = True  # otherwise the model could only be asked for it, which a weak one may not understand
    prompt_tokens: int = 0
    text: str = ""


class Question(Fact, frozen=True, kw_only=True):
    """The user's own prompt, and the model's answer without its reasoning."""

    prompt: str
    expected: str | None = None
    answer: str = ""
    holds: bool = False  # what was expected
    unanswered: str | None = None  # why there is no answer to judge


class Separation(Fact, frozen=True, kw_only=True):
    """How well an embedder or a reranker tells texts apart."""

    ordered: float  # how often related texts come out closer than unrelated ones; chance is 0.5
    unrelated_cosine: float | None = None


class Peak(Fact, frozen=True):
    module: str
    value: float


class Trial(Fact, frozen=True):
    """A failed warm-up, run again with one setting changed."""

    change: str
    cured: bool
    command: str | None = None


class Served(Fact, frozen=True, kw_only=True):
    """A server's answers, counted. The samples are the first few and the bad ones."""

    by: str
    answers: int = 0
    garbled: int = 0
    embeds: bool = False
    task: ServedTask = "generation"
    chat_refusal: str | None = None  # its reply to a chat request, where it has a template and only completes
    gpu_share: float | None = None  # of the model's memory, where the server reports it

    @property
    def generates(self) -> bool:
        return self.task == "generation" and not self.embeds  # older reports have no task


class Warmup(Fact, frozen=True, kw_only=True):
    used: Used | None = None
    failure: Failure | None = None
    samples: tuple[Sample, ...] = ()
    non_finite: NonFinite | None = None
    likelihood: Likelihood | None = None
    through_chat: bool = False  # the prompts went through a chat template
    answers_are_alike: bool = False
    answers_question: bool | None = None  # in a chat, it names the capital of France
    is_still_reasoning: bool = False  # about that, when its room ran out
    knows_facts: bool | None = None  # the capital of France, or the next word of a sequence
    only_counts: bool = False  # in digits and letters, which many tokenizers number alike
    copying: tuple[Copying, ...] = ()
    questions: tuple[Question, ...] = ()
    separation: Separation | None = None
    constant_output: bool = False  # an encoder gave different texts the same result
    load_seconds: float | None = None
    first_token_seconds: float | None = None
    tokens_per_second: float | None = None
    peak_memory_bytes: int | None = None
    predicted_memory_bytes: int | None = None
    longest_prefill: int | None = None
    float16_peak: Peak | None = None
    served: Served | None = None
    trials: tuple[Trial, ...] = ()
    not_checked: tuple[str, ...] = ()
