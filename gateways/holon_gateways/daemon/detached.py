"""The supervisor in the background. It reads a Launch on stdin and writes an Outcome on stdout."""

import contextlib
import os
import sys
import traceback

from holon.records import Code, HolonError, Record
from holon_bus.home import Home
from holon_gateways.daemon.launch import Launch
from holon_gateways.daemon.log import Log
from holon_gateways.daemon.roster import HomeTakenError
from holon_gateways.daemon.supervisor import supervise


class Outcome(Record):
    """How the start went. With neither field set, the daemon is ready."""

    home_taken: bool = False
    failure: tuple[Code, str, str] | None = None


def main() -> None:
    launch = Launch.model_validate_json(sys.stdin.buffer.read())
    home = Home.from_env()
    log = Log(home)
    # Leave the caller no child to wait for, however long it lives.
    if os.fork():
        os._exit(0)
    try:
        supervise(home, launch, log, on_ready=lambda: _report(Outcome()))
    except HomeTakenError:
        _report(Outcome(home_taken=True))
    except HolonError as error:
        log.write("supervisor", error.error.splitlines()[0])
        _report(Outcome(failure=(error.code, error.error, error.hint)))
    except Exception as error:
        log.write("supervisor", traceback.format_exc())
        text = f"The supervisor failed: {error}."
        _report(Outcome(failure=("unavailable", text, "`holon daemon logs` shows more.")))


def _report(outcome: Outcome) -> None:
    """Answer the caller, if it still listens, and let go of its pipes."""
    with contextlib.suppress(BrokenPipeError):
        os.write(1, outcome.model_dump_json().encode())
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    os.close(nowhere)


if __name__ == "__main__":
    main()
