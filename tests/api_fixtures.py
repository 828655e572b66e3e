"""A plain HTTP client for a stack. It checks every answer against the OpenAPI document."""

import json
import re
import uuid
from contextlib import contextmanager
from functools import cache

import httpx
import pytest
from jsonschema import Draft202012Validator, validators

from tests.support import DIRECT, PATIENCE_S

WAIT = {"wait": PATIENCE_S}


@cache
def _document(url):
    return httpx.get(f"{url}/openapi.json", timeout=PATIENCE_S, **DIRECT).raise_for_status().json()


def _one_of(validator, variants, instance, schema):
    """Follows a discriminator. Trying every type of event would make a long history slow."""
    tags = schema.get("discriminator")
    if tags and (variant := tags["mapping"].get(instance.get(tags["propertyName"]))):
        return validator.descend(instance, {"$ref": variant})
    return Draft202012Validator.VALIDATORS["oneOf"](validator, variants, instance, schema)


_Validator = validators.extend(Draft202012Validator, {"oneOf": _one_of})


class Api(httpx.Client):
    def __init__(self, stack, key=None):
        super().__init__(
            base_url=stack.url,
            headers={"Authorization": f"Bearer {key or stack.api_key}"},
            event_hooks={"response": [self._check_contract]},
            timeout=PATIENCE_S + 30,
            **DIRECT,
        )
        self.stack = stack
        self.mark = uuid.uuid4().hex

    def __exit__(self, *error):
        self.delete("/v1/sandboxes", params={"metadata": f"test={self.mark}", **WAIT})
        super().__exit__(*error)

    def begin_create(self, headers=None, params=None, **body):
        body["metadata"] = {"test": self.mark, **body.get("metadata", {})}
        return self.post("/v1/sandboxes", json=body, headers=headers, params=params)

    def create(self, **body):
        return succeeded(self.begin_create(params=WAIT, **body))["sandbox_id"]

    def do(self, verb, sandbox_id, **body):
        if verb == "delete":
            return succeeded(self.delete(f"/v1/sandboxes/{sandbox_id}", params=WAIT))
        return succeeded(self.post(f"/v1/sandboxes/{sandbox_id}/{verb}", params=WAIT, json=body))

    def finish(self, answer):
        """The operation that `answer` began, once it has ended."""
        assert answer.status_code == 202, answer.text
        return self.get(answer.headers["Location"], params=WAIT).json()

    def info(self, sandbox_id):
        return self.get(f"/v1/sandboxes/{sandbox_id}").raise_for_status().json()

    def run(self, sandbox_id, shell, **body):
        path = f"/v1/sandboxes/{sandbox_id}/commands"
        answer = self.post(path, json={"shell": shell, **body}, params=WAIT)
        assert answer.status_code == 200, answer.text
        return answer.json()

    def output(self, sandbox_id, shell, **body):
        command = self.run(sandbox_id, shell, **body)
        assert command["exit_code"] == 0, repr(command)
        return command["stdout"].strip()

    def history(self, **filters):
        page = self.get("/v1/events", params={"limit": 1000, **filters})
        return page.raise_for_status().json()["items"]

    @contextmanager
    def events(self, method, path, headers=None, **options):
        """Server-sent events as (name, id, data)."""
        headers = {"Accept": "text/event-stream", **(headers or {})}
        with self.stream(method, path, headers=headers, **options) as answer:
            assert answer.status_code == 200, answer.read()
            yield _parse_events(answer.iter_lines())

    def _check_contract(self, answer):
        media_type = answer.headers.get("content-type", "").partition(";")[0]
        if not media_type.endswith("json"):
            return
        answer.read()
        document, request = _document(self.stack.url), answer.request
        for template, methods in document["paths"].items():
            described = methods.get(request.method.lower())
            if described and re.fullmatch(re.sub(r"{\w+}", "[^/]+", template), request.url.path):
                status = "default" if answer.is_error else str(answer.status_code)
                schema = described["responses"][status]["content"][media_type]["schema"]
                _Validator({**schema, "components": document["components"]}).validate(answer.json())
                return
        assert answer.is_error or request.url.path == "/openapi.json", "an undocumented route"


def _parse_events(lines):
    fields = {}
    for line in lines:
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        elif "data" in fields:
            yield fields["event"], fields.get("id"), json.loads(fields["data"])
            fields = {}


def succeeded(answer):
    assert answer.status_code == 200, answer.text
    assert answer.json()["state"] == "succeeded", answer.text
    return answer.json()


def refused(answer, status, code, mentions=""):
    assert (answer.status_code, answer.json().get("code")) == (status, code), answer.text
    assert answer.headers["content-type"].startswith("application/problem+json")
    assert mentions in answer.json()["detail"]


@pytest.fixture
def api(stack):
    with Api(stack) as client:
        yield client
