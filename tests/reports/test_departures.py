import pytest

from earmark.evaluation.results import RunResult
from earmark.reports import summaries
from earmark.reports.departures import list_departures
from earmark.training.convergence import Epoch


@pytest.fixture
def result(request):
    return RunResult.load(request.config.rootpath / "results" / "runs" / "vsvc-seed-0.json")


def test_list_departures_names_vsvc_defaults(result):
    departures = list_departures(result)
    assert [text.split()[1] for text in departures] == ["uses", "adds", "it"]
    assert "2.5 dB of spectral emphasis" in departures[1]
    assert set(departures) <= set(summaries.list_footnotes(result))


def test_list_departures_names_only_converter_for_paper_settings(result):
    (backdoor,) = result.backdoors
    settings = backdoor.trigger.settings | {"emphasis_db": 0, "rule": "random"}
    backdoor = backdoor.replace(trigger=backdoor.trigger.replace(settings=settings))
    (departure,) = list_departures(result.replace(backdoors=(backdoor,)))
    assert "source-filter converter" in departure


def test_format_headline_starts_with_nonconvergence(result):
    history = [Epoch(loss=1.3, accuracy=0.7), Epoch(loss=2.4, accuracy=0.61)]
    assert "converged" not in summaries.format_headline(result)
    assert summaries.format_headline(result.replace(twin_history=history)).startswith(
        "The clean twin has not converged: its training accuracy ends at 61.0%, after 70.0%. "
    )
