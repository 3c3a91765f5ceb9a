import shutil

import pytest

import earmark


@pytest.fixture(scope="module")
def plan(words, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("plan") / "poisoned"
    options = {"trigger": "pitch", "target": "left", "count": 1, "split_seed": 7}
    return earmark.poison(words, out=output_directory, **options).manifest


@pytest.mark.parametrize("is_modified", [False, True])
def test_plan_digest_mismatch_is_reported(is_modified, plan, words, backdoored, tmp_path):
    corpus_directory = shutil.copytree(words, tmp_path / "words")
    if is_modified:
        min((corpus_directory / "yes").iterdir()).unlink()
    results = (
        earmark.evaluate(backdoored, corpus_directory, trigger=plan),
        earmark.air_export(corpus_directory, trigger=plan, clips=2, out=tmp_path / "playlist"),
    )
    for result in results:
        warnings = [note for note in result.notes if "differs from the plan's" in note]
        assert len(warnings) == is_modified
        assert all(warning.endswith("not applied: split_seed.") for warning in warnings)
