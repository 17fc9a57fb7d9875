"""Messages that outlived their ack. A server that is killed between the two leaves them for good.

They would fill their lane, pass for waiting work, and hold back the events that came after them.
"""

import logging

from holon.messages import LANES
from holon_bus import layout
from holon_bus.bus import Bus
from holon_bus.connection import Stored

log = logging.getLogger(__name__)


async def clear_queues(bus: Bus) -> None:
    connection = bus.connection
    for stream in (layout.INBOX, layout.JOBS):
        if not (await connection.api(f"STREAM.INFO.{stream}"))["state"]["messages"]:
            continue
        for consumer in (await connection.api(f"CONSUMER.LIST.{stream}"))["consumers"]:
            subject, acked = consumer["config"]["filter_subject"], consumer["ack_floor"]
            seq = 0
            while (left := await connection.next(stream, subject, seq)) is not None:
                if (seq := left.seq) > acked["stream_seq"]:
                    break
                await bus.unheld_world()
                if stream == layout.JOBS or await _is_admitted(bus, left):
                    await connection.api(f"STREAM.MSG.DELETE.{stream}", seq=seq, no_erase=True)


async def _is_admitted(bus: Bus, left: Stored) -> bool:
    """The server's word is not enough to drop input. If it is wrong, a copy rings in its place."""
    _, _, agent_id, lane = left.subject.split(".")
    head = await bus.journal.head(agent_id)
    cursors = dict[str, int](head.commit.cursors.items() if head else ())
    if lane not in LANES or left.seq <= cursors.get(lane, 0):
        return True
    log.warning("Message %d on %s is unread and would not ring again.", left.seq, left.subject)
    await bus.connection.append(left.subject, left.data, id=f"again {left.seq}")
    return False
