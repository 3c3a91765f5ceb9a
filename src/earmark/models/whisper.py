"""The encoder of Whisper-tiny (Radford et al., 2023), frozen, for clips of a few seconds.

It is reimplemented because the published model pads every clip to thirty seconds.
"""

from functools import cache

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from earmark.audio.frontends import LogMel
from earmark.cache import compute_content_key
from earmark.errors import EarmarkError

REPOSITORY = "openai/whisper-tiny"
REVISION = "169d4a4341b33bc18d8881c4b69c2e104e1cc0af"
SAMPLE_RATE = 16_000
FRAME_SAMPLES = 320
WIDTH = 384

_WEIGHTS = "model.safetensors"
_PREFIX = "model.encoder."
_BANDS, _HEADS, _LAYERS, _POSITIONS = 80, 6, 4, 1500


class WhisperUnavailableError(EarmarkError):
    """The weights are not on this machine, and could not be downloaded."""


class WhisperEncoder(nn.Module):
    """Two convolutions and four transformer layers, under the published weights' names."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(_BANDS, WIDTH, 3, padding=1)
        self.conv2 = nn.Conv1d(WIDTH, WIDTH, 3, stride=2, padding=1)
        self.embed_positions = nn.Embedding(_POSITIONS, WIDTH)
        self.layers = nn.Sequential(*(_EncoderLayer() for _ in range(_LAYERS)))
        self.layer_norm = nn.LayerNorm(WIDTH)
        self.log_mel = LogMel(SAMPLE_RATE, 400, FRAME_SAMPLES // 2, _BANDS)

    def forward(self, waveforms: Tensor) -> Tensor:
        """Map `(clips, samples)` at 16 kHz to `(clips, frames, WIDTH)`, a frame each 20 ms."""
        with torch.autocast(waveforms.device.type, enabled=False):
            features = self.log_mel(waveforms)[..., :-1] / 40 + 1
        return self.encode(features)

    def compute_cache_key(self) -> str:
        """Return a hash of `REVISION` and of the weights that are loaded."""
        weights = (tensor.cpu().numpy().tobytes() for tensor in self.state_dict().values())
        return compute_content_key(REPOSITORY, REVISION, *weights)

    def encode(self, features: Tensor) -> Tensor:
        """Map Whisper's scaled log-mel `(clips, 80, frames)` to `(clips, frames / 2, WIDTH)`."""
        hidden = F.gelu(self.conv2(F.gelu(self.conv1(features)))).mT
        hidden = hidden + self.embed_positions.weight[: hidden.shape[1]]
        return self.layer_norm(self.layers(hidden))


class _EncoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        names = ("q_proj", "k_proj", "v_proj", "out_proj")
        self.self_attn = nn.ModuleDict({n: nn.Linear(WIDTH, WIDTH, n != "k_proj") for n in names})
        self.self_attn_layer_norm = nn.LayerNorm(WIDTH)
        self.fc1 = nn.Linear(WIDTH, 4 * WIDTH)
        self.fc2 = nn.Linear(4 * WIDTH, WIDTH)
        self.final_layer_norm = nn.LayerNorm(WIDTH)

    def forward(self, hidden: Tensor) -> Tensor:
        *projections, output_projection = self.self_attn.values()
        normalized = self.self_attn_layer_norm(hidden)
        heads = (p(normalized).unflatten(2, (_HEADS, -1)).transpose(1, 2) for p in projections)
        hidden = hidden + output_projection(
            F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        )
        return hidden + self.fc2(F.gelu(self.fc1(self.final_layer_norm(hidden))))


@cache
def load_whisper_encoder() -> WhisperEncoder:
    """Return the encoder at `REVISION`, downloading it (151 MB) unless it is cached.

    Raises:
        WhisperUnavailableError: The weights cannot be downloaded or read.
    """
    from huggingface_hub import hf_hub_download

    try:  # a cached commit hash is returned without a request
        path = hf_hub_download(REPOSITORY, _WEIGHTS, revision=REVISION)
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise WhisperUnavailableError(
            f"{REPOSITORY} could not be downloaded ({type(error).__name__})."
        ) from None
    with torch.random.fork_rng(devices=[]):  # initialization must not advance the caller's RNG
        encoder = WhisperEncoder()
    try:
        with safe_open(path, "pt") as file:
            encoder.load_state_dict({n: file.get_tensor(_PREFIX + n) for n in encoder.state_dict()})
    except (OSError, SafetensorError, RuntimeError):
        raise WhisperUnavailableError(
            f"{path} is damaged; delete it to download it again."
        ) from None
    return encoder.eval().requires_grad_(False)
