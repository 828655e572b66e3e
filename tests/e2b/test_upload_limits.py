"""Small bodies that stand for huge ones, and honest ones that look much the same."""

import gzip

import httpx

from tests.e2b.test_wire import box as box
from tests.e2b.test_wire import refused
from tests.unit.archives.samples import END, MIB, gzipped_zeros, header


def test_a_gzipped_file_may_fill_the_disk_and_no_more(http, box, api):
    headers = {"X-Access-Token": box["envdAccessToken"], "Content-Encoding": "gzip"}
    stat = f"/v1/sandboxes/{box['sandboxID']}/files/stat?path=zeros"
    assert http.post("/files?path=zeros", content=gzipped_zeros(32), headers=headers).is_success
    bomb = gzipped_zeros(10 * 1024)
    refused(http.post("/files?path=zeros", content=bomb, headers=headers), 413, "4096 MiB")
    assert api.get(stat).json()["size_bytes"] == 32 * MIB

    form = httpx.Request("POST", "http://a", files={"ignored": ("a", bytes(2 * MIB))})
    typed = headers | {"Content-Type": form.headers["Content-Type"]}
    unused = gzip.compress(form.read())
    refused(http.post("/files", content=unused, headers=typed), 413, "besides its files")


def test_a_context_that_passes_a_limit_is_refused_at_its_upload(http):
    link = http.get("/templates/any/files/limits").json()["url"]
    one_file = gzip.compress(header("zeros", size=10 * 1024 * MIB)) + gzipped_zeros(10 * 1024)
    refused(http.put(link, content=one_file), 413, "MiB")
    after_its_end = gzip.compress(header("empty") + END) + gzipped_zeros(10 * 1024)
    refused(http.put(link, content=after_its_end), 413, "MiB")
    million = gzip.compress(header("empty") * 10_000) * 100 + gzip.compress(END)
    refused(http.put(link, content=million), 413, "more than 200000 entries")
    refused(http.put(link, content=gzip.compress(header("empty") + END)[:-4]), 400, "gzip")
    assert not http.get("/templates/any/files/limits").json()["present"]

    honest = gzip.compress(header("zeros", size=64 * MIB)) + gzipped_zeros(64) + gzip.compress(END)
    assert http.put(link, content=honest).is_success
