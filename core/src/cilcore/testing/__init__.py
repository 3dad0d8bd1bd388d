"""Provides each interface's contract, as tests that pytest collects from a subclass.

Example:
    class TestHinge(cilcore.testing.LossContract):
        component = Hinge
        options = {"margin": 0.5}
"""

from cilcore.testing.data import BufferContract, DataContract, StreamContract, ViewContract
from cilcore.testing.method import BackboneContract, HeadContract, LossContract, SolverContract

__all__ = [
    "BackboneContract",
    "BufferContract",
    "DataContract",
    "HeadContract",
    "LossContract",
    "SolverContract",
    "StreamContract",
    "ViewContract",
]
