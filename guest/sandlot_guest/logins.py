"""Brings variables into login sessions.

/etc/profile resets PATH in most images, and sshd, su and cron start with an empty environment.
"""

import os

from sandlot_guest import system_files

# Holds a PATH that a call or a create has set, for the login shells among a command's processes.
PATH_VARIABLE = b"SANDLOT_LOGIN_PATH"

# They come first, so that the image's own scripts can still add to PATH. The first to set a
# variable wins.
_TEMPLATE_SCRIPT = b"/etc/profile.d/00-sandlot.sh"
_TRUST_SCRIPT = b"/etc/profile.d/01-sandlot-trust.sh"
_HEADING = b"# Sandlot writes this file, and will replace any change.\n"


def set_template_variables(variables: list[bytes]) -> None:
    values = _by_name(variables)
    path = b"PATH=%b\n" % _quoted(values.pop(b"PATH")) if b"PATH" in values else b""
    path += b'export PATH="${%b:-$PATH}"\n' % PATH_VARIABLE
    system_files.edit(_TEMPLATE_SCRIPT, lambda _: _HEADING + path + _exports(values))


def set_trust_variables(variables: list[bytes]) -> None:
    """These also go to PAM, which serves sessions with no login shell, such as `ssh HOST CMD`."""
    values = _by_name(variables)
    system_files.edit(_TRUST_SCRIPT, lambda _: _HEADING + _exports(values))

    def with_missing(text: bytes) -> bytes:
        present = _by_name([line.strip().removeprefix(b"export ") for line in text.splitlines()])
        added = b"".join(b"%b=%b\n" % pair for pair in values.items() if pair[0] not in present)
        return system_files.appended(text, added)

    if os.path.isdir(b"/etc/pam.d"):
        system_files.edit(b"/etc/environment", with_missing)


def _by_name(variables: list[bytes]) -> dict[bytes, bytes]:
    """Leaves out names that a shell cannot have, such as `a.b`."""
    pairs = (variable.partition(b"=") for variable in variables)
    return {
        name: value for name, _, value in pairs if name.isascii() and name.decode().isidentifier()
    }


def _exports(values: dict[bytes, bytes]) -> bytes:
    line = b'[ -n "${%b+set}" ] || export %b=%b\n'
    return b"".join(line % (name, name, _quoted(value)) for name, value in values.items())


def _quoted(value: bytes) -> bytes:
    return b"'" + value.replace(b"'", b"'\\''") + b"'"
