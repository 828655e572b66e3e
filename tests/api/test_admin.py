"""`sandlot admin` on the machine of a stack."""

import json
import os
import signal


def test_it_uses_the_key_in_the_data_folder_and_works_while_the_api_does_not(stack):
    assert (stack.data_dir / "secrets" / "operator.key").stat().st_mode & 0o077 == 0
    stack.cli("admin", "tenant", "create", "through-the-api")
    os.kill(api := stack.pid("api"), signal.SIGSTOP)
    try:
        stack.cli("admin", "tenant", "create", "on-the-database")
    finally:
        os.kill(api, signal.SIGCONT)
    lines = stack.cli("admin", "events", "--type=tenant.created", "--json").stdout.splitlines()
    actors = {each["data"]["name"]: each.get("actor") for each in map(json.loads, lines)}
    assert actors["through-the-api"].startswith("ok")
    assert actors["on-the-database"] is None
