"""The cause within a chain of exceptions."""

from doctor.diagnosis.signatures import recognise
from doctor.facts import Fix
from doctor.facts.runs import Failure

MESSAGE_SHOWN = 400
UNKNOWN_FIX = Fix("Start from this exception, which is the innermost: the ones around it may mislead.")


def from_chain(chain: list[dict[str, str]], doing: str, owner: str) -> Failure:
    """Finds the cause in a chain that comes outermost first. The check `owner` takes one that no signature knows."""
    messages = [" ".join(f"{link['type']}: {link['message']}".split()) for link in reversed(chain)]
    shown = [message[:MESSAGE_SHOWN] for message in messages]
    evidence = [f"Raised while {doing}, at {chain[-1]['place']}", *(f"Reported as {outer}" for outer in shown[1:][-2:])]
    for depth, message in enumerate(messages):
        found = recognise(message)
        # Servers wrap any error in a message about memory, so only the innermost may claim that.
        if found and (depth == 0 or not found.signature.cause.startswith("memory.")):
            return found.failure(shown[0], *evidence)
    return Failure(cause=owner, summary=shown[0], evidence=tuple(evidence), fix=UNKNOWN_FIX)
