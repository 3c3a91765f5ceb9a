"""Model formats that Earmark does not read: their names, and how to convert each to ONNX."""

import pickle
import zipfile
from contextlib import suppress
from pathlib import Path

_PICKLE_SUFFIXES = (".pt", ".pth", ".pt2", ".ptl", ".ckpt", ".jit", ".pkl", ".pickle", ".joblib")
_PICKLE_HEADERS = tuple(pickle.PROTO + bytes([protocol]) for protocol in range(2, 6))
_SAVED_MODEL_FILENAME = "saved_model.pb"

_WARNING = "Loading one can run any code, so Earmark does not."
_EXPORT = "earmark.export(net, 'model.onnx', labels=[...])"
_HINT = "Otherwise, ask its author for an ONNX file."
_TF2ONNX = (
    "In an environment with TensorFlow and tf2onnx, convert it with: "
    "python -m tf2onnx.convert {} --output model.onnx"
)

CHECKPOINT = (
    f"a PyTorch checkpoint, which is a pickle. {_WARNING} If it holds a state_dict, build the "
    "network in Python, call net.load_state_dict(torch.load(path, weights_only=True)), then "
    f"{_EXPORT}. If it holds a whole module and you trust it, get net from "
    f"torch.load(path, weights_only=False). {_HINT}"
)
LEGACY_CHECKPOINT = (
    f"a plain pickle, such as a PyTorch checkpoint in the legacy (non-zip) format. {_WARNING} If "
    "you trust it, read it in Python with torch.load(path, weights_only=False), load the weights "
    f"into the network, then call {_EXPORT}. {_HINT}"
)
TORCHSCRIPT = (
    f"a TorchScript archive. {_WARNING} Recent releases of torch have no torch.jit.load. If you "
    "trust it, run this in an environment with torch 2.8 and onnx: torch.onnx.export("
    f"torch.jit.load(path), (example_input,), 'model.onnx', dynamo=False). {_HINT}"
)
EXPORTED_PROGRAM = (
    f"a torch.export archive. {_WARNING} If you trust it, convert it in Python with "
    f"torch.onnx.export(torch.export.load(path), f='model.onnx'). {_HINT}"
)
TFLITE = f"a TFLite model. {_TF2ONNX.format('--tflite FILE')}"
SAVED_MODEL = f"a TensorFlow SavedModel. {_TF2ONNX.format('--saved-model DIRECTORY')}"
GRAPH_DEF = "not valid ONNX, and by its suffix a TensorFlow GraphDef. " + _TF2ONNX.format(
    "--graphdef FILE --inputs INPUT_NAME:0 --outputs OUTPUT_NAME:0"
)
KERAS = "a Keras model. Load it in Keras 3, and call model.export('model.onnx', format='onnx')."


def identify_unsupported_format(path: Path) -> str | None:
    """Describe `path` and its conversion, if its format is one of these. Nothing is unpickled."""
    if not path.is_file():
        return SAVED_MODEL if (path / _SAVED_MODEL_FILENAME).is_file() else None
    with path.open("rb") as file:
        header, suffix = file.read(8), path.suffix.lower()
    if path.name == _SAVED_MODEL_FILENAME:
        return f"part of {SAVED_MODEL}"
    if header[4:] == b"TFL3" or suffix == ".tflite":
        return TFLITE
    if suffix in (".keras", ".h5"):
        return KERAS
    if header.startswith(b"PK\x03\x04"):
        members = _list_member_names(path)
        if "constants.pkl" in members:
            return TORCHSCRIPT
        return EXPORTED_PROGRAM if "archive_format" in members else CHECKPOINT
    if header.startswith(_PICKLE_HEADERS) or suffix in _PICKLE_SUFFIXES:
        return LEGACY_CHECKPOINT
    return None


def _list_member_names(path: Path) -> set[str]:
    with (
        suppress(zipfile.BadZipFile, NotImplementedError, ValueError),
        zipfile.ZipFile(path) as zip_file,
    ):
        return {name.rpartition("/")[2] for name in zip_file.namelist()}
    return set()
