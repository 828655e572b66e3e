"""Where the object store is. The launcher checks the setting with this too."""

import re
from pathlib import Path

from sandlot_shared.runtime.settings import SettingsError

_S3_URL = re.compile(
    r"s3://[A-Za-z0-9][A-Za-z0-9._-]*(/[\w=-][\w.=-]*)*/?(\?region=[a-z0-9-]+)?", re.ASCII
)


def store_location(store_url: str | None, data_dir: str) -> Path | str:
    """A folder, or the URL of a bucket and a prefix."""
    if store_url is None:
        return Path(data_dir, "snapshots").absolute()
    if "://" not in store_url:
        return Path(store_url).absolute()
    if not _S3_URL.fullmatch(store_url):
        # Do not print the URL, which may hold a password.
        raise SettingsError("SANDLOT_STORE_URL must be a folder or s3://bucket/prefix")
    return store_url
