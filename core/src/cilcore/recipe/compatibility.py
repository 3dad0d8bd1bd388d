"""Detects incompatible components from the capabilities that each provides and needs."""

from collections.abc import Iterator, Mapping, Set

from cilcore.components.interfaces import AnalyticSolver, Component
from cilcore.recipe.schema import ComponentSpec, Method, Stage


def find_incompatibilities(method: Method, unresolved_keys: Set[str]) -> Iterator[str]:
    """Yield a `key: problem` message for each incompatibility in `method`.

    Args:
        method: A method that is still being parsed. A component whose options are invalid has
            `options=None`. The parser has reported those, so their checks are skipped.
        unresolved_keys: The tables that select no installed component, also reported already.
    """
    specs = {spec.key: spec for spec in method.list_components()}

    def find_unmet_need(
        spec: ComponentSpec[Component], capability: str | None, table: str
    ) -> Iterator[str]:
        provider = specs.get(table)
        if not provider and table not in unresolved_keys:
            need = f"a {table} that provides {capability!r}" if capability else f"a {table}"
            yield f"{spec.key}.use: {spec} needs {need}, and the recipe has no [{table}]"
        elif provider and capability and capability not in provider.cls.provides:
            yield f"{spec.key}.use: {spec} needs {capability!r}, which {provider} does not provide"

    for spec in specs.values():
        for capability, table in spec.cls.needs.items():
            yield from find_unmet_need(spec, capability, table)
    for stage in method.stages:
        if "head" not in stage.losses[0].cls.needs.values():
            yield from find_unmet_need(stage.losses[0], None, "head")
    if method.align:
        yield from find_unmet_need(method.align, "alignment", "head")
        if (view := method.view) and view.options and view.cls.forms(view.options) > 1:
            yield f"align.use: {method.align} cannot align the virtual classes of {view}"
        if (head := method.head) and "linear-map" not in method.align.cls.provides:
            yield f"align.use: {method.align} provides no linear map with which to align {head}"
    if not unresolved_keys:
        yield from _find_untrained_head(method)
        for stage in method.stages:
            yield from _find_loss_without_parameters(stage, specs)
    for spec in (spec for spec in method.list_components() if "class-means" in spec.cls.provides):
        if _is_trained(method.backbone, method, after_base=True):
            yield (
                f"{spec.key}.use: {spec} keeps class means, which go stale as {method.backbone} "
                "continues training; freeze the backbone with train.tasks or train.parameters"
            )
    for solver in (method.align, method.classifier):
        if solver and method.backbone and "growing-width" in method.backbone.cls.provides:
            yield (
                f"{solver.key}.use: {solver} cannot follow {method.backbone}, whose feature "
                "dimension grows"
            )
        if solver and solver.options:
            yield from _find_invalid_fit_on(solver, method, unresolved_keys)


def _find_untrained_head(method: Method) -> Iterator[str]:
    """Yield a problem if nothing would learn to predict the classes of every task."""
    has_class_means = method.head and "class-means" in method.head.cls.provides
    if method.classifier or method.align or has_class_means:
        return
    if not method.head:
        yield "head.use: the recipe needs a [head] or a [classifier] for prediction"
    elif not method.stages:
        yield f"loss.use: nothing trains {method.head}; add a [loss], [align] or [classifier]"
    elif not any("head" in loss.cls.reaches for stage in method.stages for loss in stage.losses):
        loss = method.stages[0].losses[0]
        yield f"{loss.key}.use: {loss} does not train {method.head}; add a loss or a [classifier]"
    elif all(stage.options and stage.options.tasks == "base" for stage in method.stages):
        yield f"train.tasks: {method.head} would never learn a later class; add a [classifier]"


def _find_loss_without_parameters(
    stage: Stage, specs: Mapping[str, ComponentSpec[Component]]
) -> Iterator[str]:
    """Yield a problem if the gradients of the stage's losses reach no trainable parameter."""
    reached_keys = sorted({key for loss in stage.losses for key in loss.cls.reaches})
    reached = [specs.get(key) for key in reached_keys]
    if not stage.options or not all(spec and spec.options for spec in reached):
        return
    trained_keys = {prefix.split(".")[0] for prefix in stage.options.parameters}
    if not any(
        spec and spec.key in trained_keys and spec.cls.has_parameters(spec.options)
        for spec in reached
    ):
        loss, names = stage.losses[0], " or ".join(map(str, reached))
        yield f"{loss.key}.use: {loss} has no trainable parameters in {names}"


def _find_invalid_fit_on(
    solver: ComponentSpec[AnalyticSolver], method: Method, unresolved_keys: Set[str]
) -> Iterator[str]:
    """Yield a problem if `fit_on` needs missing exemplars, or accumulates stale features."""
    key, is_aligner = f"{solver.key}.fit_on", solver.key == "align"
    if solver.options.fit_on == "exemplars":
        if is_aligner:
            yield f"{key}: a task's exemplars are selected only after the head is aligned"
        elif not method.buffer and "buffer" not in unresolved_keys:
            yield f"{key}: {solver} is fitted on exemplars, and the recipe has no [buffer]"
        elif method.buffer and method.buffer.options and not method.buffer.options.size:
            yield f"{key}: {solver} is fitted on exemplars, and {method.buffer} has a size of 0"
    if solver.options.fit_on != "task" or "drift-correction" in solver.cls.provides:
        return
    upstream = [method.backbone, method.head if solver.options.inputs == "adapted" else None]
    for spec in upstream:
        # A classifier is first fitted after the base task's training, an aligner before it.
        if spec and _is_trained(spec, method, after_base=not is_aligner):
            yield (
                f"{key}: {solver} adds each task to its earlier fit, which goes stale as {spec} "
                f"continues training; fit on 'task+memory', or freeze the {spec.key} with "
                "train.tasks or train.parameters"
            )


def _is_trained(spec: ComponentSpec[Component] | None, method: Method, *, after_base: bool) -> bool:
    """Return whether any stage trains `spec`. With `after_base`, the base task is ignored."""
    if not spec or not spec.options or not spec.cls.has_parameters(spec.options):
        return False
    active = (stage.options for stage in method.stages if stage.options and stage.options.epochs)
    relevant = (options for options in active if not after_base or options.tasks != "base")
    prefixes = (prefix for options in relevant for prefix in options.parameters)
    return any(prefix.split(".")[0] == spec.key for prefix in prefixes)
