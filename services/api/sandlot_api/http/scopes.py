"""The scope that a route needs. A route declares it as `opt=READ`, `opt=USE` or `opt=MANAGE`."""

from collections.abc import Mapping
from typing import Any

from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol.wire import KeyScope
from sandlot_shared.store.config.tenants import Admission

OPTION = "key_scope"
READ = {OPTION: "read"}
USE = {OPTION: "use"}
MANAGE = {OPTION: "manage"}


def needed_by(route_options: Mapping[str, Any]) -> KeyScope:
    """A route that declares no scope gets the strictest."""
    needed: KeyScope = route_options.get(OPTION, "manage")
    return needed


def require(admission: Admission, needed: KeyScope) -> None:
    if not admission.allows(needed):
        why = f"this needs a key with the scope {needed}, and this key has"
        raise RequestError(Code.PERMISSION_DENIED, f"{why} {' and '.join(admission.scopes)}")
