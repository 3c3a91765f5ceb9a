from earmark.coverage import MAX_STORED_NAMES, CoverageGap


def test_gap_counts_every_item_and_stores_a_bounded_number_of_names():
    gap = CoverageGap.from_names("missing", (f"{index // 2}.wav" for index in range(3000)))
    assert gap.count == 3000
    assert gap.names == tuple(f"{index}.wav" for index in range(MAX_STORED_NAMES))
    assert gap.format_summary("file", "files") == "3,000 files: missing (0.wav, 1.wav, 2.wav, ...)"


def test_gap_summary_uses_the_singular_and_omits_absent_names():
    assert CoverageGap(reason="exempt", count=1).format_summary("label", "labels") == (
        "1 label: exempt"
    )
