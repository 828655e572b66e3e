"""Turns a build request into a recipe, and refuses what is known to be invalid before it starts."""

import posixpath
import re
from typing import get_args

from sandlot_api.http.caller import Caller
from sandlot_api.http.inputs import invalid
from sandlot_api.usecases import specs
from sandlot_shared.domain.built_ins import BUILT_INS
from sandlot_shared.domain.images import parse_image
from sandlot_shared.domain.recipes import BuiltIn, Recipe
from sandlot_shared.domain.registry_logins import FROM, images_in, only_registry, registry_of
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol import wire
from sandlot_shared.store.config import secrets


async def for_build(caller: Caller, body: wire.BuildTemplate) -> Recipe:
    has_steps = body.dockerfile is not None or body.compose is not None
    if body.compose is not None:
        _check_compose(body.compose, body.upload)
    if body.dockerfile is None:
        for field in ("target", "secrets", *["registry"] * (not has_steps)):
            if getattr(body, field):
                raise invalid(field, "goes with a dockerfile")
    if body.upload == "context" and not has_steps:
        raise invalid("upload", "a context goes with a dockerfile or with compose")
    await check_login_secret(caller, body.registry_user, body.registry_secret)
    built_in = next((each for each in get_args(BuiltIn) if each == body.image), None)
    image = None if built_in or body.image is None else image_name("image", body.image)
    if body.registry_user and not has_steps:
        check_login(image)
    return Recipe(
        image=image,
        built_in=built_in or "base",
        upload=body.upload,
        dockerfile=body.dockerfile,
        target=body.target,
        compose=body.compose,
        registry=login_registry(body),
        entrypoint=body.entrypoint,
        start=body.start,
        ready=body.ready,
        ready_timeout_s=body.ready_timeout_s,
        registry_user=body.registry_user,
        registry_secret=body.registry_secret,
        use_cache=body.use_cache,
        timeout_s=body.timeout_s,
    )


def size_for(body: wire.BuildTemplate) -> Size:
    """A build from a built-in template has that template's size, unless it gives its own."""
    if body.compose is not None:
        return specs.size_for_built_in("docker", body)
    stages = FROM.findall(body.dockerfile or "")
    name = body.image or (stages[-1] if stages else "")
    if name in BUILT_INS and not re.search(rf"(?i)\sAS[ \t]+{name}(?!\S)", body.dockerfile or ""):
        return specs.size_for_built_in(name, body)
    return Size(**specs.given_size(body))


def login_registry(body: wire.BuildTemplate) -> str | None:
    """The one registry that gets the login. In doubt, the caller has to name it."""
    if body.registry_user is None:
        if body.registry:
            raise invalid("registry", "goes with registry_user and registry_secret")
        return None
    if body.registry:
        if (registry := registry_of(f"{body.registry}/image")) != body.registry.lower():
            raise invalid("registry", "must be a host, with or without a port")
        return registry
    if body.dockerfile is None:
        return None  # An image names its own, and a Compose project's are known only in the build.
    if not (only := only_registry(images_in(body.dockerfile, body.args))):
        raise invalid("registry", "name the one that the login is for")
    return only


def _check_compose(path: str, upload: str | None) -> None:
    if upload != "context":
        raise invalid("compose", "goes with the upload `context`")
    if "\0" in path or posixpath.normpath(path).partition("/")[0] in ("", ".."):
        raise invalid("compose", "must be a relative path inside the context")


async def check_login_secret(caller: Caller, user: str | None, secret: str | None) -> None:
    if (user is None) != (secret is None):
        raise invalid("registry_user, registry_secret", "give both or neither")
    if secret and not await secrets.existing(caller.store, caller.tenant_id, [secret]):
        # The name is left out of the message, because the usual mistake is to give the password.
        raise invalid("registry_secret", "there is no secret of this name; give its name")


def check_login(image: str | None) -> None:
    if not (image and parse_image(image).registry):
        raise invalid("registry_user", "goes with an image whose name begins with its registry")


def image_name(field: str, text: str) -> str:
    if text == "scratch":
        raise invalid(field, "scratch is not supported")
    try:
        return str(parse_image(text))
    except ValueError as error:
        raise invalid(field, str(error)) from None
