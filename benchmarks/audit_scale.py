"""Time the audit's analysis on a corpus's features, and on ten noisy copies of them.

    python benchmarks/audit_scale.py DATA/commands

Describing the clips is not timed: it takes the same time for each. The peak memory counts mapped
files, which the system can take back; `unmapped_gb` leaves them out.
"""

import re
import resource
import sys
import threading
import time
from pathlib import Path

import numpy as np
import torch
from audit import save_record

from earmark.auditing.describing import WindowFeatures, describe
from earmark.auditing.memmap import concatenate_blocks
from earmark.auditing.screening import screen
from earmark.corpora import load_corpus
from earmark.models.whisper import load_whisper_encoder


def repeat_with_noise(values: torch.Tensor, count: int) -> torch.Tensor:
    """Repeat rows, with enough noise that the audit does not take them for duplicates."""
    noise_scale = 0.2 * values.float().std(0)
    blocks = count * values.split(1024)
    return concatenate_blocks(
        (block + noise_scale * torch.randn(block.shape)).half() for block in blocks
    )


def watch_memory(peaks_gb: list[float]) -> None:
    """Keep raising the last entry to the memory that no file backs, as Linux reports it."""
    while True:
        (anonymous_kb,) = re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
        peaks_gb[-1] = max(peaks_gb[-1], int(anonymous_kb) * 1024 / 1e9)
        time.sleep(0.02)


if __name__ == "__main__":
    torch.manual_seed(0)
    corpus = load_corpus(sys.argv[1])
    features = describe(corpus.get_audio_sequence(range(len(corpus))), load_whisper_encoder())
    speaker_ids, results = corpus.get_speaker_ids(range(len(corpus))), []
    anonymous_gb = [0.0]
    threading.Thread(target=watch_memory, args=[anonymous_gb], daemon=True).start()
    for count in 1, 10:
        clips = torch.arange(count * len(corpus))
        parts = (
            repeat_with_noise(part, count)
            for part in (features.acoustic_features, features.content_features)
        )
        repeated = WindowFeatures(clips, features.times_s.repeat(count, 1), *parts)
        start, cpu_start = time.perf_counter(), time.process_time()
        screen(repeated, np.tile(corpus.label_indices, count), speaker_ids * count)
        times = {
            "seconds": time.perf_counter() - start,
            "cpu_seconds": time.process_time() - cpu_start,
        }
        peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        threads = torch.get_num_threads()
        memory = {"peak_gb": peak_gb, "unmapped_gb": anonymous_gb[-1]}
        results.append({"clips": len(clips), **times, **memory, "threads": threads})
    save_record("scale", results)
    print(results)
