import resource
from collections.abc import Iterator

from doctor.facts import Facts, Finding, Fix, Request, failed, passed, skipped
from doctor.plugin import check

SPARE_FILES = 100


def observe(request: Request) -> dict[str, int] | None:
    is_this_machine = not (request.machine or request.gpu)
    return {"limit": resource.getrlimit(resource.RLIMIT_NOFILE)[0]} if is_this_machine else None


@check("host.open_files")
def check_open_files(facts: Facts) -> Iterator[Finding]:
    """May the server open a socket for each sequence?"""
    seen, needed = facts.extra.get("open_files"), facts.plan.batch_size + SPARE_FILES
    if seen is None:
        yield skipped("The limit on open files is unknown")
    elif 0 <= seen["limit"] < needed:
        yield failed(f"Only {seen['limit']} files may be open", fix=Fix("Raise the limit.", f"ulimit -n {needed}"))
    else:
        yield passed(f"{needed} files may be open")
