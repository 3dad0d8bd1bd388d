"""Registers the simplex ETF head, and the solver and loss that align features with it."""

from cilcore import Registration, hookimpl


@hookimpl
def cilcore_components() -> list[Registration]:
    return [
        Registration(
            "head",
            "etf",
            "cilcore_etf.head:EtfHead",
            "Fixed simplex ETF classifier, with an optional DGA adapter",
        ),
        Registration(
            "solver",
            "sai",
            "cilcore_etf.sai:Sai",
            "Subspace-aware analytic initialization (ridge regression)",
        ),
        Registration(
            "loss",
            "dot-regression",
            "cilcore_etf.dot_regression:DotRegression",
            "Regresses the cosine to the class prototype on a target of 1",
        ),
    ]
