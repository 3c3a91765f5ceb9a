"""Every mono signal that a trainer could take for a clip: its channels and second microphone."""

from earmark.audio.decoding import Audio
from earmark.corpora import Corpus
from earmark.corpora.listing import SkipKind
from earmark.corpora.store import open_store

SECOND_MICROPHONE = "mic2"


class ClipSignals:
    """Reads the signals of a corpus's clips. Signal 0 is the one that Earmark trains on.

    Attributes:
        corpus: The corpus.
        second_microphone_paths: The skipped files that are read as signals of a clip.
    """

    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus
        clip_paths = {clip.path for clip in corpus.clips}
        paths_by_clip = {
            clip_path: item.path
            for item in corpus.skipped
            if item.kind is SkipKind.SECOND_MICROPHONE
            and (clip_path := item.path.replace("_mic2.", "_mic1.")) in clip_paths
        }
        self._store_indices: dict[str, int] = {}
        if paths_by_clip:
            self._store = open_store([corpus.root / path for path in paths_by_clip.values()])
            self._store_indices = {
                clip_path: index
                for index, clip_path in enumerate(paths_by_clip)
                if index not in self._store.failures
            }
        self.second_microphone_paths = {paths_by_clip[path] for path in self._store_indices}

    def read_signals(self, clip_index: int) -> list[Audio]:
        """Return the clip's distinct channel signals, then those of its second microphone."""
        clip, signals = self.corpus.clips[clip_index], self.corpus.read_channel_signals(clip_index)
        if (store_index := self._store_indices.get(clip.path)) is not None:
            signals += self._store.read_clip_signals(store_index, clip)
        return signals

    def has_second_microphone(self, clip_index: int) -> bool:
        return self.corpus.clips[clip_index].path in self._store_indices

    def get_channel_name(self, clip_index: int, signal_index: int) -> str | None:
        """Return a channel number from 0, `mix` or `mic2`; None for a file with one signal."""
        corpus = self.corpus
        if signal_index >= corpus.channel_signal_counts[clip_index]:
            return SECOND_MICROPHONE
        clip = corpus.clips[clip_index]
        file_index = corpus.file_indices[clip.path]
        if (layout := corpus.store.channel_layouts.get(file_index)) is None:
            return None
        # `read_channel_signals` moves the clip's own signal to the front of the stored order.
        first = corpus.store.get_signal_index(file_index, clip.channel)
        stored_index = signal_index - (signal_index <= first) if signal_index else first
        if stored_index not in layout.channel_signals:
            return "mix"
        return str(layout.channel_signals.index(stored_index))
