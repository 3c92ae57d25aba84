"""Runs a loaded model and measures its output. Judging the measurements is the doctor's job."""

from __future__ import annotations

import math
from typing import Any

import torch
import transformers

from kernels_probe.channel import Job, step
from kernels_probe.warmup import similarity
from kernels_probe.warmup.generating import LocalSpeaker, is_finite
from kernels_probe.warmup.interview import Interview, as_sample
from kernels_probe.warmup.prompts import PASSAGE, QUESTION
from kernels_probe.warmup.tracing import Trace

NEAR_ENOUGH = 0.9


class NotFinite(Exception):
    """The logits hold NaN or infinity. Not an error of the run, so it is never reported as one."""


class Exercise:
    def __init__(self, model: Any, tokenizer: Any, job: Job) -> None:
        self.model, self.tokenizer, self.job = model, tokenizer, job
        self.device = next(model.parameters()).device
        self.results: dict[str, Any] = {"samples": [], "not_checked": []}
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token or tokenizer.convert_ids_to_tokens(0)
        self.speaker = LocalSpeaker(model, tokenizer, job["task"], job["positions"])
        self._tokenize = self.speaker.tokenize

    def run(self) -> None:
        task = self.job["task"]
        with torch.no_grad():
            if task == "encoder":
                self._encode()
            else:
                self._interview()
                self._score_passage()
            if task == "vision-language":
                self._describe_image()
            if self.job["length"] and not self._has_run_its_batch():
                self._prefill(self.job["batch_size"], self.job["length"])

    def _interview(self) -> None:
        """Interviews the model. An encoder-decoder was never taught to go on with its input, so it only answers."""
        interview = Interview(self.speaker, self.job, step)
        interview.run(continues_text=self.job["task"] != "encoder-decoder")
        self.results.update(interview.results, **self.speaker.timings)
        if not interview.is_finite:
            raise NotFinite

    def _has_run_its_batch(self) -> bool:
        """Tells whether the list to repeat came near enough to the size that was asked for."""
        sequences, length = self.speaker.largest_batch
        return bool(sequences * length >= NEAR_ENOUGH * self.job["batch_size"] * self.job["length"])

    def _prefill(self, sequences: int, length: int) -> None:
        step(f"running a prefill of {sequences} x {length} tokens")
        passage = self._tokenize([PASSAGE])["input_ids"]
        tokens = passage.repeat(sequences, length // passage.shape[1] + 1)[:, :length]
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if self.job["task"] == "encoder":
            finite = is_finite(self.model(**inputs)[0])
        else:
            finite = self.speaker.generate(inputs, 1)[0].finite
        if not finite:
            raise NotFinite
        self.results["longest_prefill"] = length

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
        (reply,) = self.speaker.generate(dict(inputs.to(self.device, self.model.dtype)), 6)
        self.results["samples"].append(as_sample("What colour is this? (a red image)", reply))
        if not reply.finite:
            raise NotFinite

    def _encode(self) -> None:
        step("encoding")
        outputs = self._watched(**self._tokenize([QUESTION, PASSAGE]))[0].float()
        if not is_finite(outputs):
            raise NotFinite
        self.results["constant_output"] = bool(torch.equal(outputs[0], outputs[1]))
        if self.model.base_model is self.model:  # it has no head, so its states are what an embedder pools
            self.results["separation"] = similarity.separation(self._embed(similarity.TEXTS))
        if type(self.model).__name__.endswith("ForMaskedLM") and self.tokenizer.mask_token_id is not None:
            tokens = self._tokenize([PASSAGE])["input_ids"]
            masked, hidden = tokens.clone(), slice(3, -1, 6)
            masked[0, hidden] = self.tokenizer.mask_token_id
            self._note_likelihood(self.model(input_ids=masked).logits[0, hidden], tokens[0, hidden], decisive=False)

    def _embed(self, texts: tuple[str, ...]) -> Any:
        inputs = self._tokenize(texts)
        states = self.model(**inputs)[0].float()
        if states.dim() == 2:  # it pools by itself
            return states.tolist()
        mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
        return (states * mask[..., None].to(states.device)).sum(1).tolist()
