from pathlib import Path

import onnx

from support import PIXEL_CLASSIFIER, train_tiny_model


def test_size_limit_counts_whole_exported_model(cli, monkeypatch):
    directory = train_tiny_model("dilhyfs", **PIXEL_CLASSIFIER)  # Its backbone has no parameters.
    cli("export", directory, "first.onnx")
    file_size = Path("first.onnx").stat().st_size
    tensor_size = sum(len(tensor.raw_data) for tensor in onnx.load("first.onnx").graph.initializer)
    for limit in (tensor_size // 2, file_size):
        monkeypatch.setattr("cilcore_onnx.graph.MAX_FILE_BYTES", limit)
        assert "2 GiB" in cli("export", directory, "second.onnx", status=2).err
        assert not Path("second.onnx").exists()
    monkeypatch.setattr("cilcore_onnx.graph.MAX_FILE_BYTES", file_size + 1)
    cli("export", directory, "second.onnx")
