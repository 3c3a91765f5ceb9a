"""Over-the-air tests in a real room: playlists and scoring."""
