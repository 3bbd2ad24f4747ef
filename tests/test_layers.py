"""The package keeps the shape that docs/architecture.md draws.

Each check is also shown a small package that breaks its rule.
"""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "featstore"
DIAGRAM = (PACKAGE.parent / "docs" / "architecture.md").read_text().split("```")[1]
# From the top down, and within a line of the diagram from left to right.
LAYERS = ["__main__", "__init__"] + [
    name
    for line in DIAGRAM.splitlines()[1:]
    for name in re.findall(r"(\w+)(?:/|\.py)", re.split(r"   +", line)[0])
]
# Importing a module with one of these names would put it in the function's place.
FUNCTIONS = {
    "compact", "convert", "export", "extract", "index", "join", "open", "read_batch", "recover",
    "relocate", "remove", "stats", "verify",
}  # fmt: skip
# Of named tuples, `os` and `sys`: Python documents these, despite their names.
DOCUMENTED = {"_asdict", "_fields", "_make", "_replace", "_exit", "_current_frames", "_getframe"}
# What a library offers in no other way.
BORROWED = {
    ("featstore.sources.hdf5.reader", "_objects"),  # h5py's lock, which a fork must wait for
    ("featstore.storage.remote.file_systems", "_strip_protocol"),  # fsspec documents it.
    # botocore's connections and proxy. Without these names, botocore makes each request.
    ("featstore.storage.remote.s3", "_endpoint"),
    ("featstore.storage.remote.s3", "_get_session"),
    ("featstore.storage.remote.s3", "_proxy_config"),
}

# These know how each kind of item is laid out in bytes.
LAYOUT = ("featstore.format.", "featstore.archive.", "featstore.store.index.")
# The encoder and the read engines, which may also tell a row from a record.
ENGINES = ("featstore.encoding.", "featstore.reading.")
# The others that tell a row from a record. Each asks the encoder whether a batch can be packed.
ASK_ROW_OR_RECORD = {"writer", "jobs.extraction.results"}
# The others that tell an array from a sample.
ASK_ARRAY_OR_SAMPLE = {
    # They wrap a caller's values and options.
    "inputs", "jobs.extraction.results", "encoding.settings", "store.options", "store.combining",
    # They are public functions, or unwrap the results of those.
    "store.store", "store.samples", "store.batches", "store.frames", "commands.upkeep",
    "commands.export.targets",
    "cli.inspection", "cli.stores", "feature_cache.cache", "store.tables",
}  # fmt: skip
ROW_NAMES = {
    "is_row", "is_pack", "parse_row_key", "by_pack", "has_packs", "packs",
    "PackedIndex", "PackedRows", "PackDescriptor",
}  # fmt: skip
SAMPLE_NAMES = {"is_plain", "is_sample", "has_samples", "is_sample_key", "as_stored"}


def parse(sources):
    """Each module's tree by its name, in which a package is `package.__init__`."""
    return {f"featstore.{name}": ast.parse(text) for name, text in sources.items()}


@pytest.fixture(scope="module")
def modules():
    paths = {path.relative_to(PACKAGE).with_suffix(""): path for path in PACKAGE.rglob("*.py")}
    return parse({".".join(name.parts): path.read_text() for name, path in paths.items()})


def layer(module):
    return LAYERS.index(module.split(".")[1])


def imports(module, modules):
    """Wherever they stand: in a function, under TYPE_CHECKING, or as text for `import_module`."""
    for node in ast.walk(modules[module]):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            text = node.args[0]
            if isinstance(text, ast.Constant):
                names = [text.value]
            elif isinstance(text, ast.JoinedStr):  # It may be any module that it could be.
                start = text.values[0].value
                names = [n for n in modules if n.startswith(start) and layer(n) >= layer(module)]
                names = [name for name in names if name != module]
        for name in names:
            while name and not (found := {name, f"{name}.__init__"} & modules.keys()):
                name = name.rpartition(".")[0]
            yield from found


def upward_imports(modules):
    return [(a, b) for a in modules for b in imports(a, modules) if layer(a) > layer(b)]


def a_cycle(modules):
    try:
        graphlib.TopologicalSorter({a: set(imports(a, modules)) for a in modules}).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


def folder(module):
    """A module at the top stands alone."""
    return module.rpartition(".")[0] if module.count(".") > 1 else module


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (ast.unparse(node.value) in ("self", "cls"))


def used_members(module, tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Import):
            yield from (part for alias in node.names for part in alias.name.split("."))
        elif isinstance(node, ast.ImportFrom) and node.module != folder(module):
            yield from [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Call) and re.fullmatch(
            "(get|set|has)attr", ast.unparse(node.func)
        ):
            yield from (name.value for name in node.args[1:2] if isinstance(name, ast.Constant))


def foreign_privates(modules):
    """The private names that a module uses and its own folder does not define."""
    own = defaultdict(set)
    for module, tree in modules.items():
        own[folder(module)].update(defined_names(tree))
    return {
        (module, name)
        for module, tree in modules.items()
        for name in set(used_members(module, tree)) - own[folder(module)] - DOCUMENTED
        if name.startswith("_") and not name.endswith("__")
    }


def names_in(node):
    return {getattr(one, "id", None) or getattr(one, "attr", None) for one in ast.walk(node)}


def is_instance_test(node, pattern):
    is_test = isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance"
    return is_test and bool(re.search(pattern, ast.unparse(node.args[1])))


def asks_row_or_record(node):
    if isinstance(node, ast.Attribute):
        return node.attr in ROW_NAMES or ast.unparse(node).endswith("entries.rows")
    if isinstance(node, ast.Name):
        return node.id in ROW_NAMES
    return is_instance_test(node, "EncodedPack|EncodedItem|RowColumn|RecordColumn")


def asks_array_or_sample(node):
    if isinstance(node, ast.Compare):
        return bool(names_in(node) & {"PLAIN", "PLAIN_FIELDS"})
    if isinstance(
        node, ast.If | ast.IfExp
    ):  # A store of arrays has no fields, and `PLAIN` no name.
        return bool(re.fullmatch(r"(not )?(\S*store\.fields|field\.name)", ast.unparse(node.test)))
    if isinstance(node, ast.Name | ast.Attribute):
        return (node.id if isinstance(node, ast.Name) else node.attr) in SAMPLE_NAMES
    is_get = isinstance(node, ast.Call) and ".get(PLAIN" in ast.unparse(node)
    return is_get or is_instance_test(node, r"\bSample[A-Z]")


def askers(asks, modules, exempt):
    return {
        module.removeprefix("featstore.")
        for module, tree in modules.items()
        if not module.startswith(exempt) and any(map(asks, ast.walk(tree)))
    }


def test_the_diagram_names_everything_at_the_top_once(modules):
    assert sorted(LAYERS) == sorted({module.split(".")[1] for module in modules})


def test_nothing_at_the_top_has_the_name_of_a_public_function():
    assert not FUNCTIONS & set(LAYERS)


def test_imports_point_down(modules):
    assert sum(len(list(imports(module, modules))) for module in modules) > 500
    assert upward_imports(modules) == []


def test_no_modules_import_each_other_in_a_circle(modules):
    assert a_cycle(modules) is None


def test_no_private_member_is_used_outside_its_folder(modules):
    assert foreign_privates(modules) == BORROWED


def test_only_the_layout_and_the_engines_tell_a_row_from_a_record(modules):
    assert askers(asks_row_or_record, modules, LAYOUT + ENGINES) == ASK_ROW_OR_RECORD


def test_only_the_layout_and_the_public_boundary_tell_an_array_from_a_sample(modules):
    assert askers(asks_array_or_sample, modules, LAYOUT) == ASK_ARRAY_OR_SAMPLE


@pytest.mark.parametrize(
    ("asks", "code"),
    [
        (asks_row_or_record, "isinstance(index, PackedIndex)"),
        (asks_row_or_record, "index.packs.at(page).is_row"),
        (asks_row_or_record, "seals = entries.rows.seals"),
        (asks_row_or_record, "entry.is_pack"),
        (asks_row_or_record, "isinstance(block, EncodedPack)"),
        (asks_array_or_sample, "group.fields != PLAIN_FIELDS"),
        (asks_array_or_sample, "PLAIN.name in columns"),
        (asks_array_or_sample, "columns.get(PLAIN.name)"),
        (asks_array_or_sample, "samples.is_plain"),
        (asks_array_or_sample, "'sample' if field.name else 'array'"),
        (asks_array_or_sample, "if not store.fields: ..."),
        (asks_array_or_sample, "isinstance(info, SampleInfo)"),
    ],
)
def test_a_question_about_an_items_kind_is_noticed(asks, code):
    modules = parse({"jobs.a": code, "archive.a": code, "jobs.b": "group.column(PLAIN)"})
    assert askers(asks, modules, LAYOUT) == {"jobs.a"}


@pytest.mark.parametrize(
    "code",
    [
        "import featstore.store.b",
        "from featstore.store.b import name",
        "def lazy():\n    from featstore.store import b",
        "if TYPE_CHECKING:\n    from featstore.store.b import Name",
        "importlib.import_module('featstore.store.b')",
    ],
)
def test_an_import_is_noticed_in_any_form(code):
    assert upward_imports(parse({"format.a": code, "store.b": ""})) == [
        ("featstore.format.a", "featstore.store.b")
    ]
    circle = {"store.a": code, "store.b": "import featstore.store.c"}
    assert a_cycle(parse(circle | {"store.c": ""})) is None
    assert len(a_cycle(parse(circle | {"store.c": "import featstore.store.a"}))) == 4


@pytest.mark.parametrize(
    "code",
    [
        "thing._secret()",
        "thing._secret = 1",
        "getattr(thing, '_secret')",
        "from featstore.store.a import _secret",
        "class Child(Parent):\n    def use(self):\n        self._secret()",
    ],
)
def test_a_private_member_is_noticed_in_any_form(code):
    users = ("store.b", "store.index.b", "jobs.b", "reader")
    modules = parse({"store.a": "def _secret(): ..."} | dict.fromkeys(users, code))
    assert foreign_privates(modules) == {(f"featstore.{name}", "_secret") for name in users[1:]}
