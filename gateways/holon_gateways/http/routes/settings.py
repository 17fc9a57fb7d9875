"""Settings, providers and keys, which are files in the gateway's home. No reply holds a key."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request
from pydantic import StrictBool, TypeAdapter

from holon import setting_keys
from holon.setting_keys import Document
from holon.settings import ModelName, ProviderId, Settings, Transport
from holon_bus import config_files
from holon_bus.home import Home
from holon_gateways import model_setup
from holon_gateways.http.bodies import Name, Strict
from holon_gateways.http.gateway import HAS_SECRET, This
from holon_gateways.http.paging import Page
from holon_gateways.model_setup import Row

_OF_THIS_HOME = ("/api/credentials", "/api/models/test")


async def _home(request: Request, gateway: This) -> Any:
    """Afterwards the bus has the change, and parked work has been told."""
    if request.method == "POST" and not request.url.path.startswith(_OF_THIS_HOME):
        await gateway.settings.require_publisher()
    yield gateway.home
    await gateway.settings.sync()


# A receipt would keep a digest of the request, and so of the key in it.
router = APIRouter(tags=["settings"], dependencies=[HAS_SECRET])
HOME = Depends(_home, scope="function")


async def _shown(gateway: This) -> Settings:
    return await gateway.settings.shown()


Shown = Annotated[Settings, Depends(_shown)]


class Values(Strict):
    values: dict[str, Any]
    """By dotted key. Text is read as `holon config set` does. Null unsets."""


class Provider(Strict):
    id: ProviderId
    base_url: Name | None = None
    transport: Transport | None = None
    key: str | None = None


class Named(Strict):
    name: Name


class Credential(Named):
    key: str


class Trial(Strict):
    model: ModelName


class FirstModel(Provider):
    model: Name
    untested: StrictBool = False


@router.get("/api/settings")
def list_settings(settings: Shown) -> Settings:
    """Nested as in config.json, with the defaults. Every gateway gives those that are in force."""
    return settings


@router.post("/api/settings")
def change_settings(body: Values, home: Home = HOME) -> Settings:
    """All of the values are taken, or none."""

    def change(document: Document) -> Document:
        for key, given in body.values.items():
            value = setting_keys.parse_value(key, given) if isinstance(given, str) else given
            if value is None:
                document = setting_keys.without_value(document, key)
            else:
                document = setting_keys.with_value(document, key, value)
        return document

    config_files.edit_config(home, change)
    return config_files.load_settings(home)


@router.get("/api/providers")
def list_providers(settings: Shown, page: Page, home: Home = HOME) -> list[Row]:
    """`key_from` is about this gateway's home. The cursor is an `id`."""
    return page.of(model_setup.provider_rows(home, settings), lambda row: row["id"])


@router.post("/api/providers")
def set_provider(body: Provider, home: Home = HOME) -> Row:
    """A key is stored in a profile of the provider's name."""
    key = None if body.key is None else config_files.read_key(body.key.encode())
    model_setup.change_provider(home, body.id, base_url=body.base_url, transport=body.transport)
    if key:
        model_setup.store_key(home, body.id, key)
    return model_setup.provider_row(home, body.id)


@router.post("/api/providers/remove")
def remove_provider(body: Named, home: Home = HOME) -> list[Row]:
    """A built-in one goes back to its defaults. Its key stays."""
    model_setup.drop_provider(home, body.name)
    return model_setup.provider_rows(home)


@router.get("/api/credentials")
def list_credentials(page: Page, home: Home = HOME) -> list[Row]:
    """Each profile's `name`, which is the cursor, and `kind`."""
    return page.of(model_setup.profile_rows(home), lambda row: row["name"])


@router.post("/api/credentials")
def set_credential(body: Credential, home: Home = HOME) -> list[Row]:
    config_files.set_profile(home, body.name, config_files.read_key(body.key.encode()))
    return model_setup.profile_rows(home)


@router.post("/api/credentials/remove")
def remove_credential(body: Named, home: Home = HOME) -> list[Row]:
    config_files.remove_profile(home, body.name)
    return model_setup.profile_rows(home)


@router.post("/api/models/test")
async def test_model(body: Trial, home: Home = HOME) -> Row:
    """Makes one real call. The reply's `ok` says how it went, and `error` why not."""
    return await asyncio.to_thread(model_setup.probe, home, body.model)


@router.post("/api/models/set-up")
def set_up_model(body: FirstModel, home: Home = HOME) -> Row:
    """Stores the provider, and makes the model the default if a test call to it works."""
    name = f"{body.id}/{body.model.strip().removeprefix(f'{body.id}/')}"
    model: str = TypeAdapter(ModelName).validate_python(name)
    set_provider(body, home)
    result = {"ok": True, "model": model} if body.untested else model_setup.probe(home, model)
    if result["ok"]:
        config_files.set_setting(home, "model.default", model)
    return result
