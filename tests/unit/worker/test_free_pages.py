"""Reading free pages from saved memory, and the agent's answer that leads there."""

import random
import struct

import pytest

from sandlot_guest import protocol
from sandlot_shared.domain.errors import RequestError
from sandlot_worker.agent import unused
from sandlot_worker.microvm.host.extents import coalesced, outside
from sandlot_worker.microvm.layers.free_pages import free_pages

MIB, GIB, PAGE, FREE = 1024**2, 1024**3, 4096, -129


def answer(memory_end, sections, offsets=(48, 40, 52)):
    head = protocol.UNUSED_HEAD.pack(*offsets, FREE, memory_end, len(sections))
    return head + b"".join(protocol.NUMBER_PAIR.pack(*each) for each in sections.items())


@pytest.fixture
def find(tmp_path):
    """The file has one table, at 2 MiB. `pages` maps a page to its type, order and references."""

    def find_in(pages, size=128 * MIB, end=128 * MIB, sections=None, changed=None):
        with (tmp_path / "memory").open("w+b") as file:
            file.truncate(size)
            for page, (kind, order, references) in pages.items():
                file.seek(2 * MIB + page * 64 + 40)
                file.write(struct.pack("<qii", order, kind, references))
            file.flush()
            found = unused.decode(protocol.UNUSED, answer(end, sections or {0: 2 * MIB}))
            return list(free_pages(file.fileno(), found.page_descriptors, changed or [(0, size)]))

    return find_in


def test_only_marked_blocks_that_are_aligned_and_unreferenced_are_free(find):
    pages = {0: (-1, 0, 1), 1: (FREE, 0, 0), 1024: (FREE, 10, 0)}
    unaligned, referenced = {6: (FREE, 2, 0)}, {16: (FREE, 4, 0), 31: (0, 0, 1)}
    no_orders = {64: (FREE, -1, 0), 2048: (FREE, 11, 0)}
    assert find(pages | unaligned | referenced | no_orders) == [(PAGE, PAGE), (4 * MIB, 4 * MIB)]


def test_a_group_is_searched_if_its_pages_or_its_descriptors_have_changed(find):
    pages = {1024 * group: (FREE, 10, 0) for group in (1, 2, 3)}
    changed = [(2 * MIB + 3 * 1024 * 64, PAGE), (5 * MIB, PAGE)]
    assert find(pages, changed=changed) == [(4 * MIB, 4 * MIB), (12 * MIB, 4 * MIB)]


def test_memory_above_the_gap_is_found_only_where_the_sizes_confirm_the_gap(find):
    large = {"pages": {0: (FREE, 1, 0)}, "size": 4 * GIB, "sections": {4 * GIB: 2 * MIB}}
    assert find(**large, end=5 * GIB) == [(3 * GIB, 2 * PAGE)]
    assert find(**large, end=5 * GIB - 256 * MIB) == []


@pytest.mark.parametrize("table", [128 * MIB - 8, 2**64 - 1])
def test_a_table_beyond_the_memory_names_nothing(find, table):
    assert find({0: (FREE, 0, 0)}, sections={0: table}) == []


@pytest.mark.parametrize(
    ("kind", "payload"),
    [
        (protocol.DONE, b""),
        (protocol.UNUSED, b""),
        (protocol.UNUSED, answer(0, {}) + b"x"),
        (protocol.UNUSED, answer(0, {}, (64, 0, 0))),
        (protocol.UNUSED, answer(0, {}, (0, 2, 0))),
    ],
)
def test_a_malformed_answer_is_refused(kind, payload):
    with pytest.raises(RequestError, match="the sandbox's agent sent"):
        unused.decode(kind, payload)


def test_ranges_combine_as_sets_do():
    chance = random.Random(1)

    def members(ranges):
        return {at for start, length in ranges for at in range(start, start + length)}

    for _ in range(500):
        drawn = [
            sorted((chance.randrange(60), chance.randrange(1, 12)) for _ in range(n))
            for n in chance.choices(range(6), k=2)
        ]
        one, other = map(coalesced, drawn)
        assert members(one) == members(drawn[0])
        assert members(outside(one, other)) == members(one) - members(other)
