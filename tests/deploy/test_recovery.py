"""The operations guide's steps: backup and restore, and a new encryption key."""

import shutil
import subprocess

from sandlot import Client, Sandbox
from sandlot_cli.stack import postgres
from sandlot_shared import keys
from sandlot_shared.store import rekeying
from tests.head_start import give_head_start
from tests.stacks import Stack, settings_on


def postgresql(program, *arguments):
    newest = f"/usr/lib/postgresql/{postgres.installed_versions()[-1]}/bin"
    subprocess.run([f"{newest}/{program}", *arguments], check=True)


def test_a_dump_the_key_and_the_bucket_give_all_back_and_then_the_key_is_replaced(
    servers, s3, tmp_path
):
    settings, bucket = (
        settings_on(servers) | {"webhook_private_cidrs": "127.0.0.2"},
        s3.new_bucket(),
    )
    dump, old_key, new_key = (tmp_path / each for each in ("dump", "old.key", "new.key"))
    with Stack(**settings) as lost:
        lost.environ |= bucket
        give_head_start(lost)
        lost.up()
        with lost.client() as client:
            box = Sandbox.create(client=client, env={"SECRET": "sealed"})
            box.run("echo kept > /dev/shm/note; sleep 999 &> /dev/null &")
            box.suspend()
            client.secrets.put("token", "value")
            signing = client.webhooks.put("hook", "http://127.0.0.2:1", types=["build.*"]).secret
        postgresql("pg_dump", "--format=custom", f"--file={dump}", settings["database_url"])
        shutil.copy(lost.data_dir / "secrets/encryption.key", old_key)

    settings["database_url"] = servers.new_database()
    postgresql("pg_restore", "--no-owner", f"--dbname={settings['database_url']}", dump)
    with Stack(**settings, encryption_key_file=old_key) as new:
        new.environ |= bucket

        def check():
            new.up()
            with Client(new.url, lost.api_key) as client:
                found = Sandbox.get(box.id, client=client)
                assert found.info().state == "suspended"
                shown = found.run("cat /dev/shm/note; pgrep -c sleep; echo $SECRET").stdout
                assert shown == "kept\n1\nsealed\n"
                again = client.webhooks.put("hook", "http://127.0.0.2:1", types=["build.*"])
                assert again.secret == signing

        check()
        keys.write_key(new_key, keys.new_key())
        assert "drain those first" in new.cli("admin", "rotate-key", new_key, check=False).stderr
        new.down()
        for _ in range(2):
            assert "Values encrypted anew: 3." in new.cli("admin", "rotate-key", new_key).stdout
        shutil.copy(new_key, old_key)
        check()
        query = "SELECT table_name FROM information_schema.columns WHERE column_name = 'sealed'"
        tables = new.with_store(lambda store: store.pool.fetch(query))
        assert {each[0] for each in tables} == rekeying.SEALED.keys()
