"""LangGraph on SQLite: resume an interrupt, run one node, and interrupt again.

It is a library call in the sender's own thread, with no queue, lease or worker.
"""

import asyncio
import os
import sqlite3
import tempfile
from typing import Any, TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from benchmarks.probe import SLEEPERS, parser, probe, report


class State(TypedDict):
    sleeper: int
    steps: int


def wait(state: State) -> dict[str, int]:
    interrupt("asleep")
    return {}


def step(state: State) -> dict[str, int]:
    probe.step_started(state["sleeper"])
    return {"steps": state["steps"] + 1}


def main() -> None:
    options = parser(__doc__).parse_args()
    os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")
    with tempfile.TemporaryDirectory() as folder:
        builder = StateGraph(State).add_node(wait).add_node(step)
        builder.add_edge(START, "wait").add_edge("wait", "step").add_edge("step", "wait")
        database = sqlite3.connect(f"{folder}/graph.db", check_same_thread=False)
        graph = builder.compile(SqliteSaver(database))

        def invoke(sleeper: int, value: Any) -> None:
            graph.invoke(value, {"configurable": {"thread_id": str(sleeper)}}, durability="sync")

        async def send(sleeper: int) -> None:
            invoke(sleeper, Command(resume="event"))

        for sleeper in range(SLEEPERS):
            invoke(sleeper, {"sleeper": sleeper, "steps": 0})
        report(asyncio.run(probe.measure(send, options)))


if __name__ == "__main__":
    main()
