"""Serves a page from a sandbox, and fetches it through a link to its private port."""

import subprocess

from sandlot import Sandbox

with Sandbox.create() as box:
    box.files.write("site/index.html", "<h1>Hello from a sandbox</h1>\n")
    with box.stream("python3 -u -m http.server 8000 --bind 127.0.0.1 2> log", cwd="site") as server:
        next(iter(server))  # It prints a line once it listens, and runs on without us.

    url = box.link(8000, ttl_s=600).url
    print(url, flush=True)
    # Like a browser, and unlike Python, curl knows that every name under `localhost` is loopback.
    subprocess.run(["curl", "--silent", "--fail", "--noproxy", ".localhost", url], check=True)
