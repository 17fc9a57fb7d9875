"""`holon onboard`: choosing a model, by questions on a terminal."""

from collections.abc import Sequence

import typer

from holon_bus.home import Home
from holon_gateways.cli.output import CommandError, can_ask, note

_OTHER = "other"
_SHOWN_MODELS = 12


def onboard() -> None:
    """Choose a provider, store its key and pick a model, which is then tried with one call."""
    from holon_bus.providers import NO_MODEL

    if not can_ask():
        steps = NO_MODEL.replace("No model is set. Choose one", "Elsewhere, choose a model")
        raise CommandError("invalid", "This asks questions, so it needs a terminal.", steps)
    _interview(Home.from_env())


def ensure_model(home: Home, model: str | None) -> None:
    """Return if a model could be called. With none chosen, a terminal is asked for one."""
    from holon_bus import providers
    from holon_bus.config_files import load_settings

    problem = providers.setup_problem(home, load_settings(home), model)
    if problem == providers.NO_MODEL and can_ask():
        note("No model is set yet.")
        _interview(home)
    elif problem:
        raise CommandError("invalid", problem)


def _interview(home: Home) -> None:
    from holon.records import HolonError
    from holon.setting_keys import parse_value
    from holon_bus.config_files import set_setting
    from holon_gateways.model_setup import probe

    failed = False
    while True:
        try:
            provider = _ask_provider(home, ask_for_key=failed)
            model = parse_value("model.default", f"{provider}/{_ask_model(provider)}")
            note(f"Trying {model} …")
            if not (result := probe(home, model))["ok"]:
                note(result["error"])
            if result["ok"] or typer.confirm("Use it all the same?", err=True):
                set_setting(home, "model.default", model)
                note(f"The default model is now {model}.")
                return
        except HolonError as error:
            note(str(error))
        failed = True


def _ask_provider(home: Home, ask_for_key: bool) -> str:
    from holon_gateways.model_setup import change_provider, provider_row, provider_rows

    rows = {row["id"]: row for row in provider_rows(home)}
    remarks = {id: _remark(row["key_from"]) for id, row in rows.items()}
    remarks[_OTHER] = "any OpenAI-compatible address"
    provider = _choose("Provider", list(remarks), list(remarks.values()))
    if provider == _OTHER:
        provider = _ask("A name for it", "local")
        change_provider(home, provider, base_url=_ask("Its address, such as http://host:8000/v1"))
        ask_for_key = True
    row = provider_row(home, provider)
    if provider == "openai-codex":
        note(row["problem"] or "Holon uses the Codex CLI's login.")
    elif row["problem"] or ask_for_key:
        _ask_key(home, provider, needed=bool(row["problem"]))
    return provider


def _ask_key(home: Home, provider: str, needed: bool) -> None:
    from holon_bus.config_files import read_key, set_profile
    from holon_gateways.model_setup import change_provider, provider_row

    question = "API key (not shown)" if needed else "API key (not shown; Enter to skip)"
    default = None if needed else ""
    key = typer.prompt(question, default, hide_input=True, show_default=False, err=True)
    if key:
        set_profile(home, provider, read_key(key.encode(errors="replace")))
        if provider_row(home, provider)["key_from"] != f"profile {provider}":
            change_provider(home, provider, credential_profile=provider)


def _ask_model(provider_id: str) -> str:
    from holon_bus.model_catalog import known_models
    from holon_bus.providers import OLLAMA, built_in

    provider = built_in(provider_id)
    # What Ollama has depends on the machine, not on a table.
    known = known_models(provider) if provider and provider is not OLLAMA else []
    names = [model.partition("/")[2] for model in known]
    if len(names) > _SHOWN_MODELS:
        note(f"{len(names)} models are known. Type a name, or a part of one to search.")
        typed = _ask("Model").removeprefix(f"{provider_id}/")
        names = [name for name in names if typed.lower() in name.lower()]
        if typed in names or not names:
            return typed
    chosen = _choose("Model", names, [""] * len(names)) if names else _ask("Model")
    return chosen.removeprefix(f"{provider_id}/")


def _choose(what: str, names: Sequence[str], remarks: Sequence[str]) -> str:
    for number, (name, remark) in enumerate(zip(names, remarks, strict=True), 1):
        note(f"{number:>4}  {name:<14}{remark}".rstrip())
    typed = _ask(f"{what} (a number or a name)")
    return {str(number): name for number, name in enumerate(names, 1)}.get(typed, typed)


def _remark(key_from: str | None) -> str:
    return {None: "", "none": "needs no key"}.get(key_from, f"has a key, from {key_from}")


def _ask(question: str, default: str | None = None) -> str:
    return str(typer.prompt(question, default, err=True)).strip()
