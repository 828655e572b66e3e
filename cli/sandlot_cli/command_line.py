"""Finds where our options end and the user's command begins."""

from cyclopts import App


def mark_command(app: App, tokens: list[str], own_words: int) -> list[str]:
    """Inserts the `--` that was left out, so that `exec box ls -h` asks `ls` for help, not us."""
    with_value = {
        name
        for argument in app.assemble_argument_collection()
        # Cyclopts parses an optional boolean as a flag, but does not report it as one.
        if not (argument.is_flag() or argument.hint == bool | None)
        for name in argument.names
    }
    index = 0
    while index < len(tokens) and (token := tokens[index]) != "--":
        if token.startswith("-"):
            index += 2 if _takes_next(token, with_value) else 1
        elif own_words:
            own_words -= 1
            index += 1
        else:
            return [*tokens[:index], "--", *tokens[index:]]
    return tokens


def _takes_next(option: str, with_value: set[str]) -> bool:
    if option.startswith("--"):
        return option in with_value
    # In a group of short options such as -ie, the first that takes a value uses the rest of the
    # group as that value. Only if it is last does it take the next word.
    for position, letter in enumerate(option[1:], start=2):
        if f"-{letter}" in with_value:
            return position == len(option)
    return False
