"""Applies the chat template and generates from meta weights. What the simulation may have caused is a gap."""

from __future__ import annotations

import os
import re
import signal
import traceback
from typing import Any

import torch

from kernels_probe.channel import Job
from kernels_probe.simulation import journal
from kernels_probe.simulation.journal import CannotTell, progress

from . import names

TEXT = "Hi"
GREETING = {"role": "user", "content": TEXT}
# Some templates need a system message, and some need content in parts.
CHATS = (
    [GREETING],
    [{"role": "system", "content": "Be brief."}, GREETING],
    [{"role": "user", "content": [{"type": "text", "text": TEXT}]}],
)
NEW_TOKENS = 2  # the second is the first to read the cache
LONGEST_SECONDS = 60
WORDS_SHOWN = 200
WRONG_CALL = re.compile(r"(\w+\.)?(forward|prepare_inputs_for_generation)\(\) (got an unexpected|missing)")
FINISHED, REFUSED = 0, 3  # the statuses of a trial


def send(model: Any, tokenizer: Any, job: Job) -> None:
    """Raises only what a real request would raise too."""
    text = _as_chat(tokenizer) if getattr(tokenizer, "chat_template", None) and job["task"] != "encoder" else TEXT
    # In a copy of this process, since a native kernel that is given no values may crash.
    if (trial := os.fork()) == 0:
        _try(model, tokenizer, text, job)
    status = os.waitstatus_to_exitcode(os.waitpid(trial, 0)[1])
    if status == REFUSED:
        try:
            _generate(model, tokenizer, text, job)
        except Exception as error:
            if _holds_for_any_values(error):
                progress.certain_errors.append(error)
            raise
    elif status != FINISHED:
        _note_gap("it took too long" if status == -signal.SIGALRM else "it crashed")


def _as_chat(tokenizer: Any) -> str:
    faults = []
    for messages in CHATS:
        try:
            return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        except Exception as error:
            faults.append(error)
    fault = faults[0]
    if not isinstance(fault, ImportError):
        fault = ValueError(f"The chat template fails for a plain chat: {fault}").with_traceback(fault.__traceback__)
    progress.certain_errors.append(fault)  # no tensor is involved
    raise fault


def _try(model: Any, tokenizer: Any, text: str, job: Job) -> None:
    status = FINISHED
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(LONGEST_SECONDS)
        _generate(model, tokenizer, text, job)
        journal.note(replied=True)
    except (Exception, CannotTell) as error:
        if _holds_for_any_values(error):
            status = REFUSED
        else:
            _note_gap(f"{type(error).__name__}: {' '.join(str(error).split())[:WORDS_SHOWN].rstrip('.')}")
    finally:
        os._exit(status)


def _generate(model: Any, tokenizer: Any, text: str, job: Job) -> None:
    encoded = tokenizer(text, return_tensors="pt", return_token_type_ids=False)
    inputs = {name: tensor.to(job["devices"][0]) for name, tensor in encoded.items()}
    with torch.no_grad():
        if job["task"] == "encoder":
            model.eval()(**inputs)
        else:  # it cannot sample from logits that have no values
            model.eval().generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, num_beams=1)


def _holds_for_any_values(error: BaseException) -> bool:
    """Tells whether code asked for something that the installed packages lack, as a model's own often does."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    is_in_model = package in (names.PACKAGE, names.MODELS_OWN_CODE)
    if isinstance(error, TypeError):
        return bool(WRONG_CALL.match(str(error)))
    if isinstance(error, AttributeError):
        owner = type(getattr(error, "obj", None))
        return is_in_model and owner.__module__.startswith(names.PACKAGE) and not issubclass(owner, torch.nn.Module)
    # transformers itself may import a package only because the dry run fetched no kernel.
    return package == names.MODELS_OWN_CODE and type(error) in (NameError, ModuleNotFoundError)


def _note_gap(why: str) -> None:
    journal.gap(f"The first forward pass did not finish on weights that have no values ({why}).")
