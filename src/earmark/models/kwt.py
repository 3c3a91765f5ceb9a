"""The Keyword Transformer (Berg et al., 2021), as the papers' authors configure it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earmark.models.network import Network, OptimizerConfig

_WIDTH = 64


class KWT(Network):
    """Twelve pre-norm blocks with one attention head, over frames and a class token.

    The paper gives Adam at 0.01, which does not train; its authors' configuration uses SGD.
    """

    fast = OptimizerConfig("adamw", 2e-3, 30)

    def __init__(self, classes: int, channels: int, frames: int) -> None:
        super().__init__(classes, channels, frames)
        self.embed = nn.Linear(channels, _WIDTH)
        self.token = nn.Parameter(torch.randn(1, 1, _WIDTH))
        self.positions = nn.Parameter(torch.randn(1, frames + 1, _WIDTH))
        self.blocks = nn.Sequential(nn.Dropout(0.1), *(_TransformerBlock() for _ in range(12)))
        self.norm = nn.LayerNorm(_WIDTH)
        self.head = nn.Linear(_WIDTH, classes)

    def forward(self, features: Tensor) -> Tensor:
        frames = self.embed(features.mT)
        tokens = torch.cat([self.token.expand(frames.shape[0], -1, -1), frames], dim=1)
        return self.head(self.norm(self.blocks(tokens + self.positions)[:, 0]))


class _TransformerBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH, bias=False))
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 256), nn.GELU(), nn.Linear(256, _WIDTH)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        qkv = self.qkv(tokens)[:, None]
        with torch.autocast("cpu", enabled=False):  # CPU attention is far slower in bfloat16
            queries, keys, values = (qkv.float() if qkv.is_cpu else qkv).chunk(3, dim=-1)
            tokens = tokens + F.scaled_dot_product_attention(queries, keys, values)[:, 0]
        return tokens + self.mlp(tokens)
