"""Runs a model that turns speech into text. It hears tones, which take the same kernels as a voice does."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from kernels_probe.channel import Job, step
from kernels_probe.warmup.exercise import Exercise, NotFinite
from kernels_probe.warmup.generating import Watcher, is_finite
from kernels_probe.warmup.prompts import NEW_TOKENS, ONLY_A_TONE, PASSAGE, tone

PITCHES = (440.0, 1500.0)


class Listening(Exercise):
    def __init__(self, model: Any, tokenizer: Any, job: Job) -> None:
        super().__init__(model, tokenizer, job)
        trust = job["trust_remote_code"]
        self.extractor = transformers.AutoFeatureExtractor.from_pretrained(job["folder"], trust_remote_code=trust)
        self.results["not_checked"].append(ONLY_A_TONE)

    def run(self) -> None:
        step("transcribing two tones")
        rate = self.extractor.sampling_rate
        sounds = self.extractor([tone(rate, pitch) for pitch in PITCHES], sampling_rate=rate, return_tensors="pt")
        inputs = dict(sounds.to(self.device, getattr(torch, self.job["dtype"])))
        with torch.no_grad():
            if self.model.config.is_encoder_decoder:
                self._decode(inputs)
                logits = self._score_as_transcript(inputs)
            else:
                logits = self._watched(**inputs).logits
        if not is_finite(logits):
            raise NotFinite
        self.results["constant_output"] = bool(torch.equal(logits[0], logits[1]))

    def _decode(self, inputs: dict[str, Any]) -> None:
        """Decodes a tone. What it writes means nothing, so only the logits are judged."""
        watcher = Watcher()
        watchers = transformers.LogitsProcessorList([watcher])
        self.model.generate(**inputs, max_new_tokens=NEW_TOKENS, min_new_tokens=2, logits_processor=watchers)
        if not watcher.finite:
            raise NotFinite

    def _score_as_transcript(self, inputs: dict[str, Any]) -> Any:
        """Scores a passage. Its decoder is a language model, which finds plain English likely whatever it hears."""
        step("scoring plain text")
        tokens = self._tokenize([PASSAGE] * len(PITCHES))["input_ids"]
        logits = self._watched(**inputs, decoder_input_ids=tokens).logits
        self._note_likelihood(logits[0, :-1], tokens[0, 1:], decisive=False)
        return logits
