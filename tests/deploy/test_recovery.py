"""The manual's steps on real stacks: a backup, a drill, two kinds of loss, and a new key."""

import shutil
import stat

import nats
import pytest

from sandlot import Client, CursorExpiredError, InvalidRequestError, NotFoundError, Sandbox
from sandlot_cli.stack.state import discovery
from sandlot_shared.bus.subjects import Subjects
from sandlot_shared.protocol.subscriptions import Filter
from sandlot_shared.runtime import keys
from sandlot_shared.store.config import rekeying, tenants
from sandlot_snapshotter.object_store import open_object_store
from tests.prebuilt import use_prebuilt_data
from tests.snapshots.workspace import empty_layer_cache, stored_files
from tests.stacks import Stack, eventually, settings_on
from tests.support import run_in_thread

HOOK = {"url": "http://127.0.0.2:1", "types": ["build.*"]}
COMMON = {"webhook_private_cidrs": "127.0.0.2", "collect_after_s": 0}


def restore(stack, backup, *options):
    """Returns what it printed."""
    use_prebuilt_data(stack)
    shutil.rmtree(stack.data_dir / "snapshots/public")
    (stack.data_dir / "secrets/encryption.key").unlink()
    place = ["--data-dir", stack.data_dir, "--listen", "127.0.0.1:0", "--pool", 0]
    printed = stack.cli("restore", backup, *place, *options).stdout
    stack.url = discovery.find(stack.data_dir).url
    return printed


def check_awake(box_id, client):
    found = Sandbox.get(box_id, client=client)
    assert found.info().state == "suspended"
    assert found.run("cat /dev/shm/note; pgrep -c sleep; echo $SECRET").stdout == "old\n1\nsealed\n"
    return found


@eventually
def check_rescued(box):
    assert box.info().state == "running"
    assert box.run("cat work").stdout == "saved"


@eventually
def check_some_collected(before, stored):
    assert before - stored()


@eventually
def check_stream(stack, tenant_id, client):
    """The tenant's JetStream stream has its history, and nothing else."""

    async def count():
        credentials = stack.environ_of("scheduler")["SANDLOT_NATS_TENANTS_CREDENTIALS_FILE"]
        names = Subjects(stack.settings.region)
        options = {"user_credentials": credentials, "inbox_prefix": names.inbox("scheduler")}
        async with await nats.connect(stack.settings.nats_url, **options) as bus:
            try:
                return (await bus.jetstream().stream_info(names.tenant_stream(tenant_id))).state
            except nats.js.errors.NotFoundError as error:
                raise AssertionError from error

    assert run_in_thread(count()).messages == len(list(client.events(type="sandbox.*")))


@pytest.mark.timeout(900)
def test_a_backup_survives_a_drill_the_loss_of_its_stack_and_a_new_key(
    servers, s3, tmp_path, monkeypatch
):
    settings, bucket = settings_on(servers) | COMMON, s3.new_bucket()
    for name, value in bucket.items():
        monkeypatch.setenv(name, value)
    objects = open_object_store(bucket["SANDLOT_STORE_URL"], "")
    monkeypatch.delenv("SANDLOT_STORE_URL")
    backup, whole, new_key = (tmp_path / each for each in ("backup", "whole", "new.key"))

    def stored():
        return set(run_in_thread(objects.list_keys("tenants")))

    @eventually
    def check_collected(unwanted):
        assert not unwanted & stored()

    with Stack(**settings) as original:
        original.environ |= bucket
        use_prebuilt_data(original)
        original.up()
        leaked, api_key = original.new_tenant("other"), original.api_key
        tenant_id = original.with_store(lambda store: tenants.find_tenant(store, "default"))
        lifecycle = Filter(types=("sandbox.*",))
        original.with_store(lambda store: tenants.set_stream(store, tenant_id, lifecycle))
        with original.client() as client:
            box = Sandbox.create(client=client, env={"SECRET": "sealed"})
            box.run("echo old > /dev/shm/note; sleep 999 &> /dev/null &")
            client.templates.build("mine", sandbox_id=box.id)
            box.suspend()
            running = Sandbox.create(client=client, template="mine")
            running.files.write("work", "saved")
            snapshot = running.snapshot()
            rescued = Sandbox.create(
                client=client, snapshot_id=snapshot.id, on_worker_lost="restore"
            )
            client.volumes.create("data", size_mib=16)
            client.volumes.files("data").write("note", "in the volume")
            client.secrets.put("token", "value")
            signing = client.webhooks.put("hook", **HOOK).secret
            old_cursor = client.event_cursor()
            box.update(metadata={"before": "the backup"})

            printed = original.cli("backup", backup).stdout
            assert f"needs the layers in {bucket['SANDLOT_STORE_URL']}" in printed
            assert stat.S_IMODE(backup.stat().st_mode) == 0o700
            protected, kept = stored(), list(client.events(cursor=old_cursor))

            # The future that will be lost. It lets go of every layer that the backup names.
            box.run("echo new > /dev/shm/note")
            box.suspend()
            unprotected = stored() - protected
            for each in (box, running, rescued):
                each.delete()
            client.delete_snapshot(snapshot)
            client.templates.delete("mine")
            client.volumes.delete("data")
            check_collected(unprotected)
            assert stored() == protected
            lost = list(client.events(target_id=box.id, cursor=kept[-1].cursor))
            key_id = original.with_store(lambda store: tenants.identify(store, leaked)).key_id
            original.with_store(lambda store: tenants.revoke_key(store, key_id))
            check_stream(original, tenant_id, client)

        with Stack(**COMMON) as drill:
            assert key_id in restore(drill, backup)
            with Client(drill.url, api_key) as client:
                assert [each.state for each in client.webhooks.list()] == ["disabled"]
                failed = Sandbox.get(running.id, client=client).info()
                assert (failed.state, failed.newest_snapshot_id) == ("failed", snapshot.id)
                check_rescued(Sandbox.get(rescued.id, client=client))
                # The drill collects a layer of the backup, but only in its own store.
                before = set(stored_files(drill))
                for each in (running, rescued):
                    Sandbox.get(each.id, client=client).delete()
                client.delete_snapshot(snapshot)
                check_some_collected(before, lambda: set(stored_files(drill)))
                assert stored() == protected
            assert "a copy of the stored layers" in drill.cli("backup", whole).stdout

    # The drill's data folder is gone, with its database, its store and its key.
    with Stack(**COMMON) as again:
        restore(again, whole)
        with Client(again.url, api_key) as client:
            check_awake(box.id, client)
            from_template = Sandbox.create(client=client, template="mine")
            assert from_template.run("cat /dev/shm/note").stdout == "old\n"
            assert client.volumes.files("data").read("note") == b"in the volume"
            second_lost_cursor = client.event_cursor()

    settings["database_url"] = servers.new_database()
    with Stack(**settings) as new:
        new.environ |= bucket
        restore(new, backup, "--take-over")
        with Client(new.url, api_key) as client:
            assert [each.state for each in client.webhooks.list()] == ["active"]
            found = check_awake(box.id, client)
            since = list(client.events(cursor=old_cursor))
            assert since[: len(kept)] == kept
            assert "region.restored" in [each.type for each in since]
            assert not {each.id for each in lost} & {each.id for each in since}
            for cursor in (lost[0].cursor, lost[-1].cursor, second_lost_cursor):
                with pytest.raises(CursorExpiredError) as refusal:
                    list(client.events(cursor=cursor))
                assert refusal.value.code == "cursor_lost"
            onwards = list(client.events(cursor=refusal.value.message.split()[-1]))
            assert since[-1] in onwards and kept[0] not in onwards
            with pytest.raises(CursorExpiredError):
                found.info(as_of=lost[0].cursor)
            with pytest.raises((InvalidRequestError, NotFoundError)):
                found.info(as_of=lost[0].id)
            (woken,) = (e for e in since if (e.type, e.subject) == ("sandbox.woken", box.id))
            assert found.info(as_of=woken.id).state == "running"
            check_rescued(Sandbox.get(rescued.id, client=client))
            check_stream(new, tenant_id, client)

            for each in (running, rescued):
                Sandbox.get(each.id, client=client).delete()
            client.delete_snapshot(snapshot)
            listed = [line.split()[0] for line in new.cli("backup", "ls").stdout.splitlines()[1:]]
            assert protected <= stored()
            new.cli("backup", "release", *listed)
            check_some_collected(protected, stored)

        keys.write_key(new_key, keys.new_key())
        assert "drain those first" in new.cli("admin", "rotate-key", new_key, check=False).stderr
        new.down()
        key_file = new.data_dir / "secrets/encryption.key"
        new.environ["SANDLOT_ENCRYPTION_KEY_FILE"] = str(key_file)
        for _ in range(2):
            assert "Values encrypted anew: 5." in new.cli("admin", "rotate-key", new_key).stdout
        shutil.copy(new_key, key_file)
        empty_layer_cache(new, "ly*")
        new.up()
        with Client(new.url, api_key) as client:
            check_awake(box.id, client)
            assert client.webhooks.put("hook", **HOOK).secret == signing
        query = "SELECT table_name FROM information_schema.columns WHERE column_name = 'sealed'"
        tables = new.with_store(lambda store: store.pool.fetch(query))
        assert {each[0] for each in tables} == rekeying.SEALED.keys()
