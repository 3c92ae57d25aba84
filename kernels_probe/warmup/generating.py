"""Has a model that transformers loaded write text."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any

import transformers

from kernels_probe.warmup.speaker import REASONING_START, Refused, Reply


def is_finite(logits: Any) -> bool:
    """Minus infinity is how a model rules a token out."""
    return math.isfinite(float(logits.max())) and not bool(logits.isnan().any())


class Watcher:
    """A logits processor that changes nothing."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.finite = True

    def __call__(self, _: Any, scores: Any) -> Any:
        self.finite = self.finite and is_finite(scores)
        self.times.append(time.perf_counter())
        return scores


class LocalSpeaker:
    def __init__(self, model: Any, tokenizer: Any, task: str, positions: int | None) -> None:
        """Wraps a model. `positions` is the size of a learned table of them, past which the model would crash."""
        self._model, self._tokenizer, self._task, self._context = model, tokenizer, task, positions
        self.chats = bool(getattr(tokenizer, "chat_template", None))
        self.timings: dict[str, float] = {}  # of the first batch
        self.largest_batch = (0, 0)  # its sequences, and their length
        tokenizer.padding_side = "left" if task in ("causal", "vision-language") else "right"

    def answer(self, prompts: Sequence[str], tokens: int) -> list[Reply]:
        texts = [self._as_asked(prompt) for prompt in prompts]
        replies = self.generate(self.tokenize(texts, add_special_tokens=not self.chats), tokens)
        opened = _reasoning_opened_by(texts[0]) if self.chats else ""
        return [reply._replace(text=opened + reply.text) for reply in replies]

    def continue_texts(self, texts: Sequence[str], tokens: int) -> list[Reply]:
        return self._continue(self.tokenize(texts), tokens)

    def continue_answer(self, prompt: str, start: str, tokens: int) -> Reply:
        return self._continue(self.tokenize([self._as_asked(prompt) + start], add_special_tokens=False), tokens)[0]

    def count_tokens(self, text: str) -> int:
        return len(self._tokenizer(self._as_asked(text))["input_ids"])

    def tokenize(self, texts: Sequence[str], **options: Any) -> dict[str, Any]:
        encoded = self._tokenizer(list(texts), return_tensors="pt", padding=True, **options)
        device = next(self._model.parameters()).device
        return {name: encoded[name].to(device) for name in ("input_ids", "attention_mask") if name in encoded}

    def generate(self, inputs: dict[str, Any], tokens: int, **settings: Any) -> list[Reply]:
        width = inputs["input_ids"].shape[1]
        if self._context and width >= self._context:
            raise Refused(f"its {width:,} tokens leave no room in a context of {self._context:,}")
        self.largest_batch = max(self.largest_batch, (len(inputs["input_ids"]), width), key=math.prod)
        watcher, started = Watcher(), time.perf_counter()
        output = self._model.generate(
            **inputs,
            max_new_tokens=min(tokens, self._context - width) if self._context else tokens,
            min_new_tokens=min(2, tokens),  # so that a decode step runs
            do_sample=False,
            num_beams=1,
            pad_token_id=self._tokenizer.pad_token_id,
            logits_processor=transformers.LogitsProcessorList([watcher]),
            return_dict_in_generate=False,
            **settings,
        )
        self.timings = self.timings or _timings(watcher.times, started)
        rows = output[:, 1 if self._task == "encoder-decoder" else width :].tolist()
        lengths = inputs["attention_mask"].sum(1).tolist() if "attention_mask" in inputs else [width] * len(rows)
        return [self._reply(row, watcher.finite, length) for row, length in zip(rows, lengths)]

    def _continue(self, inputs: dict[str, Any], tokens: int) -> list[Reply]:
        """Decodes greedily, without the checkpoint's own penalties, which would keep it from repeating."""
        return self.generate(inputs, tokens, repetition_penalty=1.0, no_repeat_ngram_size=0)

    def _reply(self, row: list[int], finite: bool, prompt_tokens: int) -> Reply:
        ends = self._model.generation_config.eos_token_id
        ends = ends if isinstance(ends, list) else [ends]
        tokens = row[: next((position for position, token in enumerate(row) if token in ends), len(row))]
        was_cut = len(tokens) == len(row)
        return Reply(self._tokenizer.decode(tokens), len(tokens), len(set(tokens)), finite, prompt_tokens, was_cut)

    def _as_asked(self, prompt: str) -> str:
        if not self.chats:
            return prompt
        content = [{"type": "text", "text": prompt}] if self._task == "vision-language" else prompt
        messages = [{"role": "user", "content": content}]
        return str(self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))


def _reasoning_opened_by(template: str) -> str:
    """Gives the mark with which some templates start the model's reasoning for it."""
    marks = REASONING_START.findall(template)
    return marks[-1] if marks and template.rstrip().endswith(marks[-1]) else ""


def _timings(moments: list[float], started: float) -> dict[str, float]:
    timings = {"first_token_seconds": round(moments[0] - started, 3)}
    if len(moments) > 1:
        timings["tokens_per_second"] = round((len(moments) - 1) / (moments[-1] - moments[0]), 1)
    return timings
