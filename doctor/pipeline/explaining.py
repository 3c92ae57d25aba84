"""A crash log's cause, as the same kind of report that a check gives."""

import codecs
import io
from collections.abc import Iterator

from msgspec.structs import replace

from doctor.diagnosis.log import LogReading, read_log
from doctor.diagnosis.subjects import subjects
from doctor.diagnosis.tables import broken_logs
from doctor.engines.registry import broken_engines
from doctor.errors import UsageError
from doctor.facts import Finding, Fix, passed, unanswered, warned
from doctor.facts.report import Explanation, LogFacts, Verdict
from doctor.report.documents import stamp
from doctor.report.redaction.redact import redacted

VERDICTS: dict[str, Verdict] = {"cause": "fail", "symptom": "fail", "healthy": "pass", "unknown": "incomplete"}
# Text in any other form would be read as noise, and get a misleading "cannot tell".
NOT_TEXT = {
    codecs.BOM_UTF16_LE: "is in UTF-16. Save it as UTF-8",
    codecs.BOM_UTF16_BE: "is in UTF-16. Save it as UTF-8",
    b"\x1f\x8b": "is compressed. Pass it through zcat",
}


def explain(log: io.BufferedReader, name: str) -> Explanation:
    if problem := NOT_TEXT.get(log.peek(2)[:2]):
        raise UsageError(f"{name} {problem}.")
    reading = read_log(io.TextIOWrapper(log, encoding="utf-8-sig", errors="replace", newline=""))
    report = Explanation(
        **stamp(),
        kind="explain",
        verdict=VERDICTS[reading.outcome],
        depth_requested="static",
        depth_reached="static",
        root_cause=reading.failure.cause if reading.failure else None,
        findings=tuple(_findings(reading)),
        not_checked=("Only the log was read, not the machine.", *_unknown_engines()),
        request={"log": name},
        facts=LogFacts(
            outcome=reading.outcome,
            confidence=reading.confidence,
            hardware=reading.hardware,
            misleading=reading.misleading,
            command=reading.command,
        ),
    )
    return redacted(report, context=reading.opening)


def _unknown_engines() -> Iterator[str]:
    for name, problem in {**broken_engines(), **broken_logs()}.items():
        yield f"The messages of {name} could not be loaded: {problem}"


def _how_sure(reading: LogReading) -> str:
    if reading.confidence == "high":
        return "Confidence: high. This message is known to have this cause."
    grounds = f"This rests on {' and '.join(reading.grounds)}" if reading.grounds else "Nothing points to one"
    return f"Confidence: {reading.confidence}. No error proves a cause. {grounds}."


def _findings(reading: LogReading) -> Iterator[Finding]:
    if reading.failure:
        yield replace(reading.failure, evidence=(*reading.failure.evidence, _how_sure(reading))).finding()
        for suspect in reading.suspects[1:]:
            yield warned(suspect.summary, fix=suspect.fix, id=suspect.cause)
    elif reading.outcome == "healthy":
        yield passed("The server started, and no error follows", id="warmup.run")
    elif reading.innermost:
        fix = Fix("Send it a request, and explain the longer log. If that fails, start from this error.")
        yield unanswered(
            "It went on after an error, but has not answered since", reading.innermost, fix=fix, id="warmup.run"
        )
    else:
        fix = Fix("Get the whole log from its first line, with the workers' output, and `dmesg` after a sudden death.")
        reached = [f"The log ends while {subjects().stage[reading.stage].doing}"] if reading.stage else []
        yield unanswered("There is neither an error nor a finished start-up", *reached, fix=fix, id="warmup.run")
