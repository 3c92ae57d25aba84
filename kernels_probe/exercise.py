"""Runs a loaded model and measures its output. Judging the measurements is the doctor's job."""

from __future__ import annotations

import math
import time
from typing import Any

import torch
import transformers

from kernels_probe.channel import Job, step
from kernels_probe.prompts import NEW_TOKENS, PASSAGE, PROMPTS, QUESTION, shortened
from kernels_probe.tracing import Trace


class NotFinite(Exception):
    """The logits hold NaN or infinity. Not an error of the run, so it is never reported as one."""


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


class Exercise:
    def __init__(self, model: Any, tokenizer: Any, job: Job) -> None:
        self.model, self.tokenizer, self.job = model, tokenizer, job
        self.device = next(model.parameters()).device
        self.results: dict[str, Any] = {"samples": [], "not_checked": []}
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token or tokenizer.convert_ids_to_tokens(0)

    def run(self) -> None:
        with torch.no_grad():
            if self.job["task"] == "encoder":
                self._encode()
            else:
                self._answer_prompts()
                self._score_passage()
            if self.job["task"] == "vision-language":
                self._describe_image()
            if self.job["long_prefill"]:
                self._prefill(*self.job["long_prefill"])

    def _prefill(self, sequences: int, length: int) -> None:
        step(f"running a prefill of {sequences} x {length} tokens")
        passage = self._tokenize([PASSAGE])["input_ids"]
        tokens = passage.repeat(sequences, length // passage.shape[1] + 1)[:, :length]
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if self.job["task"] != "encoder":
            self._generate([], inputs, 1)
        elif not is_finite(self.model(**inputs)[0]):
            raise NotFinite
        self.results["longest_prefill"] = length

    def _tokenize(self, texts: list[str], **options: Any) -> dict[str, Any]:
        encoded = self.tokenizer(texts, return_tensors="pt", padding=True, **options)
        return {name: encoded[name].to(self.device) for name in ("input_ids", "attention_mask") if name in encoded}

    def _generate(self, prompts: list[str], inputs: dict[str, Any], new_tokens: int = NEW_TOKENS) -> list[float]:
        """The seconds after which each token was ready."""
        watcher, started = Watcher(), time.perf_counter()
        output = self.model.generate(
            **inputs,
            max_new_tokens=new_tokens,
            min_new_tokens=min(2, new_tokens),  # so that a decode step runs
            do_sample=False,
            num_beams=1,
            pad_token_id=self.tokenizer.pad_token_id,
            logits_processor=transformers.LogitsProcessorList([watcher]),
            return_dict_in_generate=False,
        )
        skipped = 1 if self.job["task"] == "encoder-decoder" else inputs["input_ids"].shape[1]
        for prompt, row in zip(prompts, output[:, skipped:].tolist()):
            tokens = self._until_end(row)
            self.results["samples"].append(
                {
                    "prompt": shortened(prompt),
                    "text": self.tokenizer.decode(tokens),
                    "tokens": len(tokens),
                    "distinct_tokens": len(set(tokens)),
                }
            )
        if not watcher.finite:
            raise NotFinite
        return [moment - started for moment in watcher.times]

    def _until_end(self, row: list[int]) -> list[int]:
        ends = self.model.generation_config.eos_token_id
        ends = ends if isinstance(ends, list) else [ends]
        return row[: next((position for position, token in enumerate(row) if token in ends), len(row))]

    def _answer_prompts(self) -> None:
        step("running a prefill and a decode")
        chats = bool(getattr(self.tokenizer, "chat_template", None))
        texts = [self._as_chat(prompt) if chats else prompt for prompt in PROMPTS]
        self.tokenizer.padding_side = "right" if self.job["task"] == "encoder-decoder" else "left"
        times = self._generate(list(PROMPTS), self._tokenize(texts, add_special_tokens=not chats))
        self.results["first_token_seconds"] = round(times[0], 3)
        if len(times) > 1:
            self.results["tokens_per_second"] = round((len(times) - 1) / (times[-1] - times[0]), 1)

    def _as_chat(self, prompt: str) -> str:
        content = [{"type": "text", "text": prompt}] if self.job["task"] == "vision-language" else prompt
        messages = [{"role": "user", "content": content}]
        return str(self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))

    def _score_passage(self) -> None:
        step("scoring plain text")
        inputs = self._tokenize([PASSAGE])
        tokens = inputs["input_ids"]
        if self.job["task"] == "encoder-decoder":  # asked to copy its input
            self._note_likelihood(self._watched(**inputs, labels=tokens).logits[0], tokens[0], decisive=False)
        else:
            self._note_likelihood(self._watched(**inputs).logits[0, :-1], tokens[0, 1:], decisive=True)

    def _watched(self, **inputs: Any) -> Any:
        if self.job["dtype"] != "float16":
            return self.model(**inputs)
        with Trace(self.model) as trace:
            output = self.model(**inputs)
        self.results["float16_peak"] = trace.float16_peak
        return output

    def _note_likelihood(self, logits: Any, targets: Any, decisive: bool) -> None:
        if not is_finite(logits):
            raise NotFinite
        loss = float(torch.nn.functional.cross_entropy(logits.float(), targets.to(logits.device)).clamp(max=1e4))
        chance = math.log(logits.shape[-1])
        self.results["likelihood"] = {"loss": round(loss, 3), "chance": round(chance, 3), "decisive": decisive}

    def _describe_image(self) -> None:
        step("describing an image")
        try:
            from PIL import Image

            trust = self.job["trust_remote_code"]
            processor = transformers.AutoProcessor.from_pretrained(self.job["folder"], trust_remote_code=trust)
            content = [{"type": "image"}, {"type": "text", "text": "What colour is this?"}]
            text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
            if getattr(processor.image_processor, "do_image_splitting", False):
                processor.image_processor.do_image_splitting = False  # one tile runs the same kernels as seventeen
            inputs = processor(text=[text], images=[Image.new("RGB", (224, 224), "red")], return_tensors="pt")
        except Exception as error:  # a text-only deploy needs none of this
            reason = " ".join(str(error).split())[:160]
            self.results["not_checked"].append(
                f"The vision encoder was not run: no image could be prepared ({reason})."
            )
            return
        self._generate(["What colour is this? (a red image)"], dict(inputs.to(self.device, self.model.dtype)), 6)

    def _encode(self) -> None:
        step("encoding")
        outputs = self._watched(**self._tokenize([QUESTION, PASSAGE]))[0].float()
        if not is_finite(outputs):
            raise NotFinite
        self.results["constant_output"] = bool(torch.equal(outputs[0], outputs[1]))
        if type(self.model).__name__.endswith("ForMaskedLM") and self.tokenizer.mask_token_id is not None:
            tokens = self._tokenize([PASSAGE])["input_ids"]
            masked, hidden = tokens.clone(), slice(3, -1, 6)
            masked[0, hidden] = self.tokenizer.mask_token_id
            self._note_likelihood(self.model(input_ids=masked).logits[0, hidden], tokens[0, hidden], decisive=False)
