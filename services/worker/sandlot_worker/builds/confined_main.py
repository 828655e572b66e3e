"""The first code of a confined process: imports a function, enters the jail, and calls it.

The import comes first, because Sandlot and its Python may be in folders that only root can read.
"""

import ctypes
import json
import os
import pkgutil
import resource
import signal
import sys

from sandlot_worker.microvm.vmm import jailer

_PR_SET_PDEATHSIG = 1
_MEMORY_BYTES = 2 * 1024**3


def main() -> None:
    plan, name, arguments = json.loads(sys.argv[1])
    function = pkgutil.resolve_name(name)
    # A later import would work only where Python is under /usr, so let it fail everywhere.
    sys.path.clear()
    jailer.enter(plan)
    # Unlike a VM, this process is of no use to the next worker. A change of uid clears the setting.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    os.umask(0o022)
    os.chdir(os.environ["HOME"])
    function(*arguments)


if __name__ == "__main__":
    main()
