"""Export of a classifier as one ONNX file, from waveforms to logits."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.audio.frontends import FrontEndSpec, LogMel
from earmark.audio.spectra import get_hann_window
from earmark.errors import EarmarkError
from earmark.models.classifier import Classifier
from earmark.models.external import make_test_inputs, wrap_errors
from earmark.models.formats.onnx_file import METADATA_KEY
from earmark.models.loading import ModelMetadata, load_model
from earmark.progress import log_info

OPSET = 18

_LOGIT_TOLERANCE = 0.01  # of the largest logit, or of 1 if that is larger
_MAX_KERNEL_SIZE = 1024  # The kernels' size and cost grow with its square.


class ExportedModel(ModelMetadata):
    """An ONNX file that was written.

    Attributes:
        out: The file.
        largest_difference: Between its logits and torch's, on silence and noise.
    """

    out: Path
    largest_difference: float


class ConvolvedLogMel(LogMel):
    """Computes the STFT as a convolution, which ONNX Runtime runs far faster than its own DFT."""

    kernels: Tensor

    def __init__(self, front_end: FrontEndSpec) -> None:
        n_fft = front_end.n_fft
        super().__init__(front_end.sample_rate, n_fft, front_end.hop, front_end.bands)
        basis = torch.fft.rfft(get_hann_window(n_fft, n_fft, self.filters.device).double().diag()).T
        self.register_buffer("kernels", torch.cat([basis.real, basis.imag])[:, None].float())

    def compute_power_spectrogram(self, waveforms: Tensor) -> Tensor:
        padded = F.pad(waveforms[:, None], (self.n_fft // 2, self.n_fft - self.n_fft // 2))
        real, imaginary = F.conv1d(padded, self.kernels, stride=self.hop).chunk(2, 1)
        return (real * real + imaginary * imaginary).mT


def convert_to_onnx(classifier: Classifier, metadata: ModelMetadata) -> tuple[bytes, float]:
    """Convert a classifier on the CPU, and check that ONNX Runtime reproduces torch's logits.

    Returns:
        The file's content, and the largest difference between their logits on test inputs.
    """
    if not all(map(find_spec, ("onnx", "onnxscript"))):
        raise EarmarkError("Exporting needs two more packages: pip install onnx onnxscript")
    waveforms = make_test_inputs(classifier)
    with torch.no_grad():
        expected = classifier.eval()(waveforms).nan_to_num()  # also fills caches before tracing
    with wrap_errors("torch cannot export the model to ONNX"), _suppress_exporter_output():
        program = torch.onnx.export(
            _optimize_feature_extractor(classifier),
            (waveforms[:2],),
            input_names=["waveforms"],
            output_names=["logits"],
            dynamic_shapes=({0: torch.export.Dim("clips")},),
            opset_version=OPSET,
            verbose=False,
        )
        from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

        assert program is not None
        ClearMetadataAndDocStringPass()(program.model)  # tracebacks, with the user's paths
        program.model.metadata_props[METADATA_KEY] = metadata.model_dump_json()
        content = program.model_proto.SerializeToString()

    with TemporaryDirectory() as directory:
        (file := Path(directory) / "exported.onnx").write_bytes(content)
        exported = load_model(file).classifier
    difference = float((exported(waveforms).nan_to_num() - expected).abs().max())
    if difference > _LOGIT_TOLERANCE * max(1, float(expected.abs().max())):
        raise EarmarkError(
            f"The exported model's logits differ from torch's by up to {difference:.3g}, so it was "
            "not written. The model may be random even in evaluation mode."
        )
    if batch_size := exported.network.batch_size:
        log_info(
            f"The file takes exactly {batch_size} clips at a time, because the model's code fixes "
            "that number. Write x.shape[0] where it has len(x) to allow any."
        )
    return content, difference


def _optimize_feature_extractor(classifier: Classifier) -> Classifier:
    """Return a classifier with the same network, and the front end that runs fastest as ONNX."""
    front_end = classifier.front_end
    if type(classifier.feature_extractor) is not LogMel or front_end.n_fft > _MAX_KERNEL_SIZE:
        return classifier
    optimized = Classifier(classifier.network, classifier.labels, front_end, classifier.window_s)
    optimized.feature_extractor = ConvolvedLogMel(front_end)
    return optimized.eval()


@contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    """Suppress the exporter's logs, warnings and standard error."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)
