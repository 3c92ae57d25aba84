"""The first request to llama-server. Its template is applied apart, so that one token is all that is computed."""

from http import HTTPStatus

from doctor.engines.common.ggml_startup.complaints import Complaint
from doctor.engines.common.ggml_startup.course import Ending, unanswered
from doctor.engines.common.ggml_startup.server import CallFailed, Server

STAGE = "request"
GREETING = {"role": "user", "content": "Hi"}
CHATS = ([GREETING], [{"role": "system", "content": "Be brief."}, GREETING])


def first_request(server: Server) -> Ending:
    try:
        if _embeds(server):
            return Ending(got_through=True, stage=STAGE)
        if fault := _template_fault(server):
            return Ending(complaint=Complaint(f"The chat template fails for a plain chat: {fault}", STAGE))
        server.call("/completion", {"prompt": "Hi", "n_predict": 1})
    except CallFailed as error:
        return Ending(got_through=True, stage="server", gaps=(unanswered(str(error)),))
    return Ending(got_through=True, stage=STAGE)


def _embeds(server: Server) -> bool:
    try:
        server.call("/embedding", {"content": "Hi"})
    except CallFailed as error:
        if error.status != HTTPStatus.NOT_IMPLEMENTED:
            raise
        return False
    return True


def _template_fault(server: Server) -> str | None:
    """Gives the template's error, if it takes no chat at all. Some need a system message, and some forbid one."""
    faults = []
    for messages in CHATS:
        try:
            server.call("/apply-template", {"messages": messages})
        except CallFailed as error:
            if error.status in (None, HTTPStatus.NOT_FOUND):
                raise
            faults.append(" ".join(str(error).split()))
        else:
            return None
    return faults[0]
