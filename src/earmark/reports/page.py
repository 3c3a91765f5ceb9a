"""Rendering of self-contained HTML reports, with autoescaping."""

from typing import Any

import jinja2

from earmark.reports import media, summaries

REPORT_FILENAME = "report.html"

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("earmark.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(
    percent=summaries.format_percent,
    interval=summaries.format_interval,
    thousands="{:,}".format,
    select_excerpt=media.select_excerpt,
    audio_uri=media.encode_audio_uri,
    spectrogram_uri=media.encode_spectrogram_uri,
)
_TEMPLATES.globals["words"] = summaries


def render_template(template: str, **context: Any) -> str:
    """Render `template`. `base.html` has the layout and styles, `parts.html` the macros."""
    return _TEMPLATES.get_template(template).render(**context)
