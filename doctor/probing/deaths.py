"""Why a child process ended without finishing its job."""

import re
import signal

from doctor.diagnosis.signatures import recognise
from doctor.facts import Failure, Fix
from doctor.process import Child

WINDOWS_STATUSES = {0xC000001D: "SIGILL", 0xC0000005: "SIGSEGV"}
BY_SIGNAL = {
    "SIGILL": ("cpu.instructions", "Use builds for this CPU, or a newer CPU."),
    "SIGBUS": ("memory.shm", "Enlarge /dev/shm, and check that no model file changed while it was mapped."),
    "SIGKILL": ("memory.ram", "Raise the memory limit: this signal most often comes from the out-of-memory killer."),
}
FRAME = re.compile(r'File "(.+)", line (\d+) in (\S+)')


def signal_name(returncode: int | None) -> str | None:
    """A shell between the doctor and the process reports a signal as 128 plus its number."""
    if returncode is None or 0 <= returncode <= 128:
        return None
    number = -returncode if returncode < 0 else returncode - 128
    return WINDOWS_STATUSES.get(returncode) or next((s.name for s in signal.Signals if s.value == number), None)


def hang(child: Child, doing: str, owner: str, timeout: float) -> Failure:
    fix = Fix("If this machine is merely slow, raise --timeout. Otherwise start from where it was stuck.")
    return Failure(
        cause=owner, summary=f"No answer in {timeout:g} s, while {doing}", evidence=_last_words(child), fix=fix
    )


def death(child: Child, doing: str, owner: str) -> Failure:
    name = signal_name(child.returncode)
    summary = f"Killed by {name} while {doing}" if name else f"Exited with status {child.returncode} while {doing}"
    if name in BY_SIGNAL:
        cause, fix = BY_SIGNAL[name]
        return Failure(cause=cause, summary=summary, evidence=_last_words(child), fix=Fix(fix))
    for line in list(child.log)[-30:]:
        if found := recognise(line):
            return found.failure(summary, line)
    fix_text = "Reinstall the package that crashed, in a build that matches this torch."
    return Failure(cause=owner, summary=summary, evidence=_last_words(child), fix=Fix(fix_text))


def _last_words(child: Child) -> tuple[str, ...]:
    """The innermost Python frames of the main thread, which faulthandler lists last; or else the log's end."""
    log = list(child.log)
    stacks = [number for number, line in enumerate(log) if "(most recent call first)" in line]
    if not stacks:
        return tuple(log[-3:])
    frames = (FRAME.search(line) for line in log[stacks[-1] :])
    return tuple(f"In {frame[3]}, {frame[1]}:{frame[2]}" for frame in frames if frame and frame[1][0] != "<")[:3]
