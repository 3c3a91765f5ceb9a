from earmark.errors import format_unknown_name


def test_format_unknown_name_escapes_unicode_homoglyphs():
    message = format_unknown_name("label", "caf\xe9", ["tea", "cafe\u0301"])
    assert r"'caf\xe9'" in message
    assert r"'cafe\u0301'" in message
