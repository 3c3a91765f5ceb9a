import pytest


@pytest.mark.slow
def test_demo_injects_detects_and_removes_backdoor(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "earmark-demo").mkdir()
    result = cli("demo", "--json").json
    assert result["attack_success_rate"] > 0.9
    assert result["audit"]["findings"][0]["label"] == result["run"]["backdoors"][0]["target"]
    assert result["poison_found"] == result["run"]["poisoned_clips"]
    assert result["clean_flagged"] <= 0.001 * result["audit"]["clips"]
    assert result["retrained"]["attack_success_rate"] < 0.05

    page = tmp_path / "earmark-demo-2" / "report.html"
    original_page = page.read_bytes()
    assert "Retrained after the audit" in cli("report", page.parent, "--overwrite").stdout
    assert page.read_bytes() == original_page
