import pytest
import torch

from earmark.auditing import clustering
from earmark.auditing.clustering import ClassSubspace


@pytest.mark.parametrize("label", [None, 1])
@pytest.mark.parametrize("max_gram_size", [0, 3, 256])
def test_subspace_excludes_same_speaker_members_from_scores(label, max_gram_size, monkeypatch):
    monkeypatch.setattr(clustering, "_MAX_GRAM_SIZE", max_gram_size)
    monkeypatch.setattr(clustering, "BLOCK_SIZE", 7)
    torch.manual_seed(0)
    points, label_indices, speaker_ids = (
        torch.randn(90, 12) + 1,
        torch.arange(90) % 3,
        torch.randint(20, (90,)),
    )
    subspace = ClassSubspace.from_points(
        label, points, label_indices, speaker_ids, torch.arange(90) != 4
    )
    projected, members = subspace.project_points(), torch.rand(len(subspace.indices), 2) < 0.4
    assert (subspace.source is points) == (label is None)
    torch.testing.assert_close(
        projected @ subspace.basis, torch.zeros(len(projected), subspace.basis.shape[1])
    )

    weights, is_same_speaker = (
        members.float(),
        subspace.speaker_ids[:, None] == subspace.speaker_ids,
    )
    torch.testing.assert_close(subspace._sum_points(weights), projected.T @ weights)
    torch.testing.assert_close(
        subspace._compute_same_speaker_terms(weights),
        (projected @ projected.T * is_same_speaker) @ weights,
    )
