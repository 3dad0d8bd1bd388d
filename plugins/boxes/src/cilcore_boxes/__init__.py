"""Registers the readers that turn annotated bounding boxes into samples."""

from cilcore import Registration, hookimpl


@hookimpl
def cilcore_components() -> list[Registration]:
    formats = {"voc": "Pascal VOC", "yolo": "YOLO", "coco": "COCO"}
    return [
        Registration(
            "data",
            name,
            f"cilcore_boxes.{name}:{name.title()}",
            f"Bounding boxes from {title} annotations",
        )
        for name, title in formats.items()
    ]
