"""AgentInbox's activations, against a stand-in for its inbox routes."""

import contextlib
import json
import re
import socketserver
import tempfile
import threading
from http.server import BaseHTTPRequestHandler

import pytest

from holon.github import deed
from holon_gateways.sources.agentinbox import activations
from support import watch
from support.scripted_model import call
from support.waiting import eventually

SHA = "ab12" * 10


class Inbox(BaseHTTPRequestHandler):
    def do_GET(self):
        targets = self.server.targets
        summaries = [{"targetId": one["targetId"], "status": one["status"]} for one in targets]
        listed = {"agent": {"agentId": "agt_1"}, "activationTargets": summaries}
        answers = {
            "/agents?include_targets=true": {"agents": [listed]},
            "/agents/agt_1/targets": {"targets": targets},
            "/agents/agt_1/inbox/items": {"agentId": "agt_1", "items": self.server.items},
        }
        self.answer(answers[self.path])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/agents/agt_1/inbox/ack" and self.server.up:
            self.server.acks.append(body)
        for one in self.server.targets:
            if self.path == f"/agents/agt_1/targets/{one['targetId']}/resume":
                one["status"] = "active"
        self.answer({"acked": 1})

    def answer(self, value):
        self.send_response(200 if self.server.up else 503)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(kind, address):
    with kind(address, Inbox) as server:
        server.items, server.acks, server.targets, server.up = [], [], [], True
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def inbox():
    with serving(socketserver.TCPServer, ("127.0.0.1", 0)) as server:
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        yield server


def activation(entry, **more):
    told = {"kind": "agentinbox.activation", "agentId": "agt_1", "summary": "1 new item"}
    return told | {"latestEntryId": entry, "newItemCount": 1} | more


def target(route, status="active", id="tgt_1"):
    url = f"https://holon.example{route.removeprefix('POST ')}"
    return {"targetId": id, "kind": "webhook", "status": status, "url": url}


def item(id, variant="IssueCommentEvent.created", raw=None, **metadata):
    return {"itemId": id, "eventVariant": variant, "metadata": metadata, "rawPayload": raw or {}}


async def test_items_wake_the_work_that_follows_them(shared, client, outsider, agent, callback):
    def reviewer(request):
        if "conclusion: failure" in request.last:
            return call("CompleteWorkItem", report="CI failed.")
        resource = re.findall(r"Objective: Follow (\S+)", request.text)[-1]
        return call("WaitFor", wake="external", resource=resource, reason="news")

    shared.model.script, repo = reviewer, f"Acme/{agent}"
    works = [await watch.open_item(client, agent, f"Follow github:{repo}#{n}") for n in (1, 2)]
    asleep = [await watch.item_in(client, work, "waiting") for work in works]
    pushed = {"pull_request": {"number": 2, "head": {"sha": SHA}}}
    items = [
        # A fork's run names no pull request.
        item(f"{agent}a", "workflow_run", repoFullName=repo, headSha=SHA, conclusion="failure"),
        item(f"{agent}b", "PullRequestEvent.synchronize", pushed, repoFullName=repo, number=2),
        item(f"{agent}c", repoFullName=repo, number=3),
        item(f"{agent}d", raw={"comment": {"id": 9}}, repoFullName=repo, number=1),
    ]
    await client.bus.deeds.record(agent, deed(repo.lower(), "issue_comment", "9"))
    first = await outsider(callback["wake"], activation("ent_1", items=items[:2]))
    again = await outsider(callback["enqueue"], activation("ent_2", items=items))
    assert [e["duplicate"] for e in first["events"] + again["events"]] == [0, 0, 1, 1, 0, 0]
    await watch.item_in(client, works[1], "done")
    (own,) = await eventually(lambda: client.bus.routes.fates(again["events"][3]["seq"]))
    assert (own.delivered, own.work_item_id) == (False, works[0])
    assert await client.work.get(works[0]) == asleep[0]
    assert not any("#3" in request.text for request in shared.model.requests)
    event = await client.events.get(first["events"][1]["seq"])
    assert (event.type, event.data["pull_request"]) == (
        "pull_request.synchronize",
        *pushed.values(),
    )


@pytest.mark.parametrize(
    ("status", "ending", "resource"),
    [("in_progress", "", "github:a/b"), ("completed", ".failure", "github:a/b#7")],
)
def test_runs_are_typed_and_placed_as_a_webhooks_are(status, ending, resource):
    about = {"repoFullName": "a/b", "pullRequestNumbers": [7], "status": status}
    run = activations.Item(**item("1", f"workflow_run.ci.{status}{ending}", **about))
    event = activations._event(run, "inbox", "agent:main")
    assert (event.type, event.resource) == (f"workflow_run.{status}", resource)


def test_merges_and_reviews_are_named_as_a_webhooks_are():
    def event(variant, **raw):
        raw |= {"action": variant.partition(".")[2], "pull_request": {"number": 7}}
        given = item("1", variant, raw, repoFullName="a/b", number=7)
        return activations._event(activations.Item(**given), "inbox", "agent:main")

    merge = event("PullRequestEvent.merged")
    assert (merge.type, merge.made) == ("pull_request.closed", deed("a/b", "#7", "merged"))
    data = json.loads(merge.data)
    assert (data["action"], data["pull_request"]) == ("closed", {"number": 7, "merged": True})
    assert "merged" not in event("PullRequestEvent.closed").data
    review = event("PullRequestReviewEvent.created", review={"id": 5})
    assert (review.type, review.made) == ("pull_request_review.submitted", deed("a/b", "review", 5))


@pytest.mark.usefixtures("stopped")
async def test_what_has_no_resource_wakes_the_agent_once(api, outsider, agent, callback):
    note = item(agent, "direct_text_message", {"message": "Lunch?"}, resource="a\nb")
    for body in (activation(agent), activation("ent_2", items=[note])):
        for attempt in ("act_1", "act_2"):
            await outsider(callback["wake"], body | {"activationId": attempt})
    await outsider(callback["enqueue"], b"Last")
    hint, message, last = await api.texts(3)
    assert "1 new item" in hint and "Lunch?" in message and last == "Last"


async def test_a_source_without_an_address_keeps_what_it_is_told(outsider, add_source, new_events):
    post = (await add_source("agentinbox"))["post"]
    await outsider.refusal(401, post[:-1], activation("ent_1"))
    for body, named in [
        ({"hello": 1}, "kind"),
        (b"hello", "not JSON"),
        (activation("e", agentId=".."), "agentId"),
        (activation("e", items=[item("fine"), {}]), "items.1.itemId"),
    ]:
        assert named in await outsider.refusal(422, post, body)
    digest = {"entryId": "ent_2", "itemId": "i", "kind": "digest_snapshot", "summary": "3 failed"}
    odd = item("odd", repoFullName="a/b", number=True, pullRequestNumbers=[4, None, 5.0], headSha=1)
    await outsider(post, activation("ent_1"), 202)
    entries = [digest | {"resourceRef": "pr:a/b#7"}]
    await outsider(post, activation("ent_2", items=[odd], entries=entries), 202)
    hint, run, several = await new_events()
    assert (hint.resource, hint.type) == ("agentinbox:agt_1", "agentinbox.activation")
    assert (run.resource, run.also) == ("github:a/b#4", ("github:a/b#5",))
    assert (several.resource, several.summary) == ("github:a/b#7", "3 failed")


async def test_items_are_fetched_and_acked_over_a_socket(outsider, add_source, new_events):
    with (
        tempfile.TemporaryDirectory() as folder,  # A socket's path must be short.
        serving(socketserver.UnixStreamServer, f"{folder}/s") as inbox,
    ):
        post = (await add_source("agentinbox", address=f"{folder}/s"))["post"]
        inbox.items = [item("i1", repoFullName="a/b", number=1), item("i2")]
        await outsider(post, activation("ent_2"), 202)
        assert await eventually(lambda: inbox.acks) == [{"throughEntryId": "ent_2"}]
    assert [e.resource for e in await new_events()] == ["github:a/b#1", "agentinbox:agt_1"]


@pytest.mark.usefixtures("stopped")
async def test_a_callback_url_gets_only_an_inbox_that_delivers_to_it(
    api, outsider, agent, inbox, add_source, callback
):
    await add_source("agentinbox", address=inbox.url)
    inbox.items = [item(agent, raw={"message": "For another."})]
    inbox.targets = [target(f"/api/callbacks/wake/{agent}.another")]
    await outsider(callback["wake"], activation(agent))
    assert "1 new item" in (await api.texts(1))[0]
    await outsider(callback["enqueue"], b"Last")
    assert (await api.texts(2))[1:] == ["Last"] and inbox.acks == []


@pytest.mark.usefixtures("stopped")
async def test_targets_that_were_given_up_are_resumed_and_caught_up(
    agent, inbox, add_source, callback, new_events
):
    routes = ["/api/hooks/elsewhere/x", f"/api/hooks/{agent}/a%20secret", callback["wake"]]
    inbox.targets = [target(route, "offline", f"tgt_{n}") for n, route in enumerate(routes)]
    inbox.items = [item(agent, repoFullName="a/b", number=1)]
    await add_source("agentinbox", address=inbox.url, secret="a secret")
    await eventually(lambda: inbox.targets[2]["status"] == "active")
    assert [one["status"] for one in inbox.targets] == ["offline", "active", "active"]
    assert [event.resource for event in await eventually(new_events)] == ["github:a/b#1"]


@pytest.mark.usefixtures("stopped")
async def test_an_ack_outlasts_an_outage_and_a_kill(
    shared, api, client, outsider, inbox, add_source, callback
):
    await add_source("agentinbox", address=inbox.url)
    inbox.targets = [target(callback["wake"])]
    inbox.up, inbox.items = False, [item("i1", raw={"message": "Lunch?"})]
    await outsider(callback["wake"], activation("ent_1"))
    assert "1 new item" in (await api.texts(1))[0]

    async def notices():
        return [ask.text for ask in await client.asks.list("main") if inbox.url in ask.text]

    (notice,) = await eventually(notices)
    assert "503" in notice
    shared.kill("gateway")
    inbox.up = True
    assert await eventually(lambda: inbox.acks) == [{"throughEntryId": "ent_1"}]
    assert "Lunch?" in (await api.texts(2))[1]

    async def withdrawn():
        return not await notices()

    await eventually(withdrawn)
