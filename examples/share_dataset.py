"""Stores a dataset once, in a volume, and reads it in sandboxes of two templates."""

from contextlib import ExitStack

from sandlot import Client, MountVolume, Sandbox

PRICES = "tea,4\ncoffee,7\ncocoa,5\n"
SUM_PRICES = "awk -F, '{ sum += $2 } END { print sum }' \"$1\"\n"
COMMANDS = {"base": "wc -l < /data/prices.csv", "accountant": "sh sum-prices /data/prices.csv"}

client = Client()
with ExitStack() as cleanup:
    with Sandbox.create() as box:
        box.files.write("sum-prices", SUM_PRICES)
        client.templates.build("accountant", sandbox_id=box.id)
    cleanup.callback(client.templates.delete, "accountant")

    client.volumes.create("prices", size_mib=64)
    cleanup.callback(client.volumes.delete, "prices")
    # Leaving the block deletes the writer, which commits what it wrote.
    with Sandbox.create(volumes=[MountVolume("prices", "/data")]) as writer:
        writer.files.write("/data/prices.csv", PRICES)

    dataset = MountVolume("prices", "/data", read_only=True)
    readers = {
        template: cleanup.enter_context(Sandbox.create(template, volumes=[dataset]))
        for template in COMMANDS
    }
    for template, reader in readers.items():
        print(f"{template}: {reader.run(COMMANDS[template], check=True).stdout.strip()}")
