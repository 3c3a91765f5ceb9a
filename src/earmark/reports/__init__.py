"""Records to terminal text and web pages. Nothing is measured here."""
