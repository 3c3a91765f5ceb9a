import torch

from earmark.audio.frontends import FRONT_ENDS
from earmark.models import Classifier


def test_head_is_last_called_linear_layer():
    class HeadFirst(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.body = torch.nn.Linear(8, 2), torch.nn.Linear(16_000, 8)

        def forward(self, waveforms):
            return self.head(self.body(waveforms[:, 0]))

    classifier = Classifier(HeadFirst(), ["a", "b"], FRONT_ENDS["waveform"])
    assert classifier.head() is classifier.network.head
    assert classifier.compute_embeddings(torch.zeros(3, 1, 16_000)).shape == (3, 8)
    assert classifier.training
