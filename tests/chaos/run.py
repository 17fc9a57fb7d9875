"""A chaos run: agents work in a temporary Holon while its processes, clock and network fail."""

import argparse
import asyncio
import contextlib
import json
import logging
import random
import signal
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from chaos import report
from chaos.checker import Evidence
from chaos.faults import Faults, weights
from chaos.fleet import Fleet, machines, start_parent
from chaos.ledger import Ledger
from chaos.model import Model
from chaos.network import FRONT, Network, leave_the_machines_network
from chaos.records import has_forked, read_records
from chaos.senders import GaveUp
from chaos.side_work import AllSenders
from holon.domain.records import HolonError
from holon_bus.server.embedded_config import HOST
from holon_bus.server.nats_binary import server_version
from holon_bus.transport.server_versions import CURRENT, dotted
from support.bus import server_binary
from support.telegram import Telegram

PROGRESS_SECONDS, UNFENCED_PATIENCE = 10, 20


def parse(arguments=None):
    def from_(least):
        def number(text):
            if (value := int(text)) < least:
                raise argparse.ArgumentTypeError(f"must be {least} or more")
            return value

        return number

    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=random.randrange(10**6), help="default: a random one")
    add("--agents", type=from_(1), default=10, metavar="N", help="default: 10")
    add("--items", type=from_(2), default=4, metavar="N", help="at once in each agent; default: 4")
    add("--inputs", type=from_(1), default=2000, metavar="N", help="at least; default: 2000")
    add("--faults", type=from_(0), default=100, metavar="N", help="default: 100")
    add("--seconds", type=from_(1), metavar="S", help="stop striking by then, and check")
    add("--workers", type=from_(1), metavar="N", help="default: 3, or 2 with --network")
    add("--cluster", action="store_true", help="three NATS servers and two hosts")
    add("--network", action="store_true", help="that cluster in namespaces, with partitions")
    add("--steady-clock", action="store_true", help="no clock jumps, and no sleep")
    add("--only", metavar="TEXT", help="only the faults with this in their name, such as clock")
    add("--untimed", action="store_true", help="for a busy machine: a slow recovery is allowed")
    add("--spare", action="store_true", help="one more process of each role, never struck")
    add("--without-fence", action="store_true", help="take the fence out: the run must fail")
    add("--patience", type=from_(1), default=120, metavar="S", help="until a stall; default: 120")
    add("--keep", type=Path, metavar="DIR", help="keep homes and logs in this new folder")
    add("--json", action="store_true", help="print the findings as JSON")
    options = parser.parse_args(arguments)
    options.cluster |= options.network
    options.workers = options.workers or (2 if options.network else 3)
    if not weights(options):
        parser.error(f"--only: no fault of this run has {options.only!r} in its name")
    if options.spare and options.network:
        parser.error("--spare: no process is safe from a partition, so not with --network")
    if options.workers < 2 and options.faults:
        parser.error(
            "--workers: a frozen one needs a successor, so one will do only with --faults 0"
        )
    if options.keep:
        try:
            options.keep.mkdir(parents=True, exist_ok=True)
            if any(options.keep.iterdir()):
                parser.error(f"--keep: {options.keep} is not empty")
        except OSError as error:
            parser.error(f"--keep: {options.keep}: {error.strerror}")
    return options


async def run(options, folder):
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, _end_once, asyncio.current_task())
    ledger, memory, marks = Ledger(), defaultdict(list), folder / "marks"
    marks.touch()
    model = Model(ledger, marks)
    _say(f"Seed {options.seed}. Starting Holon in {folder}.")
    async with contextlib.AsyncExitStack() as stack:
        network = options.network and stack.enter_context(Network(machines(options)).connected())
        address = network.address(FRONT) if network else HOST
        model_url = await stack.enter_async_context(model.serving(address))
        chat = stack.enter_context(Telegram())
        fleet = Fleet(folder, options, model_url, ledger, network)
        async with fleet.running() as bus:
            senders = AllSenders(options, fleet, model, ledger, chat)
            faults = Faults(options, fleet, bus, model, ledger)
            try:
                await senders.create_agents()
            except GaveUp:
                cause = (ledger.stalls + ledger.refusals)[0]
                raise HolonError("unavailable", f"Holon did not start. {cause}") from None
            if options.without_fence:
                fleet.unfenced.touch()
            began = time.monotonic()
            async with asyncio.TaskGroup() as group:
                complete = group.create_task(_until_complete(options, faults, senders, bus))
                beside = complete, group.create_task(_watch(fleet, senders, ledger, memory))
                await senders.work(
                    lambda: ledger.stalls or ledger.refusals or complete.done(),
                    makes_up=not options.without_fence,
                )
                for task in beside:
                    task.cancel()
            seconds = round(time.monotonic() - began)
            _say("Replaying the journal.")
            patience = UNFENCED_PATIENCE if options.without_fence else options.patience
            records = await read_records(bus, fleet.hosts, patience)
            version = bus.connection.nats.connected_server_version
        packets = network.packets() if network else {}
        ledger.posted = [message.text for message in chat.messages]
        while chat.violations:
            ledger.refusals.append(f"The chat service refused: {chat.violations.pop()}")
    evidence = Evidence(ledger, model.marks(), records, is_timed=not options.untimed)
    server = f"nats-server {version.major}.{version.minor}.{version.patch}"
    about = {"seed": options.seed, "seconds": seconds, "bus": server + " x 3" * options.cluster}
    found = report.findings(evidence, memory, fleet)
    found["work"] |= packets
    return about | found


async def _until_complete(options, faults, senders, bus):
    """Strike, and then wait for the last inputs."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(options.seconds):
            await faults.strike(lambda: senders.accepted)
            while senders.accepted < options.inputs:
                await asyncio.sleep(0.1)
    if options.without_fence:
        if options.faults:
            await _until_forked(faults, bus, 2 * options.patience)
        # Its agents may be damaged, and never finish.
        options.patience = min(options.patience, UNFENCED_PATIENCE)


async def _until_forked(faults, bus, seconds):
    """A worker that thaws may learn that it was replaced before it commits, so try again."""
    give_up = time.monotonic() + seconds
    async with asyncio.TaskGroup() as group:
        freezing = group.create_task(faults.freeze_holders())
        while time.monotonic() < give_up and not await has_forked(bus):
            await asyncio.sleep(1)
        freezing.cancel()


def _end_once(task):
    """A second Ctrl-C must not cut the tidying short."""
    if not task.cancelling():
        task.cancel()


async def _watch(fleet, senders, ledger, memory):
    began, next_word, stalls_said = time.monotonic(), PROGRESS_SECONDS, 0
    while True:
        await asyncio.sleep(1)
        for stall in ledger.stalls[stalls_said:]:
            _say(stall)
        stalls_said = len(ledger.stalls)
        for member in fleet.members:
            if megabytes := member.megabytes():
                memory[member.name + " (spared)" * member.spared].append((member.born, megabytes))
        if (seconds := time.monotonic() - began) >= next_word:
            next_word += PROGRESS_SECONDS
            _say(
                f"{seconds:4.0f} s: {senders.accepted} inputs, {len(ledger.faults)} faults, "
                f"{len(ledger.calls)} model calls, {len(ledger.stalls)} stalls"
            )


def _say(text):
    print(text, file=sys.stderr, flush=True)


def main():
    options = parse()
    logging.getLogger("holon_bus").setLevel(logging.ERROR)  # The bus is meant to go away.
    with contextlib.ExitStack() as stack:
        folder = options.keep or stack.enter_context(tempfile.TemporaryDirectory(prefix="chaos-"))
        try:
            if options.cluster and server_version(server_binary()) < CURRENT:
                raise HolonError("invalid", f"A cluster needs nats-server {dotted(CURRENT)}.")
            if options.network:
                leave_the_machines_network()
            start_parent()
            found = asyncio.run(run(options, Path(folder).resolve()))
        except (asyncio.CancelledError, KeyboardInterrupt):
            _say("Stopped, with nothing checked.")
            sys.exit(130)
        except HolonError as error:
            sys.exit(str(error))
    if options.json:
        print(json.dumps(found, indent=2))
    else:
        report.show(found)
    sys.exit(0 if found["ok"] else 1)
