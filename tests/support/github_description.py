"""Checks the GitHub stand-in's traffic against GitHub's OpenAPI description.

The stand-in may leave out a field of a reply, which only makes it stricter than GitHub. It may not
have a route, a parameter, a status or a field that the description lacks.
"""

import json
import os
import re
import subprocess
import tarfile
import tempfile
from pathlib import Path
from urllib.parse import parse_qsl

from jsonschema import Draft202012Validator

from holon_bus.local.forges.api import GITHUB_VERSION
from support.needs import require

PACKAGE = "@octokit/openapi@24.0.0"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "holon")


def _download():
    file = CACHE / f"github-openapi-{PACKAGE.rpartition('@')[2]}.json"
    if not file.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            pack = [require("npm"), "pack", "--silent", "--ignore-scripts", PACKAGE]
            subprocess.run(pack, cwd=folder, check=True, stdout=subprocess.DEVNULL)
            with tarfile.open(next(Path(folder).glob("*.tgz")), "r|gz") as archive:
                entry = next(one for one in archive if one.name.endswith("/api.github.com.json"))
                (part := Path(folder, "part")).write_bytes(archive.extractfile(entry).read())
            part.replace(file)
    return file


def _merged(old, patch):
    """Apply a JSON merge patch."""
    if not (isinstance(old, dict) and isinstance(patch, dict)):
        return patch
    new = old | {name: _merged(old.get(name), value) for name, value in patch.items()}
    return {name: value for name, value in new.items() if value is not None}


def _in_our_version(node):
    for change in node.get("x-github-breaking-changes", ()):
        if change["version"] <= GITHUB_VERSION and isinstance(change["patch"], dict):
            node = _merged(node, change["patch"])
    return node


class Description:
    def __init__(self):
        self._spec = json.loads(_download().read_bytes(), object_hook=_in_our_version)
        # Of two routes that fit, the one with fewer parameters is meant.
        self._routes = [
            (re.sub(r"\{[^}]+\}", "[^/]+", route), operations)
            for route, operations in sorted(self._spec["paths"].items(), key=_parameter_count)
        ]

    def faults(self, method, path, query, body, status, answer):
        """Return how one exchange differs from the description."""
        path = re.sub(r"^/repositories/\d+", "/repos/owner/name", path)  # Where redirects lead.
        fitting = (
            ops.get(method.lower()) for form, ops in self._routes if re.fullmatch(form, path)
        )
        if (operation := next(filter(None, fitting), None)) is None:
            return [f"{method} {path}: no such route"]
        declared = {self._resolved(one)["name"] for one in operation.get("parameters", ())}
        found = [f"no parameter {name}" for name, _ in parse_qsl(query) if name not in declared]
        if body is not None:
            found += self._errors(operation.get("requestBody", {}), body, is_request=True)
        if (response := operation["responses"].get(str(status))) is None:
            found += [] if status in (403, 404) else [f"no status {status}"]  # Any route has these.
        elif answer is not None and (status < 400 or "content" in self._resolved(response)):
            found += self._errors(response, answer, is_request=False)
        return [f"{method} {path} ({status}): {fault}" for fault in found]

    def _errors(self, message, value, *, is_request):
        content = self._resolved(message).get("content", {}).get("application/json")
        if content is None:
            return ["it has no body"]
        validator = Draft202012Validator(self._strict(content["schema"], is_request))
        return [f"{e.json_path}: {e.message[:200]}" for e in validator.iter_errors(value)]

    def _resolved(self, node):
        while "$ref" in node:
            _, _, section, name = node["$ref"].split("/")
            node = self._spec["components"][section][name]
        return node

    def _strict(self, schema, is_request, is_part=False):
        """Turn an OpenAPI 3.0 schema into a JSON Schema that allows no undeclared field."""
        schema = self._resolved(schema)
        kept = ("type", "enum", "required") if is_request else ("type", "enum")
        strict = {name: schema[name] for name in kept if name in schema}
        if "items" in schema:
            strict["items"] = self._strict(schema["items"], is_request)
        fields = schema.get("properties", {})
        strict["properties"] = {name: self._strict(one, is_request) for name, one in fields.items()}
        for word, into in (("allOf", "allOf"), ("anyOf", "anyOf"), ("oneOf", "anyOf")):
            if word in schema:
                is_partial = word == "allOf" or bool(fields)
                strict[into] = [self._strict(one, is_request, is_partial) for one in schema[word]]
        if (fields or "allOf" in schema) and not (is_part or schema.get("additionalProperties")):
            strict["unevaluatedProperties"] = False
        return {"anyOf": [strict, {"type": "null"}]} if schema.get("nullable") else strict


def _parameter_count(route):
    return route[0].count("{")
