"""Registers Learning without Forgetting (Li and Hoiem, ECCV 2016).

pip install ./examples/cilcore-lwf && cilcore run lwf
"""

from pathlib import Path

from cilcore import Registration, hookimpl

CILCORE_INTERFACES = 1


@hookimpl
def cilcore_components() -> list[Registration]:
    return [Registration("loss", "lwf", "cilcore_lwf.loss:Lwf", "Distills the old classes' logits")]


@hookimpl
def cilcore_recipes() -> dict[str, Path]:
    return {"lwf": Path(__file__).with_name("lwf.toml")}
