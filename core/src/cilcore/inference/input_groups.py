"""Groups the inputs that are given to `learn` by class name, as a data source's are grouped."""

from collections import Counter
from collections.abc import Collection, Sequence

import attrs
from torch import Tensor

from cilcore.components.data_interfaces import Copies, DataSource, Reader
from cilcore.data.intensity.scale import IntensityScale
from cilcore.data.source import load_source
from cilcore.errors import InputError
from cilcore.events import Emit
from cilcore.inference.inputs import Query, read_query
from cilcore.recipe.schema import ComponentSpec
from cilcore.structures import Catalog, Example, Sample


def group_inputs(
    inputs: Sequence[tuple[Example, Query]],
    readers: Collection[type[Reader]],
    scale: IntensityScale,
    copies: Copies,
    emit: Emit,
) -> list[Example]:
    """Return the examples in order, with one group for each set of copies or overlapping frames.

    A group is named by a digest: ids such as "fox/0" recur in every call, and a name spans tasks.

    Args:
        inputs: Each labelled example, and the query that it was decoded from.
        readers: The readers that decoded the queries.
        scale: The model's intensity scale.
        copies: The value of `data.copies`.
        emit: Receives the progress and the notes.
    """
    examples = [example for example, _ in inputs]
    if len(examples) < 2:
        return examples
    names = [f"{example.digest}/{example.id}" for example in examples]
    queries = {name: query for name, (_, query) in zip(names, inputs, strict=True)}

    class QuerySource(DataSource):
        def scan(self) -> Catalog:
            labels = {name: example.label for name, example in zip(names, examples, strict=True)}
            return Catalog([Sample(id=name, label=labels[name], picture=name) for name in labels])

        def read(self, picture: str) -> Tensor:
            if (image := read_query(queries[picture], readers)) is None:
                raise InputError(f"{queries[picture].id} is no longer an image")
            return image.pixels

    options = DataSource.Options(copies=copies, spellings="keep")
    spec = ComponentSpec(
        key="data", name="inputs", plugin="cilcore", cls=QuerySource, options=options
    )
    samples = load_source("", spec, None, emit, model_scale=scale).samples
    groups = {sample.id: sample.subject.partition("/")[0] for sample in samples}
    group_sizes = Counter(groups[name] for name in names)
    return [
        attrs.evolve(example, group=groups[name]) if group_sizes[groups[name]] > 1 else example
        for name, example in zip(names, examples, strict=True)
    ]
