import pytest
from engine.generated import compare

from torchweld.engine.api import summarize


@pytest.mark.parametrize("first", range(0, 8, 4))
def test_generated_programs_equal_eager(first):
    summaries = [summarize(compare(number, "eager")) for number in range(first, first + 4)]
    assert any(summary.eager_calls < summary.calls for summary in summaries)
