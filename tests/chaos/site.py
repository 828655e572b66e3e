"""What the regions of one run share: the bridge's hosts, their clocks and an S3 server."""

import itertools
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.chaos.bucket_proxy import BucketProxy
from tests.chaos.clocks import Clocks
from tests.chaos.hosts import BRIDGE_ADDRESS, Daemon, Host, bridged
from tests.s3_fixtures import S3Server


class Site:
    def __init__(self, folder, cleanup):
        self.folder, self.cleanup = folder, cleanup
        self.hosts = []
        self.bucket_proxy = BucketProxy()
        self._numbers = itertools.count(10)
        (clocks := self.scratch_folder()).chmod(0o755)
        self.clocks = Clocks(clocks)
        self.s3 = S3Server(self.scratch_folder(), BRIDGE_ADDRESS)
        cleanup.callback(self.s3.close)
        self.s3.start()
        self._endpoint = cleanup.enter_context(self.bucket_proxy.serving(self.s3.endpoint))

    def host(self, name):
        self.hosts.append(host := Host(name, next(self._numbers)))
        self.cleanup.callback(host.close)
        return host

    def daemon(self, host, program):
        """It is not started yet."""
        daemon = Daemon(host, program, self.folder / f"{program.name}@{host.name}.log")
        self.cleanup.callback(daemon.stop)
        return daemon

    def new_bucket(self):
        endpoints = dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), self._endpoint)
        return self.s3.new_bucket() | endpoints

    def scratch_folder(self):
        return Path(self.cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))


@contextmanager
def open_site(folder):
    """`folder` keeps the logs."""
    with bridged(), ExitStack() as cleanup:
        yield Site(folder, cleanup)
