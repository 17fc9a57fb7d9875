import asyncio
import json
import re

import pytest

from holon.guidance import PrepareHome, ReadGuidance
from holon.jobs import EditFile, ReadFile, ReadOutput, SendInput
from holon.settings import ProviderSettings, Settings
from holon_bus.config_files import set_profile, set_setting
from holon_workers.host.machine import Machine
from support.host import until
from support.library import BORN, write

KEY = "QZXJ-0123456789-ABCDEFGHIJ-KLMNOP"
MASK = "[secret]".ljust(len(KEY), "*")


@pytest.fixture(autouse=True)
def _known(host):
    host.policy = {"sandbox": "off"}
    set_profile(host.home, "npm", KEY)
    write(host.root / "key", KEY)


async def test_commands_get_only_what_the_policy_grants(host, monkeypatch):
    async def shared_settings():
        return Settings(providers={"far": ProviderSettings(credential_env="FAR_LOGIN")})

    set_setting(host.home, "providers.near.credential_env", "NEAR_LOGIN")
    host.machine = Machine(host.home, lambda *_: asyncio.sleep(0), settings=shared_settings)
    withheld = ["OPENAI_API_KEY", "QWEN_API_KEY", "GH_TOKEN", "HOLON_BUS_PASSWORD", "NEAR_LOGIN"]
    given = {name: f"value-of-{name}" for name in (*withheld, "FAR_LOGIN", "STRIPE_KEY", "MINE")}
    copies = {"COPY": f"Bearer {KEY}", "SECOND_COPY": given["GH_TOKEN"]}
    for name, value in (given | copies).items():
        monkeypatch.setenv(name, value)
    cmd = f"for name in {' '.join(given | copies)}; do test -v $name && echo $name; done; echo $NPM"
    for mode, kept in (("off", ["STRIPE_KEY", "MINE"]), ("workspace", ["MINE"])):
        host.policy = {"sandbox": mode, "secrets": {"NPM": "npm"}}
        assert (await host.run(cmd)).text.split() == [*kept, MASK]
    host.policy["secrets"] = {"NPM": "gone"}
    assert "credentials set gone" in (await host.run("true")).ending.detail


async def test_every_kind_of_known_secret_is_masked(host, monkeypatch):
    monkeypatch.setenv("HOLON_BUS_URL", "nats://holon:leak%2Fof-the-url@127.0.0.1:1")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "leak-of-a-variable")
    monkeypatch.setenv("OLLAMA_API_KEY", "ollama")
    write(host.home.path / "token", "leak-of-the-token\n")
    write(host.home.path / "bus/password", "leak-of-the-bus\n")
    write(host.home.path / "run/endpoint.json", json.dumps({"token": "leak-of-a-flag"}))
    write(host.user / ".config/gh/hosts.yml", "github.com:\n  oauth_token: leak-of-gh\n")
    pem = "leak-of-the-first-line\nleak-of-the-second-line"
    broken = json.dumps({"profiles": {"pem": {"material": pem}}}) + ","
    write(host.home.path / "credentials.json", broken.encode("utf-16"))
    names = ["the-token", "the-bus", "a-flag", "gh", "a-variable"]
    words = [*(f"leak-of-{name}" for name in names), "leak/of-the-url", "leak%2Fof-the-url", pem]
    write(host.root / "all", " ".join([*words, "ollama"]))
    for text in ((await host.run("cat all")).text, (await host.read(ReadFile(path="all"))).text):
        assert "leak" not in text and text.endswith(" ollama")


async def test_no_page_of_output_holds_a_part_of_one(host):
    await host.run("echo -n é; cat key; echo -n ' QZXJ'", "task_1")
    set_profile(host.home, "npm", "its-successor")
    for limit in (4, 7, 40):
        text, offset = "", 0
        while offset < len(KEY) + 7:
            output = (
                await host.read(ReadOutput(task_id="task_1", offset=offset, limit=limit))
            ).output
            text, offset = text + output.text, output.next_offset
        assert text == f"é{MASK} QZXJ"
    assert (await host.read(ReadOutput(task_id="task_1", limit=9))).output.text == "**** QZXJ"


async def test_live_output_holds_none_that_comes_in_pieces_or_in_colour(host):
    cmd = "head -c 20 key; read; tail -c +21 key; echo; grep --color=always 345 key"
    task = await host.start(cmd, accepts_input=True)
    result = asyncio.create_task(anext(task))
    await until(lambda: host.live)
    assert (await host.shows("*")) == "*" * 20
    await host.do(SendInput(task_id="task_1", text="\n"))
    assert (await result).output.text == f"{MASK}\n{MASK}\n"
    assert not re.search("[A-Z0-9]", "".join(host.live))
    await task.aclose()


async def test_the_gap_in_capped_output_lets_no_part_out(host):
    host.restart(output_cap=1000)
    await host.run("for i in $(seq 100); do cat key; done", "task_1")
    text = (await host.read(ReadOutput(task_id="task_1", offset=0))).output.text
    text += (await host.read(ReadOutput(task_id="task_1", offset=500))).output.text
    assert "were not kept" in text and not re.search("[A-Z]{4}|[0-9]{5}", text)


async def test_cut_lines_advice_and_guidance_are_masked(host):
    write(host.root / "long", "x" * 1980 + KEY)
    write(host.root / "AGENTS.md", f"Use {KEY}.")
    outcomes = [
        await host.read(ReadFile(path="long")),
        await host.do(EditFile(path="AGENTS.md", old=f"Use {KEY[:-1]}!", new="")),
        await host.read(ReadGuidance(home=PrepareHome(born=BORN), limit=20_000)),
    ]
    for outcome in outcomes:
        assert "[secret]" in str(outcome) and KEY[:5] not in str(outcome)
