"""An evaluation's run, as a user starts it."""


def test_a_batch_starts_from_a_template_with_a_dataset_and_is_removed_by_its_label(cli, name):
    cli.text("volume", "create", name, "--size-mib", "64")
    model = cli.text("create", "-v", f"{name}:/data").strip()
    cli.text("exec", model, "sh", "-c", "echo rows > /data/set")
    cli.text("rm", model)
    model = cli.text("create").strip()
    cli.text("exec", model, "sh", "-c", "echo tools > note")
    assert cli("template", "build", name, "--sandbox", model).returncode == 0
    cli.text("rm", model)

    batch = (
        "create",
        "--count",
        "2",
        "--template",
        name,
        "-m",
        f"run={name}",
        "-e",
        "WORD=grüß 'dich'",
    )
    assert "one writer" in cli.error(*batch, "-v", f"{name}:/data")
    boxes = cli.text(*batch, "-v", f"{name}:/data:ro").split()
    seen = [
        cli.text("exec", each, "sh", "-c", 'cat note /data/set; echo "$WORD"') for each in boxes
    ]
    assert seen == ["tools\nrows\ngrüß 'dich'\n"] * 2
    assert "create requested by a batch" in cli.text("events", boxes[0])
    assert sorted(cli.text("rm", "-m", f"run={name}").split()) == sorted(boxes)
    cli.text("template", "rm", name)
