"""`sandlot backup` and `restore` on a real database and folders, with no services running."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from functools import partial
from types import SimpleNamespace

import pytest
from nats.js.errors import NotFoundError

from sandlot_cli.backup import dump
from sandlot_cli.backup.folder import BackupFolder
from sandlot_cli.backup.layers import LayerCopier
from sandlot_cli.errors import CliError
from sandlot_shared.bus.subjects import scheduler_permissions
from sandlot_shared.domain.errors import RequestError
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.settings import SettingsError
from sandlot_shared.store import open_store
from sandlot_shared.store.config import tenants
from sandlot_shared.store.log import epochs
from sandlot_shared.store.log.usage import usage_of
from sandlot_shared.store.projections import layers, sandboxes, writes
from sandlot_shared.store.state import backups
from sandlot_snapshotter.concurrency import Limits
from sandlot_snapshotter.encrypt import FamilyEncryption
from sandlot_snapshotter.manifest import Manifest, StoredFile, encode_chunk, encode_manifest
from sandlot_snapshotter.object_store import open_object_store
from sandlot_snapshotter.repository import Keyring, Repository, check_database
from tests.store import steps
from tests.support import files_under

NOW = timedelta(0)


async def use_layer(store):
    """A running sandbox that uses the layer `ly1`, which rests on the public layer `base`."""
    sandbox_id = await steps.start(store)
    query = "INSERT INTO layer_uses VALUES ('ly1', $1, 'family', '{base}', true)"
    await store.pool.execute(query, sandbox_id)
    await layers.record_public(store, ["base"])
    return sandbox_id


async def let_go(store):
    await store.pool.execute(
        """
        WITH ended AS (DELETE FROM layer_uses RETURNING *)
        INSERT INTO released_layers
        SELECT layer_id, 'tn', family, '{}', stored, now(), now() FROM ended
        """
    )


async def dead_layers(store):
    orders = [*await layers.next_garbage(store, NOW), await layers.public_garbage(store, NOW)]
    return [each for order in orders if order for each in order.dead]


async def test_layers_are_protected_from_before_the_snapshot_until_the_release(store):
    await use_layer(store)
    first, second = [await backups.begin(store, name, False) for name in ("first", "second")]
    async with store.pool.acquire() as connection:
        named = await backups.layers_in_use(connection)
    await let_go(store)
    assert await layers.next_garbage(store, NOW) == []
    for each in (first, second):
        await backups.protect(store, each, named)
    assert await dead_layers(store) == []
    await backups.release(store, [first])
    assert await dead_layers(store) == []
    assert await backups.oldest_age_s(store) > 0
    await backups.release(store, [second])
    assert await dead_layers(store) == ["ly1", "base"]


async def test_a_killed_backup_does_not_pause_collection_for_good(store):
    await use_layer(store)
    backup_id = await backups.begin(store, "killed", False)
    await let_go(store)
    await store.pool.execute("UPDATE backups SET pauses_collection_until = now()")
    assert "ly1" in await dead_layers(store)
    with pytest.raises(RequestError, match="took too long"):
        await backups.protect(store, backup_id, backups.Layers([], []))


def test_a_password_stays_off_the_command_line():
    for url in (
        "postgresql://me:p%40ss@db/name?a=b",
        "postgresql://me@db/name?password=p%40ss&a=b",
    ):
        options, environ = dump._connection(url)
        assert (options[-1], environ["PGPASSWORD"]) == (
            "--dbname=postgresql://me@db/name?a=b",
            "p@ss",
        )


async def put_layer(repository, layer_id):
    secret = repository.secret(layer_id) if repository.keyring.keys else None
    chunk, data = encode_chunk(repository.prefix, layer_id, bytearray(b"content"), secret)
    await repository.objects.put(repository.key(chunk), data)
    files = {"disk": StoredFile(length=7, chunks=[chunk])}
    manifest = Manifest(id=layer_id, size=None, platform=None, public_layers=(), files=files)
    encoded = encode_manifest(manifest, repository.prefix, secret)
    await repository.objects.put(repository.manifest_key(layer_id), encoded)


async def test_a_layer_that_is_encrypted_while_it_is_copied_arrives_whole(tmp_path, monkeypatch):
    source, target = (open_object_store(str(tmp_path / each), "") for each in ("from", "to"))
    await put_layer(Repository.of_family(source, "tn", "family"), "ly1")
    keyring, get = Keyring({"ly1": keys.new_key()}, ["ly1"]), source.get

    async def encrypt_after_the_manifest_is_read(*arguments):
        monkeypatch.undo()
        found = await get(*arguments)
        family = Repository.of_family(source, "tn", "family", keyring)
        encryption = FamilyEncryption(family, keys.new_key(), Limits())
        assert (await encryption.run(["ly1"], ["ly1"], {"ly1"})).cleaned == ["ly1"]
        return found

    monkeypatch.setattr(source, "get", encrypt_after_the_manifest_is_read)
    named = backups.Layers([backups.LayerRef("tn", "family", "ly1")], [])
    assert await LayerCopier(source, target).run(named, lambda _: None) == {}
    copy = Repository.of_family(target, "tn", "family", keyring)
    (chunk,) = (await copy.require_manifest("ly1")).chunks()
    written = []
    await copy.unpack(chunk, written.append)
    assert chunk.key and written == [b"content"]


@pytest.fixture
async def site(store, database_url, tmp_path):
    """A region with one stored layer, a queued suspend and a key, and a backup of it."""
    sandbox_id = await use_layer(store)
    for kind in ("pause", "suspend"):
        await steps.request(store, sandbox_id, kind)
    api_key = (await tenants.issue_key(store, await tenants.ensure_tenant(store, "acme"))).key
    objects = open_object_store(str(tmp_path / "store"), "")
    await check_database(objects, store.database_id)
    family = Repository.of_family(objects, "tn", "family", Keyring({"ly1": keys.new_key()}))
    await put_layer(Repository(objects), "base")
    await put_layer(family, "ly1")
    keys.write_key(tmp_path / "key", keys.new_key())
    settings = {
        "database_url": database_url,
        "encryption_key_file": tmp_path / "key",
        "store_url": tmp_path / "store",
        "data_dir": tmp_path / "data",
    }

    def start(*arguments, **changes):
        environ = {k: v for k, v in os.environ.items() if not k.startswith("SANDLOT_")}
        environ |= {f"SANDLOT_{k.upper()}": str(v) for k, v in (settings | changes).items()}
        argv = [sys.executable, "-m", "sandlot_cli", *map(str, arguments)]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(argv, env=environ, cwd=tmp_path, **output)

    def sandlot(*arguments, fails=False, **changes):
        printed, _ = (process := start(*arguments, **changes)).communicate()
        assert process.returncode == fails and "Traceback" not in printed, printed
        return printed

    return SimpleNamespace(start=start, sandlot=sandlot, sandbox_id=sandbox_id, api_key=api_key)


async def test_a_backup_that_is_stopped_leaves_no_files_and_protects_nothing(site, store, tmp_path):
    async with store.pool.acquire() as connection, connection.transaction():
        await connection.execute("LOCK TABLE host_lists")  # pg_dump waits for it.
        with site.start("backup", "stopped") as process:
            waiting = (
                "SELECT true FROM pg_locks WHERE relation = 'host_lists'::regclass AND NOT granted"
            )
            while process.poll() is None and not await store.pool.fetchval(waiting):
                await asyncio.sleep(0.05)
            process.terminate()
            assert "Traceback" not in process.communicate()[0]
    assert process.returncode == 128 + signal.SIGINT
    assert not any((tmp_path / "stopped").iterdir())
    assert await backups.list_backups(store) == []


async def test_an_interrupted_or_damaged_backup_is_refused_with_the_cause(site, tmp_path):
    printed = site.sandlot("backup", "a backup")
    assert "does not hold the encryption key" in printed
    assert "not a new or an empty folder" in site.sandlot("backup", "a backup", fails=True)
    good, chunk = tmp_path / "a backup", "store/public/base/manifest"
    assert not any(path.stat().st_mode & 0o077 for path in (good, *good.rglob("*")))
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=good, check=True)
    assert BackupFolder(good).verify().has_layers

    def drop_first_line(path):
        path.write_text(path.read_text().split("\n", 1)[1])

    for number, (name, harm, cause) in enumerate(
        [
            ("SHA256SUMS", os.unlink, "was interrupted"),
            ("SHA256SUMS", lambda path: os.truncate(path, 30), "line 1 of SHA256SUMS"),
            ("SHA256SUMS", lambda path: os.truncate(path, 0), "lacks some of its lines"),
            ("SHA256SUMS", drop_first_line, "lacks some of its lines"),
            ("database.dump", lambda path: os.truncate(path, 999), "database.dump does not match"),
            (chunk, os.unlink, f"{chunk} is missing"),
        ]
    ):
        harm(shutil.copytree(good, tmp_path / str(number)) / name)
        with pytest.raises(CliError, match=cause):
            BackupFolder(tmp_path / str(number)).verify()
    assert f"{chunk} is missing" in site.sandlot("restore", number, "--no-start", fails=True)


async def test_a_restore_refuses_what_is_the_originals_and_can_be_run_again(
    site, store, servers, tmp_path
):
    site.sandlot("backup", "backup", "--no-layers")
    (listed,) = json.loads(site.sandlot("backup", "ls", "--json"))
    assert (listed["protected_layers"], listed["has_layers"]) == (2, False)
    assert site.sandlot("backup", "release", "--older-than", "0.001") == ""
    own = {"database_url": servers.new_database(), "store_url": tmp_path / "own"}
    untouched = files_under(tmp_path / "store")

    def restore(*options, fails=True, **changes):
        return site.sandlot("restore", "backup", "--no-start", *options, fails=fails, **changes)

    assert "the database is not empty" in restore(store_url=own["store_url"])
    assert "is another stack's store" in restore(database_url=own["database_url"])
    assert "unset SANDLOT_REGIONS" in restore(**own, regions="eu=http://127.0.0.1:1")
    keys.write_key(tmp_path / "wrong", keys.new_key())
    assert "is not the key" in restore(**own, encryption_key_file=tmp_path / "wrong")
    await store.pool.execute("UPDATE workers SET live_until = now() + interval '1 hour'")
    assert "is in use" in site.sandlot(
        "restore", "--recovered-database", "--take-over", "--no-start", fails=True
    )
    assert files_under(tmp_path / "store") == untouched

    shutil.copytree(tmp_path / "store", tmp_path / "replica")
    next((tmp_path / "store").rglob("*.enc")).unlink()
    assert "lacks 1 of the backup's layers" in restore(**own)
    with pytest.raises(SettingsError, match="has not finished"):
        await open_store(own["database_url"], "local")
    printed = restore("--from-store", "replica", "--revoke-keys", fails=False, **own)
    for undone in ("erased since: acme", "admin revoke", "revoke-stream", "ceilings"):
        assert undone in printed
    assert [each.name for each in sorted(files_under(tmp_path / "own"))] == [
        each.name for each in sorted(untouched)
    ]

    restored = await open_store(own["database_url"], "local")
    try:
        assert restored.database_id != store.database_id
        assert await tenants.authenticate(restored, site.api_key) is None
        sandbox = await sandboxes.SANDBOXES.load(restored, site.sandbox_id)
        assert sandbox.is_lost and not sandbox.operations
        query = "SELECT document->>'state' FROM operations WHERE document->>'kind' = 'suspend'"
        assert await restored.pool.fetchval(query) == "canceled"
    finally:
        await restored.close()


async def test_a_database_that_was_recovered_by_other_means_gets_an_epoch(
    site, store, servers, tmp_path
):
    await store.pool.execute("UPDATE workers SET live_until = now()")
    assert "Review them" in site.sandlot(
        "restore", "--recovered-database", "--take-over", "--no-start"
    )
    database_id = await store.pool.fetchval("SELECT database_id FROM cell")
    assert database_id != store.database_id
    assert (tmp_path / "store/database-id").read_text().strip() == database_id
    assert await store.pool.fetchval("SELECT count(*) FROM epochs") == 1


async def test_a_drill_is_kept_off_the_originals_nats(site, store, servers, bus, tmp_path):
    region = bus.subjects.region
    await store.pool.execute("UPDATE cell SET region = $1", region)
    site.sandlot("backup", "backup", region=region)
    settings = {
        "database_url": servers.new_database(),
        "store_url": tmp_path / "own",
        "nats_url": servers.nats_url,
        "nats_credentials_file": servers.credentials(scheduler_permissions(region)),
    }
    restore = partial(
        asyncio.to_thread, site.sandlot, "restore", "backup", "--no-start", **settings
    )
    assert "has the streams of the region" in await restore(fails=True)

    async def answer(message):
        await message.respond(b"")

    scheduler = await bus.client.subscribe(bus.subjects.ping, cb=answer)
    assert "is running" in await restore("--take-over", fails=True)
    await scheduler.unsubscribe()
    await restore("--take-over")
    with pytest.raises(NotFoundError):
        await bus.jetstream.stream_info(bus.subjects.report_stream)


async def test_the_time_between_a_backup_and_its_restore_is_not_metered_as_running(store):
    sandbox = await sandboxes.SANDBOXES.load(store, await steps.start(store))
    await store.pool.execute("INSERT INTO tenants VALUES ($1, $1)", sandbox.tenant_id)
    await epochs.begin(store, backup_at := await store.pool.fetchval("SELECT now()"))
    await epochs.give_up_workers(store)
    now = datetime.now(UTC)
    for _ in range(2):
        before = await usage_of(store, sandbox.tenant_id, sandbox.created_at, backup_at)
        after = await usage_of(store, sandbox.tenant_id, backup_at, now)
        assert (before.sandboxes, after.sandboxes, after.vcpu_seconds) == (1, 0, 0)
        await writes.rebuild(store)
