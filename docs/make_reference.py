"""Generates reference.md (commands, recipes and components) and api.md (the Python API).

Usage: python docs/make_reference.py
"""

import html
import inspect
import re
import textwrap
from pathlib import Path

import attrs
import click
import griffe

import cilcore
from cilcore.cli.describe import list_option_rows
from cilcore.cli.main import cli
from cilcore.components.hookspecs import KINDS
from cilcore.recipe.merge import read_toml
from cilcore.recipe.parser import INTERFACES
from cilcore.recipe.schema import TrainOptions

DOCS_DIRECTORY = Path(__file__).parent
GENERATED_NOTICE = "`python docs/make_reference.py` generates this page from the source."
MAX_SIGNATURE_LENGTH = 88
PUBLIC_MODULES = (
    *("errors", "events", "files", "grouping", "layouts", "limits", "names", "numerics"),
    *("pictures", "randomness", "tables", "testing"),
)
API_SECTIONS = {
    "Experiments": ("experiments", "evaluation", "recipe"),
    "Saved models": ("inference",),
    "Data inspection": ("inspection",),
    "Data structures": ("structures",),
    "Plugin interfaces": ("components",),
    "Engine": ("engine",),
    "Utilities": ("cli", "runtime"),
}
"""For each section of api.md, the packages that define its top-level names."""
API_INTRODUCTION = """\
Import the names in the first sections from `cilcore`, and the others from the module in their
heading. Every other module is internal. In tensor shapes, B is the batch size, N the sample count,
S the view's side length, d the feature dimension (`feature_dim`) and C the class count."""


def escape_markdown(text):
    """Escape the characters outside code spans that Markdown reads as HTML or emphasis."""
    spans = re.split(r"(`[^`]*`)", text)
    spans[::2] = [span.replace("<", "&lt;").replace("*", "\\*") for span in spans[::2]]
    return "".join(spans)


def format_table(header, rows):
    """Return a Markdown table."""

    def format_cell(text):
        text = escape_markdown(" ".join(text.split()))
        # In a code span, GitHub needs a pipe to be escaped and mkdocs would print the backslash.
        text = re.sub(
            r"`([^`]*)`",
            lambda span: f"<code>{html.escape(span[1])}</code>" if "|" in span[1] else span[0],
            text,
        )
        return text.replace("|", "&#124;")

    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(format_cell, line))} |" for line in lines)


def format_code(value):
    """Return `value` as a code span, or an empty string if it is None or empty."""
    return f"`{value}`" if value else ""


def render_options(rows):
    """Yield a table of (name, default, description) rows, if there are any."""
    cells = [[format_code(name), format_code(default), text] for name, default, text in rows]
    if cells:
        yield format_table(["option", "default", "description"], cells)


def render_commands():
    """Yield the help of every command."""
    root_context = click.Context(cli, info_name="cilcore", **cli.context_settings)
    for name in cli.list_commands(root_context):
        command = cli.get_command(root_context, name)
        context = click.Context(
            command, root_context, name, terminal_width=96, max_content_width=96
        )
        yield from (f"### cilcore {name}", f"```text\n{command.get_help(context)}\n```")


def render_components(registry, kind):
    """Yield the description, capabilities and options of every component of `kind`."""
    shared_rows = list(list_option_rows(INTERFACES[kind].Options))
    yield f"## {kind.title()} components"
    if shared_rows:
        yield f"Every {kind} component has these options. Some override the defaults."
        yield from render_options(shared_rows)
    for entry in registry.list_entries(kind):
        component = entry.load()
        sentences = [f"Plugin: `{entry.plugin}`."]
        sentences += [f"Provides `{capability}`." for capability in sorted(component.provides)]
        sentences += [
            f"Needs `{capability}` from `[{table}]`."
            for capability, table in component.needs.items()
        ]
        yield f"### {kind} `{entry.registration.name}`"
        yield from render_docstring(inspect.getdoc(component))
        yield " ".join(sentences)
        rows = list_option_rows(component.Options)
        yield from render_options(row for row in rows if row not in shared_rows)


def render_reference_page():
    """Yield the blocks of reference.md."""
    registry = cilcore.Registry()
    recipes = sorted(registry.recipes.items(), key=lambda item: (item[0].count("/"), item[0]))
    recipe_rows = [[format_code(name), read_toml(path)["description"]] for name, path in recipes]
    yield from ("# Commands and components", GENERATED_NOTICE, "## Commands", *render_commands())
    yield from ("## Shipped recipes", format_table(["name", "description"], recipe_rows))
    yield from ("## Training", "The keys of `[train]`.")
    yield from render_options(list_option_rows(TrainOptions))
    for kind in KINDS:
        yield from render_components(registry, kind)


def get_docstring(member):
    """Return the docstring of a griffe object, or an empty string."""
    return member.docstring.value if member.docstring else ""


def parse_docstring(text):
    """Return the sections of a Google-style docstring."""
    return griffe.parse_google(
        griffe.Docstring(text),
        returns_multiple_items=False,
        returns_named_value=False,
        warnings=False,
    )


def render_paragraphs(text):
    """Yield the paragraphs of `text`, with indented ones as code blocks."""
    for paragraph in text.split("\n\n"):
        is_code = paragraph.startswith(("    ", "class ", ">>>"))
        code = f"```text\n{textwrap.dedent(paragraph)}\n```"
        yield code if is_code else escape_markdown(paragraph)


def render_docstring(text):
    """Yield a docstring as Markdown, without `Attributes`, which `render_attributes` shows."""
    for section in parse_docstring(text) if text else ():
        match section.kind.value:
            case "text":
                yield from render_paragraphs(section.value)
            case "admonition":
                yield f"**{section.title}:**"
                yield from render_paragraphs(section.value.description)
            case "examples":
                yield from (f"```text\n{example}\n```" for _, example in section.value)
            case "returns" | "yields" as kind:
                for item in section.value:
                    description = ": ".join(filter(None, (item.annotation, item.description)))
                    yield f"**{kind.title()}:** {escape_markdown(description)}"
            case "attributes":
                pass
            case kind:
                yield f"**{kind.title()}:**"
                yield "\n".join(
                    f"- `{getattr(item, 'name', item.annotation)}`: "
                    + escape_markdown(" ".join(item.description.split()))
                    for item in section.value
                )


def format_signature(function, name):
    """Return the signature of a griffe function as a code block, under `name`."""
    prefixes = {
        griffe.ParameterKind.var_positional: "*",
        griffe.ParameterKind.var_keyword: "**",
    }
    parameters = []
    for parameter in function.parameters:
        if parameter.name in ("self", "cls"):
            continue
        has_star = any(text.startswith("*") for text in parameters)
        if parameter.kind is griffe.ParameterKind.keyword_only and not has_star:
            parameters.append("*")
        text = prefixes.get(parameter.kind, "") + parameter.name
        if parameter.annotation:
            text += f": {parameter.annotation}"
        if parameter.default is not None and parameter.kind not in prefixes:
            text += f" = {parameter.default}"
        parameters.append(text)
    returns = f" -> {function.returns}" if function.returns and function.name != "__init__" else ""
    signature = f"{name}({', '.join(parameters)}){returns}"
    if len(signature) > MAX_SIGNATURE_LENGTH:
        signature = f"{name}(\n" + "".join(f"    {text},\n" for text in parameters) + f"){returns}"
    labels = sorted(function.labels & {"abstractmethod", "classmethod", "staticmethod"})
    # The language is `py` because the tests execute every `python` block of the manual.
    return "```py\n" + "".join(f"@{label}\n" for label in labels) + f"{signature}\n```"


def render_function(function, heading):
    """Yield the heading, signature and docstring of a griffe function."""
    yield from (heading, format_signature(function, function.name))
    yield from render_docstring(get_docstring(function))


def format_attrs_constructor(cls):
    """Return the generated constructor of an attrs class as a code block, without annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(cls).parameters.values()
    ]
    signature = f"{cls.__name__}{inspect.Signature(parameters)}".replace("NOTHING", "...")
    return f"```py\n{textwrap.fill(signature, MAX_SIGNATURE_LENGTH, subsequent_indent='    ')}\n```"


def list_public_members(parent):
    """Return the public members that a griffe module or class defines, in source order."""
    return [
        member
        for name, member in parent.members.items()
        if not (name.startswith("_") or member.is_alias or member.is_module)
    ]


def render_attributes(cls):
    """Yield a table of the attributes and properties of a griffe class."""
    descriptions = {
        item.name: item.description
        for section in parse_docstring(get_docstring(cls))
        if section.kind.value == "attributes"
        for item in section.value
    }
    attributes = {member.name: member for member in list_public_members(cls) if member.is_attribute}
    constructor = cls.members.get("__init__")
    parameter_types = {p.name: p.annotation for p in constructor.parameters} if constructor else {}
    rows = []
    for name in dict.fromkeys([*descriptions, *attributes]):
        member = attributes.get(name)
        annotation = member.annotation if member else None
        if not annotation and member and re.match(rf"{name}\b", str(member.value)):
            annotation = parameter_types.get(name)
        description = descriptions.get(name) or get_docstring(member)
        if annotation or description:
            rows.append([format_code(name), format_code(annotation), description])
    if rows:
        yield format_table(["attribute", "type", "description"], rows)


def render_class(cls):
    """Yield the constructor, attributes, options and methods of a griffe class."""
    is_contract = cls.path.startswith("cilcore.testing.")
    runtime_class = griffe.dynamic_import(cls.path)
    yield f"### class `{cls.name}`"
    yield from render_docstring(get_docstring(cls))
    if cls.bases:
        yield f"Bases: {', '.join(map(format_code, cls.bases))}."
    if constructor := cls.members.get("__init__"):
        yield format_signature(constructor, cls.name)
        yield from render_docstring(get_docstring(constructor))
    elif attrs.has(runtime_class):
        yield format_attrs_constructor(runtime_class)
    yield from render_attributes(cls)
    if "Options" in cls.members:
        yield f"#### `{cls.name}.Options`"
        yield from render_docstring(get_docstring(cls["Options"]))
        yield from render_options(list_option_rows(runtime_class.Options))
    methods = [member for member in list_public_members(cls) if member.is_function]
    tests = [method for method in methods if method.name.startswith("test_") and is_contract]
    if tests:
        yield from ("**Tests:**", "\n".join(f"- `{test.name}`" for test in tests))
    for method in methods:
        if method not in tests:
            yield from render_function(method, f"#### `{cls.name}.{method.name}`")


def render_members(members):
    """Yield the functions and classes in `members`, then a table of the constants and aliases."""
    rows = []
    for member in members:
        if member.is_class:
            yield from render_class(member)
        elif member.is_function:
            yield from render_function(member, f"### `{member.name}()`")
        else:
            rows.append(
                [format_code(member.name), format_code(member.value), get_docstring(member)]
            )
    if rows:
        yield "### Constants and type aliases"
        yield format_table(["name", "value", "description"], rows)


def list_exports(module, names):
    """Return the definitions of `names` and of their cilcore base classes, in source order."""
    members = [module[name].final_target for name in names]
    members += [base for member in members if member.is_class for base in member.mro()]
    unique_members = {member.path: member for member in members}.values()
    return sorted(unique_members, key=lambda member: (member.module.path, member.lineno))


def render_api_page():
    """Yield the blocks of api.md."""
    package = griffe.load("cilcore", search_paths=[Path(cilcore.__file__).parents[1]])
    titles = {name: title for title, names in API_SECTIONS.items() for name in names}
    sections = {title: [] for title in API_SECTIONS}
    for member in list_exports(package, cilcore.__all__):
        origin = member.path.split(".")[1]
        if origin not in PUBLIC_MODULES:
            sections[titles[origin]].append(member)
    modules = {f"cilcore.{name}": package[name] for name in PUBLIC_MODULES}
    for title, module in modules.items():
        # A module re-exports a name with `__all__`, or with `import name as name`.
        names = module.exports or re.findall(r"import (\w+) as \1$", module.source, re.MULTILINE)
        sections[title] = [*list_exports(module, map(str, names)), *list_public_members(module)]

    index_rows = [
        [
            f"[{title}](#{title.lower().replace('.', '').replace(' ', '-')})",
            ", ".join(format_code(member.name) for member in members),
        ]
        for title, members in sections.items()
    ]
    yield from ("# Python API", GENERATED_NOTICE, API_INTRODUCTION)
    yield format_table(["section", "names"], index_rows)
    for title, members in sections.items():
        yield f"## {title}"
        if title in modules:
            yield from render_docstring(get_docstring(modules[title]))
        if shared_names := [m.name for m in members if title in modules and m.name in dir(cilcore)]:
            yield f"`cilcore` also exports {', '.join(map(format_code, shared_names))}."
        yield from render_members(members)


RENDERERS = {"reference.md": render_reference_page, "api.md": render_api_page}


def generate_page(file_name):
    """Return the Markdown of the generated page `file_name`."""
    return "\n\n".join(RENDERERS[file_name]()) + "\n"


if __name__ == "__main__":
    for page_name in RENDERERS:
        (DOCS_DIRECTORY / page_name).write_text(generate_page(page_name), "utf-8")
