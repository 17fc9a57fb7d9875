"""What an ask carries so that it can be judged, in the inbox and in a notification."""

from holon.display.ask_details import details, full_text
from holon.display.notifications import notifications_in
from holon.domain.work import Todo
from support.desk import Desk, call
from support.engine_steps import under

CONFIRM = call("WaitFor", wake="operator_input", reason="Confirm this plan")


def only_ask(desk):
    (ask,) = desk.state.asks.values()
    return ask


def test_a_question_and_its_notification_show_the_plan():
    desk = Desk()
    desk.say("Build a site")
    plan = {"plan": "1. Static HTML\n2. No tracking", "todo_list": [{"text": "homepage"}]}
    commit = desk.reply(call("CreateWorkItem", objective="Notes site", **plan), CONFIRM)
    (notification,) = notifications_in(commit, 1, None)
    assert notification.text == full_text(only_ask(desk).model_dump())
    for part in ("Confirm this plan", "Work: Notes site", "\n  [ ] homepage", plan["plan"]):
        assert part in notification.text


def test_a_changed_plan_is_a_new_question_and_a_ticked_step_is_not():
    desk = Desk()
    update = call("UpdateWorkItem", plan="Copy the table", todo_list=[{"text": "read"}])
    item = desk.open_item("Migrate", update, CONFIRM)
    first = only_ask(desk)
    ticked = [Todo(text="read", state="completed").model_dump()]
    desk.enqueue("News", work_item_id=item)
    desk.reply(call("UpdateWorkItem", todo_list=ticked))
    assert only_ask(desk) == first
    desk.reply(call("UpdateWorkItem", plan="Drop the table"), CONFIRM)
    assert only_ask(desk).id != first.id and only_ask(desk).plan == "Drop the table"


def test_an_approval_says_what_an_id_stands_for():
    desk = under('rules = [{ tool = "CancelTimer", action = "ask" }]')
    desk.open_item("Tidy", call("CreateTimer", summary="Nightly backup", after_ms=10**6))
    (timer,) = desk.state.timers
    desk.reply(call("CancelTimer", timer_id=timer))
    found = {one.label: one.text for one in details(only_ask(desk).model_dump())}
    assert found == {"Work": "Tidy", "Timer": "Nightly backup"}


def test_a_merge_by_a_command_says_that_its_checks_were_not_read():
    desk = under('rules = [{ tool = "ExecCommand", match = "gh pr merge*", action = "ask" }]')
    desk.say("Merge")
    desk.reply(call("ExecCommand", cmd="gh pr merge 12"))
    assert [(one.label, one.tone) for one in details(only_ask(desk).model_dump())] == [
        ("CI", "warn")
    ]


def test_an_approval_shows_its_invisible_characters():
    desk, text = under('rules = [{ tool = "*", action = "ask" }]'), "rm \x1b[0m-rf\u200b é\rls"
    desk.say("Tidy")
    desk.reply(call("ExecCommand", cmd="ls"))
    ask = only_ask(desk).but(text=text)
    assert full_text(ask.model_dump()) == r"rm \x1b[0m-rf\u200b é\rls"
    assert full_text(ask.but(approval=None).model_dump()) == text
