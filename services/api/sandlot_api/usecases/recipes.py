"""Turns a build request into a recipe, and refuses what is known to be invalid before it starts."""

from typing import get_args

from sandlot_api.http.caller import Caller
from sandlot_api.http.inputs import invalid
from sandlot_shared.domain import dockerfile
from sandlot_shared.domain.images import parse_image
from sandlot_shared.domain.recipes import BuiltIn, Recipe, Step
from sandlot_shared.protocol import wire
from sandlot_shared.store.config import secrets


async def for_build(caller: Caller, body: wire.BuildTemplate) -> Recipe:
    image, steps = body.image, tuple[Step, ...]()
    if body.dockerfile is not None:
        try:
            image, steps = dockerfile.parse(body.dockerfile, body.args)
        except dockerfile.DockerfileError as error:
            raise invalid("dockerfile", str(error)) from None
    copies = [step for step in steps if step.instruction in ("COPY", "ADD")]
    if copies and body.upload != "context":
        raise invalid("dockerfile", f"line {copies[0].line}: this needs the upload `context`")
    if body.upload == "context" and body.dockerfile is None:
        raise invalid("upload", "a context goes with a dockerfile")
    await check_login_secret(caller, body.registry_user, body.registry_secret)
    field = "image" if body.image else "dockerfile: FROM"
    built_in = next((each for each in get_args(BuiltIn) if each == image), None)
    image = None if built_in or image is None else image_name(field, image)
    if body.registry_user:
        check_login(image)
    return Recipe(
        image=image,
        built_in=built_in or "base",
        upload=body.upload,
        steps=steps,
        start=body.start,
        ready=body.ready,
        ready_timeout_s=body.ready_timeout_s,
        registry_user=body.registry_user,
        registry_secret=body.registry_secret,
        use_cache=body.use_cache,
        timeout_s=body.timeout_s,
    )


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
