"""Why a child process ended without finishing its job."""

import os
import re
import signal
from collections.abc import Sequence

from doctor.diagnosis.signatures import recognise
from doctor.facts import Fix
from doctor.facts.runs import Failure
from doctor.runners.crash_site import CrashSite

WINDOWS_STATUSES = {0xC000001D: "SIGILL", 0xC0000005: "SIGSEGV"}
FRAME = re.compile(r'File "(.+)", line (\d+) in (\S+)')
SHARED_MEMORY = re.compile(r"/dev/shm/|/memfd:|/SYSV")
OTHER_CPU = Fix("Use a build for this CPU, or a newer CPU. In a virtual machine, pass the host's CPU type through.")
MORE_SHM = Fix(
    "Start the container with `--shm-size 1g` or `--ipc host`. In Kubernetes, mount a memory volume at /dev/shm."
)
REINSTALL = Fix("Reinstall the package that crashed, in a build that matches this torch.")
RESTORE = Fix("Restore that file, and let nothing change it while it is in use.")


def signal_name(returncode: int | None) -> str | None:
    """Names the signal that ended a process. A shell in between reports one as 128 plus its number."""
    if returncode is None or 0 <= returncode <= 128:
        return None
    number = -returncode if returncode < 0 else returncode - 128
    return WINDOWS_STATUSES.get(returncode) or next((s.name for s in signal.Signals if s.value == number), None)


def hang(log: Sequence[str], doing: str, owner: str, timeout: float) -> Failure:
    fix = Fix("If this machine is merely slow, raise --timeout. Otherwise start from where it was stuck.")
    return Failure(
        cause=owner, summary=f"No answer in {timeout:g} s, while {doing}", evidence=stack_or_tail(log), fix=fix
    )


def crash(site: CrashSite, log: Sequence[str], doing: str, owner: str) -> Failure:
    library = os.path.basename(site.library) if site.library else None
    summary = f"Killed by {site.signal}{f' in {library}' if library else ''} while {doing}"
    evidence = [f"At offset {site.offset:#x} of {site.library}"] if library else []
    cause, fix = owner, REINSTALL
    if site.signal == "SIGILL":
        from doctor.binaries.x86 import describe

        instruction = describe(site.code) if site.code else None
        if instruction:
            summary += f": `{instruction[0]}` needs {' and '.join(instruction[1])}"
        if instruction or not site.code:
            cause, fix = "cpu.instructions", OTHER_CPU
        else:
            evidence.append("The instruction is a deliberate trap, not one that this CPU lacks.")
    elif site.signal == "SIGBUS":
        cause, fix, why = _bus_error(site.touched)
        evidence.append(why)
    return Failure(cause=cause, summary=summary, evidence=(*evidence, *stack_or_tail(log)), fix=fix, subject=library)


def _bus_error(mapped: str | None) -> tuple[str, Fix, str]:
    """Gives the cause, the fix and the evidence for a SIGBUS, by the file that was mapped at its address."""
    if mapped is None:
        return "memory.shm", MORE_SHM, "Most often, /dev/shm is full."
    if SHARED_MEMORY.match(mapped):
        return "memory.shm", MORE_SHM, f"There was no room behind {mapped}."
    cause = "binary.links" if ".so" in os.path.basename(mapped) else "model.files"
    return cause, RESTORE, f"{mapped} is mapped, and ended early or could not be read."


def death(returncode: int | None, log: Sequence[str], doing: str, owner: str, oom_killed: bool | None) -> Failure:
    """Explains an exit from its status and its log. `oom_killed` is None where the kernel counts no such kills."""
    name = signal_name(returncode)
    if name == "SIGKILL" and oom_killed is False:
        summary = f"Killed by SIGKILL while {doing}, and not by the kernel's out-of-memory killer"
        fix = Fix("Find what killed it, such as a supervisor or systemd-oomd, and run again.")
        return Failure(cause="warmup.run", summary=summary, fix=fix, inconclusive=True)
    if name == "SIGKILL":
        summary = f"Killed by SIGKILL while {doing}: {'' if oom_killed else 'probably '}the host ran out of RAM"
        evidence = ("The kernel counted an out-of-memory kill.",) if oom_killed else ()
        return Failure(cause="memory.ram", summary=summary, evidence=evidence, fix=Fix("Raise the memory limit."))
    if name in ("SIGILL", "SIGBUS"):
        return crash(CrashSite(name), log, doing, owner)
    summary = f"Killed by {name} while {doing}" if name else f"Exited with status {returncode} while {doing}"
    for line in log[-30:]:
        if found := recognise(line):
            return found.failure(summary, line)
    return Failure(cause=owner, summary=summary, evidence=stack_or_tail(log), fix=REINSTALL)


def stack_or_tail(log: Sequence[str]) -> tuple[str, ...]:
    """Gives the main thread's innermost Python frames, which faulthandler lists last, or else the log's end."""
    stacks = [number for number, line in enumerate(log) if "(most recent call first)" in line]
    if not stacks:
        return tuple(log[-3:])
    frames = (FRAME.search(line) for line in log[stacks[-1] :])
    return tuple(f"In {frame[3]}, {frame[1]}:{frame[2]}" for frame in frames if frame and frame[1][0] != "<")[:3]
