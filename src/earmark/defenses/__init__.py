"""The defense interfaces and registry. No defense has access to the attack's ground truth."""

from earmark.defenses.base import Defense
from earmark.defenses.detectors import Detector, DetectorOutput
from earmark.defenses.filters import Filter, FilterOutput, SuspectDataset
from earmark.defenses.input_checks import InputCheck
from earmark.defenses.repairs import MeasureCallback, Repair, TrustedDataset
from earmark.registry import Registry

__all__ = [
    "DEFENSES",
    "Defense",
    "Detector",
    "DetectorOutput",
    "Filter",
    "FilterOutput",
    "InputCheck",
    "MeasureCallback",
    "Repair",
    "SuspectDataset",
    "TrustedDataset",
]

DEFENSES = Registry[Defense](
    "defense",
    {
        "audit": "earmark.auditing.filter:AuditFilter",
        "scan": "earmark.scanning.scanner:Scan",
        "spectral-signatures": "earmark.defenses.spectral_signatures:SpectralSignatures",
        "spectre": "earmark.defenses.spectre:SPECTRE",
        "activation-clustering": "earmark.defenses.activation_clustering:ActivationClustering",
        "neural-cleanse": "earmark.defenses.neural_cleanse:NeuralCleanse",
        "mm-bd": "earmark.defenses.mm_bd:MMBD",
        "strip": "earmark.defenses.strip:STRIP",
        "repair": "earmark.unlearning.distillation:Unlearning",
        "fine-tuning": "earmark.defenses.fine_tuning:FineTuning",
        "pruning": "earmark.defenses.pruning:Pruning",
        "fine-pruning": "earmark.defenses.pruning:FinePruning",
        "anp": "earmark.defenses.anp:ANP",
        "ft-sam": "earmark.defenses.ft_sam:FTSAM",
        "gn-ft": "earmark.defenses.ft_sam:GNFT",
        "low-pass": "earmark.defenses.removal:LowPass",
        "high-pass": "earmark.defenses.removal:HighPass",
        "denoising": "earmark.defenses.removal:Denoising",
        "pitch-only": "earmark.defenses.removal:PitchOnly",
    },
)
