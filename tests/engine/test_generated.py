import pytest
from engine.generated import compare

from torchweld.engine.api import summarize


@pytest.mark.parametrize("first", range(0, 8, 4))
def test_generated_programs_equal_eager(first):
    summaries = [summarize(compare(number, "eager")) for number in range(first, first + 4)]
    assert any(summary.eager_calls < summary.calls for summary in summaries)


@pytest.mark.parametrize("options", [{"train": True}, {"without": ["assume"]}], ids=["training", "without assume"])
def test_generated_programs_equal_eager_in_other_ways(options):
    summaries = [summarize(compare(number, "eager", **options)) for number in range(3)]
    assert any(summary.eager_calls < summary.calls for summary in summaries)
