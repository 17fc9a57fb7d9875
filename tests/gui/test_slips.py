"""What is approved or sent is what the operator saw."""

from playwright.async_api import expect

from holon.text import clip, headline
from holon_gateways.http.callers import Callers
from holon_web import markup
from support import watch
from support.scripted_model import call, say
from support.waiting import eventually


async def test_a_click_does_not_decide_the_ask_that_slid_under_it(shared, client, agent, browser):
    await client.agents.set_policy(agent, {"rules": [{"tool": "ExecCommand", "action": "ask"}]})
    shared.model.script = lambda request: (
        call("CompleteWorkItem", report="Ran.")
        if request.calls
        else call("ExecCommand", cmd="echo a \\\r\ntrue")
    )
    page = await browser.signed_in(shared, f"/agents/{agent}")
    await page.evaluate("""() => {
        window.guarded = new Set();
        new MutationObserver(() => {
            for (const card of document.querySelectorAll(".ask")) {
                const { pointerEvents } = getComputedStyle(card.querySelector("button"));
                if (pointerEvents === "none") guarded.add(card.id);
            }
        }).observe(document.body, { subtree: true, attributes: true, childList: true });
    }""")
    item = await watch.open_item(client, agent, "Run it")
    (ask,) = await eventually(lambda: client.asks.list(agent))
    card = page.locator(f"#{ask.id}")
    await expect(card.locator("pre")).to_contain_text("⟨U+000D⟩")
    await expect(card).to_contain_text("covers any ExecCommand call for")
    assert await page.evaluate("[...guarded]") == [ask.id]
    await card.get_by_role("button", name="Approve", exact=True).click()
    await watch.item_in(client, item, "done")


async def test_a_draft_does_not_answer_a_question_that_came_meanwhile(
    shared, client, agent, browser
):
    shared.model.script = lambda request: (
        say("Noted.")
        if "Unrelated" in request.text
        else call("WaitFor", wake="operator_input", reason="Delete it all?")
    )
    page = await browser.signed_in(shared, f"/agents/{agent}")
    await page.get_by_label("Message").fill("Unrelated: yes")
    await watch.open_item(client, agent, "Tidy")
    await expect(page.get_by_label("Send to")).to_contain_text("Answers: Tidy")
    await page.get_by_role("button", name="Send", exact=True).click()
    await expect(page.locator("#composer")).to_contain_text("Where this goes has changed")
    await page.get_by_label("Send to").select_option(label="To the conversation")
    await page.get_by_role("button", name="Send", exact=True).click()
    await watch.brief(client, agent, "Noted.")
    assert len(await client.asks.list(agent)) == 1


def test_an_endless_colour_code_is_dropped():
    assert markup.terminal(f"a\x1b[{'1' * 5000}mb") == "ab"


async def test_a_viewer_is_not_left_most_of_a_secret_that_was_cut(shared, client):
    secret = "0123456789abcdef" * 3
    for cut in (headline(secret, 47), clip(f"{secret} {'x' * 200} {secret}", 100)):
        assert secret[:20] in cut
        assert secret[:20].encode() not in Callers("token", client.bus).masked(cut.encode())
