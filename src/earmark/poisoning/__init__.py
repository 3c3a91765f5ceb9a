"""Data poisoning: clip selection, trigger injection, relabeling and stored plans."""
