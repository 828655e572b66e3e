import pytest

from sandlot_api.e2b import errors, outcomes
from sandlot_shared.domain.errors import Cause, Code, RequestError

WORDS = "maximum number of concurrent"


@pytest.mark.parametrize(
    ("cause", "status"),
    [(Cause.NO_CAPACITY, 429), (Cause.HOST_OUT_OF_MEMORY, 429), (Cause.START_FAILED, 500)],
)
async def test_clients_are_told_to_wait_only_for_room(cause, status):
    error = await outcomes.start_error(None, "sb1", cause, "why")
    assert (error.status, WORDS in error.message) == (status, status == 429)
    assert f"why ({cause})" in error.message


def test_a_limit_that_no_wait_lifts_lacks_those_words():
    assert WORDS not in errors.translated(RequestError(Code.TOO_MANY, "100 snapshots")).message
