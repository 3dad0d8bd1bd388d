"""Trains on labeled images, learns new classes incrementally, and exports to ONNX.

python examples/own_data.py DATA NEW_CLASSES
"""

import sys

import cilcore
import cilcore_onnx

data, new_classes = sys.argv[1:]
run = cilcore.run(cilcore.init(data).recipe)
print(f"Macro F1 on held-out images: {run.metrics['macro_f1']:.1f}")

model = cilcore.load(run.folder / "model")
print("Learned", dict(model.learn(new_classes).new_classes))
model.save()
cilcore_onnx.export(model, "model.onnx")
