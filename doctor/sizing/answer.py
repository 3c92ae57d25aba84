"""Turns the search into the answer: its rows in order, those that the short table shows, and what was left out."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from doctor.config.settings import flag_of
from doctor.engines.common.settings import ENGINE_SETTINGS
from doctor.facts import Finding, Report, Request
from doctor.facts.fit import Fit, FitRow
from doctor.facts.plan import Plan
from doctor.facts.report import Verdict
from doctor.report.documents import stamp
from doctor.report.formats.readable_fit import ReadableFit
from doctor.sizing.attempts import MEMORY, Attempt, Load
from doctor.sizing.hardware import Sizes
from doctor.sizing.prices import Prices
from doctor.sizing.search import ONLY_JUST, Found, Search
from doctor.sizing.what_ifs import WhatIfs

READING_THE_MODEL = ("model.access", "model.files")
FEATURED_AS_ASKED, FEATURED_AT_LOAD = 7, 3


def answer(what_ifs: WhatIfs, cards: Sequence[Sizes], prices: Prices, keeps_precision: bool, is_narrowed: bool) -> Fit:
    request, general = what_ifs.request, what_ifs.without_hardware()
    plan = general.plan
    fit = ReadableFit(
        **stamp(),
        verdict="incomplete",
        model_id=str(request.model_id),
        engine=plan.engine,
        engine_version=plan.engine_version,
        assumed_version=plan.assumed_version,
        sequences=request.batch_size or 1,
        check_options=tuple(_check_options(what_ifs)),
    )
    if unread := _why_unread(general):
        return replace(fit, findings=unread)
    context = max(plan.max_total_tokens, request.max_total_tokens or 0)  # an engine may cut what was asked for
    baselines = [sizes[0] for sizes in cards if is_narrowed or sizes[0].is_common]
    methods = [] if keeps_precision else _made_at_load(what_ifs, plan)
    search = Search(what_ifs, Load(context, fit.sequences, plan.context_limit), methods, baselines)
    found, refused = search.run(cards)
    found.sort(key=lambda each: _order(each, prices))
    refused.sort(key=lambda each: -each.hardware.memory_bytes)
    shared = _shared_caveats([each.attempt for each in found] or refused[:1])
    featured = found if is_narrowed else _featured(found, prices)
    shown = set(map(id, featured))
    rows = tuple(_row(each, prices, id(each) in shown, shared) for each in found)
    return replace(
        fit,
        verdict=_verdict(rows, refused),
        context=context,
        rows=rows,
        refused=tuple(dict.fromkeys(each.shortfall for each in refused if each.shortfall)),
        notes=(*_notes(what_ifs, search), *_of_several_machines(featured)),
        not_checked=shared,
    )


def _why_unread(report: Report) -> tuple[Finding, ...]:
    unread = [each for each in report.findings if each.id in READING_THE_MODEL and (each.blocks or each.leaves_open)]
    return tuple(each for each in unread if not each.caused_by) or tuple(unread)


def _shared_caveats(attempts: Sequence[Attempt]) -> tuple[str, ...]:
    first = attempts[0].report.not_checked
    return tuple(caveat for caveat in first if all(caveat in each.report.not_checked for each in attempts))


def _verdict(rows: Sequence[FitRow], refused: Sequence[Attempt]) -> Verdict:
    if rows:
        return "pass" if any(row.verdict == "pass" for row in rows) else "warn"
    return "incomplete" if any(each.is_unanswered for each in refused) else "fail"


def _of_several_machines(found: Sequence[Found]) -> list[str]:
    spreads = [each.attempt.report.plan.topology for each in found if each.attempt.hardware.machines > 1]
    if not spreads:
        return []
    if spreads[0] is None:
        return ["The engine cannot span machines, so each serves by itself. Context and Holds are those of one."]
    how = (
        "Start it on each, adding its rank and the first one's address"
        if spreads[0].nodes
        else "Join them in Ray first"
    )
    return [f"A row such as 2x8xH100 is two machines. {how}."]


def _made_at_load(what_ifs: WhatIfs, plan: Plan) -> list[str]:
    """Gives the engine's mildest quantization. One that costs more of the model's quality must be asked for."""
    methods = [
        changes["quantize"] for kind in what_ifs.engine.memory_reductions for changes in kind if "quantize" in changes
    ]
    return [] if plan.quantization else methods[:1]


def _order(found: Found, prices: Prices) -> tuple[object, ...]:
    hardware = found.attempt.hardware
    price = prices.of(hardware)
    return price is None, price or 0, hardware.memory_bytes, hardware.gpus, found.attempt.is_at_load, hardware.name


def _featured(found: Sequence[Found], prices: Prices) -> list[Found]:
    """Chooses the first few of the common cards and of those with a price. Without any, every card may stand in."""
    featured = []
    for is_at_load, most in ((False, FEATURED_AS_ASKED), (True, FEATURED_AT_LOAD)):
        alike = [each for each in found if each.attempt.is_at_load == is_at_load]
        priced = [each for each in alike if prices.of(each.attempt.hardware) is not None]
        common = [each for each in alike[len(priced) :] if each.attempt.hardware.is_common]
        chosen = [*priced, *common] or alike
        is_only_kind = len(alike) == len(found)
        featured += chosen[: FEATURED_AS_ASKED + FEATURED_AT_LOAD if is_only_kind else most]
    return featured


def _row(found: Found, prices: Prices, is_featured: bool, shared: Sequence[str]) -> FitRow:
    attempt, hardware = found.attempt, found.attempt.hardware
    return FitRow(
        gpu=hardware.name,
        card=hardware.card_name,
        count=hardware.cards,
        memory_bytes=hardware.memory_bytes,
        precision=attempt.precision,
        at_load=attempt.is_at_load,
        verdict=attempt.report.verdict,
        max_context=attempt.max_context,
        sequences=attempt.sequences,
        command=attempt.command,
        price=prices.of(hardware),
        is_tight=attempt.is_tight,
        is_featured=is_featured,
        next_smaller=found.next_smaller,
        warnings=tuple(dict.fromkeys(_warnings(attempt))),
        not_checked=tuple(each for each in attempt.report.not_checked if each not in shared),
    )


def _warnings(attempt: Attempt) -> Iterator[str]:
    """Lists a row's warnings. That of memory is reworded, since its figures would differ in every row."""
    if attempt.is_tight:
        yield ONLY_JUST
    for finding in attempt.warnings:
        if finding.id != MEMORY or finding.rule:
            yield finding.summary
        elif not attempt.is_tight:
            yield "It should fit, but the estimate leaves out too much to be sure"


def _check_options(what_ifs: WhatIfs) -> Iterator[str]:
    for name, value in what_ifs.beside_the_command.items():
        for each in value if isinstance(value, tuple) else [value]:
            yield from (flag_of(name), each)


def _notes(what_ifs: WhatIfs, search: Search) -> Iterator[str]:
    request, line, usual = what_ifs.request, what_ifs.engine.command_line, Request()
    if not request.max_total_tokens:
        yield "The context is the engine's default. A shorter --context may need less."
    for name in ("revision", "max_input_tokens", *ENGINE_SETTINGS):
        is_sized = name in ("batch_size", "num_shard")
        if not is_sized and name not in line.settings and getattr(request, name) != getattr(usual, name):
            yield f"`{line.command}` has no flag for {flag_of(name)}, so the commands leave it out."
    if not search.can_spread:
        yield f"`{line.command}` is judged on one GPU. For your own code on more, use `check --gpu --num-shard`."
