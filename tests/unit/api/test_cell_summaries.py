import pytest

from sandlot_api.sandbox_client.cells import SummaryFilter
from sandlot_shared.protocol.calls import Output

SUMMARY = b"[result]\n42\n"


def filtered(data, size, summary):
    """What is released while the cell runs, and at its end. Each piece must be at its offset."""
    each = SummaryFilter("stdout")
    early = [
        output
        for offset in range(0, len(data), size)
        for output in each.add(Output("stdout", offset, data[offset : offset + size]))
    ]
    late = list(each.finish(summary))
    assert all(e.data and data[e.offset :].startswith(e.data) for e in early + late)
    return b"".join(e.data for e in early), b"".join(e.data for e in late)


@pytest.mark.parametrize("size", [1, 2, 5, 1000])
def test_only_the_summary_is_taken_out_however_the_output_is_split(size):
    assert filtered(b"[1, 2]\n[re\n" + SUMMARY, size, SUMMARY) == (b"[1, 2]\n[re\n", b"")
    assert filtered(SUMMARY + b"x" + SUMMARY + b"late", size, SUMMARY) == (b"", SUMMARY + b"xlate")
    assert filtered(b"a" + SUMMARY, size, b"") == (b"a", SUMMARY)
    assert filtered(b"a[res", size, SUMMARY) == (b"a", b"[res")


def test_a_printed_heading_holds_back_a_bounded_amount():
    early, late = filtered(SUMMARY + bytes(200_000), 10_000, b"")
    assert (early, late) == (SUMMARY + bytes(200_000), b"")
