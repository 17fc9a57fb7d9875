"""A server that is killed between an ack and the removal of its message keeps the message."""

from holon_bus import layout
from holon_workers.retention.queues import clear_queues


async def test_acked_input_goes_if_it_was_admitted_and_rings_again_if_not(
    store, monkeypatch, caplog
):
    bus, main = store.bus, await store.agent()
    connection, lane, api = bus.connection, layout.lane("main", "tasks"), bus.connection.api
    admitted, unread, _ = [(await connection.append(lane, text))[0] for text in (b"a", b"b", b"c")]
    head = (await bus.journal.head("main")).commit
    await bus.journal.append(main.state, head.but(prev=main.state.seq, cursors={"tasks": admitted}))

    async def as_after_the_kill(endpoint, **body):
        if endpoint != f"CONSUMER.LIST.{layout.INBOX}":
            return await api(endpoint, **body)
        config = {"filter_subject": layout.DOORBELL.subject}
        return {"consumers": [{"config": config, "ack_floor": {"stream_seq": unread}}]}

    monkeypatch.setattr(connection, "api", as_after_the_kill)
    await clear_queues(bus)
    await clear_queues(bus)
    assert [one.data for one in await connection.scan(layout.INBOX, lane)] == [b"b", b"c", b"b"]
    assert "would not ring again" in caplog.text
    caplog.clear()
