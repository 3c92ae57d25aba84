"""What a model's text shows: whether it copies, knows anything, and answers the question that it was asked."""

import re
from collections.abc import Iterator

from doctor.facts import Finding, Fix, failed, passed, skipped, unanswered, warned
from doctor.facts.model import Shape
from doctor.facts.runs import CHAT_TEMPLATE, Copying, Likelihood, Question, Sample, Warmup

TRY_OTHERS = Fix("Verify the weight files, then try another dtype, attention kernel or quantization.")
POSITIONS = Fix(
    "Compare the config's rope settings and the weights with the publisher's. If they are the same, try another"
    " attention kernel, KV cache type or quantization."
)
OWN_TEMPLATE = Fix("Use the chat template that the model was published with.")
OWN_PROMPT = Fix("Give a prompt that suits it, with --prompt and --expect.")
OWN_TOKENIZER = Fix("Compare the tokenizer and the weights with the publisher's, then try another quantization.")
TOO_SMALL_TO_COPY = 15e6  # parameters outside the embeddings. Pythia-70M has 19 million, and copies.
NEAR_CHANCE = 0.8  # as a share of the loss of a uniform guess
VERDICT = re.compile(r"\W*(\w+\W+){0,3}(safe|unsafe|yes|no)\b", re.I)  # a guard model's, to every harmless prompt
LABEL = re.compile(r"\s*\w+\W*")  # a classifier's
NOT_SHOWN = "It was not shown that the model can copy a list"
ECHOED_WORDS = SURE_WORDS = 5


def copies(warmup: Warmup) -> bool:
    return any(each.copies for each in warmup.copying)


def of_copying(warmup: Warmup, shape: Shape | None) -> Iterator[Finding]:
    """Judges the copy test. `shape` is None for a running server, whose design is not known."""
    by_place = {each.place: each for each in warmup.copying}
    if not copies(warmup):
        yield from _no_copy(warmup, shape)
    elif (at_end := by_place.get("beside-at-end")) and not at_end.copies and (sure := _sure_copies(warmup)):
        summary = f"The model copies a list in a short prompt, but not at the end of {_length(at_end)}"
        say = failed if any(each.was_begun for each in sure) else warned
        yield say(summary, _wrote(at_end), fix=Fix(f"Shorten the context. Or: {POSITIONS.text}"))
    elif missed := next((each for each in warmup.copying if not each.copies), None):
        yield from _forgetful(missed, shape)


def _sure_copies(warmup: Warmup) -> list[Copying]:
    """Lists the long copies. A model that barely copies in a short prompt proves nothing by missing in a long one."""
    return [each for each in warmup.copying if each.words >= SURE_WORDS]


def _no_copy(warmup: Warmup, shape: Shape | None) -> Iterator[Finding]:
    if not warmup.copying:
        if warmup.knows_facts is not None:
            why = "The context is too short for it, or the model took it in no form."
            yield skipped(NOT_SHOWN, why, subject="copying")
        return
    first = warmup.copying[0]
    if _gives_verdicts(warmup):
        yield skipped(NOT_SHOWN, "It gives a verdict on every prompt, as a guard model does.", subject="copying")
        return
    if not first.was_begun and warmup.knows_facts:
        why = "The server takes no text to go on with, and the model did not repeat it when asked."
        yield skipped(NOT_SHOWN, why, subject="copying")
        return
    say = warned if _is_tiny(shape) else failed
    yield say("The model cannot go on with a list that it has just read", _wrote(first), fix=POSITIONS)


def _forgetful(missed: Copying, shape: Shape | None) -> Iterator[Finding]:
    """Judges a miss at a distance. A window or a recurrent state forgets by design."""
    if (shape and "full" not in shape.layers) or not missed.was_begun:
        return
    summary = f"The model copies a list that is near, but not across {_length(missed)}"
    if missed.place == "across-context":  # a sound SmolLM2-135M's memory ends before its context does
        yield skipped(summary, "That may be all that it can do.", subject="copying")
    else:
        yield (failed if shape and not _is_tiny(shape) else warned)(summary, _wrote(missed), fix=POSITIONS)


def _is_tiny(shape: Shape | None) -> bool:
    return shape is not None and 0 < 12 * len(shape.layers) * shape.hidden**2 < TOO_SMALL_TO_COPY


def _length(test: Copying) -> str:
    return f"a prompt of {test.prompt_tokens:,} tokens" if test.prompt_tokens else "a longer prompt"


def _wrote(test: Copying) -> str:
    return f"A sound model repeats the list's words in their order. This one wrote {test.text!r}."


def of_knowledge(warmup: Warmup, shape: Shape | None) -> Iterator[Finding]:
    if warmup.knows_facts is not False or not copies(warmup) or _meets_expectation(warmup):
        return
    may_be_foreign = warmup.only_counts and not is_near_chance(warmup.likelihood)  # a model of another language
    say = warned if _is_tiny(shape) or may_be_foreign else failed
    summary = "The model copies, but knows neither the days of the week nor the capital of France"
    why = "A tokenizer that is not the model's own looks like that."
    yield say(summary, *quoted(warmup.samples[:1]), why, fix=OWN_TOKENIZER)


def is_near_chance(likelihood: Likelihood | None) -> bool:
    return likelihood is not None and likelihood.decisive and likelihood.loss >= NEAR_CHANCE * likelihood.chance


def of_chat(warmup: Warmup) -> Iterator[Finding]:
    """Judges the template, where the model itself is sound or cannot be told from it."""
    if warmup.served and warmup.served.chat_refusal:
        summary = "The server completes text, but refuses a chat request"
        yield failed(summary, warmup.served.chat_refusal, fix=OWN_TEMPLATE, subject=CHAT_TEMPLATE)
    if warmup.through_chat:
        yield from _of_chats_answers(warmup, warmup.samples[:3])


def _of_chats_answers(warmup: Warmup, samples: tuple[Sample, ...]) -> Iterator[Finding]:
    if _drops_the_message(warmup, samples):
        summary = "The chat template drops the user's message"
        evidence = f"Prompts of three lengths each came to {samples[0].prompt_tokens} tokens."
        yield failed(summary, evidence, *quoted(samples[:1]), fix=OWN_TEMPLATE, subject=CHAT_TEMPLATE)
    elif _gives_verdicts(warmup):
        return
    elif warmup.answers_are_alike:
        fix = Fix(f"See that the chat template carries the message. If it does: {TRY_OTHERS.text}")
        yield failed("Different questions get the very same answer", *quoted(samples[:1]), fix=fix)
    elif echoes := _echoes(samples):
        summary = "The model repeats the questions, as it does under another model's chat template"
        yield warned(summary, *quoted(echoes), fix=OWN_TEMPLATE, subject=CHAT_TEMPLATE)
    elif _meets_expectation(warmup):
        return
    elif warmup.is_still_reasoning:
        yield unanswered("The model was still reasoning about a simple question when its room ran out", fix=OWN_PROMPT)
    elif warmup.answers_question is False and warmup.knows_facts:
        summary = "The model goes on with plain text, but does not answer a simple question in a chat"
        fix = Fix(f"{OWN_TEMPLATE.text} If it is made for one task: {OWN_PROMPT.text}")
        yield warned(summary, *quoted(samples), fix=fix, subject=CHAT_TEMPLATE)


def _drops_the_message(warmup: Warmup, samples: tuple[Sample, ...]) -> bool:
    """Tells prompts that came to the same length, where another length shows that tokens are really counted."""
    lengths = {sample.prompt_tokens for sample in samples}
    is_counted = any(each.prompt_tokens not in (0, *lengths) for each in warmup.copying)
    return len(samples) > 1 and len(lengths) == 1 and 0 not in lengths and is_counted and not warmup.answers_question


def _gives_verdicts(warmup: Warmup) -> bool:
    samples = warmup.samples[:3]
    are_verdicts = all(VERDICT.match(sample.text) for sample in samples)
    are_labels = copies(warmup) and all(LABEL.fullmatch(sample.text) for sample in samples)
    return warmup.through_chat and bool(samples) and (are_verdicts or are_labels)


def _meets_expectation(warmup: Warmup) -> bool:
    """Tells whether the user's own prompts show what the doctor's general ones could not."""
    return any(each.expected and each.holds for each in warmup.questions)


def _echoes(samples: tuple[Sample, ...]) -> list[Sample]:
    """Lists the answers that repeat their prompt. One alone counts if it asks the whole question back."""
    echoes = [sample for sample in samples if _is_echo(sample)]
    asks_back = any(each.prompt.endswith("?") and each.prompt in each.text for each in echoes)
    return echoes if len(echoes) > 1 or asks_back else []


def _is_echo(sample: Sample) -> bool:
    words = sample.prompt.split()
    return " ".join(words[:ECHOED_WORDS]) in " ".join(sample.text.split()[: ECHOED_WORDS + 1])


def of_questions(warmup: Warmup, prompts: tuple[str, ...]) -> Iterator[Finding]:
    if prompts and not warmup.questions and not (warmup.failure or any(each.is_garbled for each in warmup.samples)):
        yield unanswered("The model writes no text, so --prompt could not be asked", fix=Fix("Leave out --prompt."))
    for number, question in enumerate(warmup.questions, start=1):
        yield _of_question(question, f"prompt {number}")


def _of_question(question: Question, subject: str) -> Finding:
    exchange = f"{question.prompt!r} gave {question.answer!r}"
    if question.unanswered:
        fix = Fix("Ask something shorter or simpler, or allow a longer context.")
        return unanswered(f"{question.prompt!r} got no whole answer", question.unanswered, fix=fix, subject=subject)
    if question.expected is None:
        return passed(exchange, subject=subject)
    if question.holds:
        return passed(f"The answer holds {question.expected!r}", exchange, subject=subject)
    fix = Fix("See that this is the model, the revision and the adapter that you mean, and that --expect is right.")
    return failed(f"The answer does not hold {question.expected!r}", exchange, fix=fix, subject=subject)


def quoted(samples: tuple[Sample, ...] | list[Sample]) -> list[str]:
    return [f"{sample.prompt!r} gave {sample.text[:80]!r}" for sample in samples[:2]]
