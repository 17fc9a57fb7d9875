"""A stand-in for a provider, which speaks OpenAI's chat completions at the least cost."""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable

from benchmarks.rig import sleeper_of, wait_again

_LENGTH = re.compile(rb"(?i)content-length: *(\d+)")
_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: %d\r\n\r\n"


@contextlib.asynccontextmanager
async def model_server(called: Callable[[int], Awaitable[None]]) -> AsyncIterator[str]:
    """Gives its URL. Once `called` returns, it sends one chunk, which has the item wait again."""

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ends = asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError
        with contextlib.closing(writer), contextlib.suppress(*ends):
            while length := _LENGTH.search(await reader.readuntil(b"\r\n\r\n")):
                sleeper = sleeper_of((await reader.readexactly(int(length[1]))).decode())
                await called(sleeper)
                body = f"data: {json.dumps(_chunk(sleeper))}\n\ndata: [DONE]\n\n".encode()
                writer.write(_HEAD % len(body) + body)

    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=1024)
    with contextlib.closing(server):
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"


def _chunk(sleeper: int) -> dict[str, object]:
    call = wait_again(sleeper)
    function = {"name": call.name, "arguments": call.arguments}
    made = {"index": 0, "id": call.id, "type": "function", "function": function}
    delta = {"role": "assistant", "tool_calls": [made]}
    return {
        "id": "chatcmpl-0",
        "object": "chat.completion.chunk",
        "created": 0,
        "model": "model",
        "choices": [{"index": 0, "delta": delta, "finish_reason": "tool_calls"}],
        "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
    }
