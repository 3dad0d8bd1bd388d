"""Registers the reader for CIFAR-10 and CIFAR-100."""

from cilcore import Registration, hookimpl


@hookimpl
def cilcore_components() -> list[Registration]:
    summary = "CIFAR-10 or CIFAR-100, as a tar archive or extracted"
    return [Registration("data", "cifar", "cilcore_cifar.reader:Cifar", summary)]
