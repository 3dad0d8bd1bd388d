"""Registers the method-neutral built-in components, through the same hook as any plugin."""

from cilcore import Registration, hookimpl


@hookimpl
def cilcore_components() -> list[Registration]:
    package = "cilcore.builtin"
    return [
        Registration("backbone", "pixels", f"{package}.pixels:Pixels", "Raw pixels as features"),
        Registration(
            "head",
            "linear",
            f"{package}.linear:LinearHead",
            "A linear layer with one output per class",
        ),
        Registration(
            "loss",
            "cross-entropy",
            f"{package}.cross_entropy:CrossEntropy",
            "Softmax cross-entropy",
        ),
        Registration(
            "buffer",
            "random",
            f"{package}.random_buffer:RandomBuffer",
            "Random exemplars, balanced by class",
        ),
        Registration(
            "stream",
            "class-incremental",
            f"{package}.streams:ClassIncremental",
            "Each task has all training samples of its classes",
        ),
        Registration(
            "stream",
            "few-shot",
            f"{package}.streams:FewShot",
            "A full base task, then a few shots of each class",
        ),
        Registration(
            "data", "folders", f"{package}.folders:Folders", "One directory of images per class"
        ),
        Registration(
            "data",
            "csv",
            f"{package}.csv_list:CsvList",
            "CSV, JSON or text lists of paths and labels",
        ),
        Registration(
            "data",
            "torch-dataset",
            f"{package}.torch_dataset:TorchDataset",
            "Any torch Dataset, passed from Python",
        ),
        Registration(
            "data", "shapes", f"{package}.shapes:Shapes", "Synthetic images of six shapes"
        ),
        Registration(
            "view",
            "square",
            f"{package}.square:Square",
            "Square images, with optional flip augmentation",
        ),
    ]
