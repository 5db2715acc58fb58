"""Finds the errors that any seed could reach, so that a template fails with every seed or none."""

from dataclasses import dataclass, field
from functools import lru_cache
from weakref import WeakKeyDictionary

from kgen.errors import InputError
from kgen.recipes.prompts.wildcard_lists import WildcardLibrary, get_library
from kgen.recipes.prompts.wildcard_syntax import (
    ESCAPE_HINT,
    Assignment,
    ListReference,
    MalformedNode,
    VariableAccess,
    Variant,
    Wrap,
    may_have_nodes,
    parse_template,
)

MAX_DEPTH = 20  # The nesting limit for variants, lists and variables.


@dataclass
class _Dependencies:
    # Each maps a name to the location of its first use, as a message's prefix.
    list_names: dict[str, str] = field(default_factory=dict)
    required_variables: dict[str, str] = field(default_factory=dict)
    assigned_variables: set[str] = field(default_factory=set)

    def add_template(
        self, text: str, location: str, depth: int = 0, is_required: bool = True
    ) -> None:
        """Add the dependencies of `text`.

        `is_required` is false in a default or a variable's value, which may never be expanded.
        """
        for start, end, node in parse_template(text) if depth <= MAX_DEPTH else ():
            children: list[str] = []
            match node:
                case MalformedNode(problem):
                    raise InputError(f"{location}{text[start:end][:60]} {problem} ({ESCAPE_HINT})")
                case ListReference(name, _, arguments):
                    # A computed name is resolved during expansion.
                    if not parse_template(name):
                        self.list_names.setdefault(name, location)
                    self.assigned_variables.update(key for key, _ in arguments)
                    children = [name, *(value for _, value in arguments)]
                case Variant(options):
                    children = [option.text.strip() for option in options]
                case Assignment(name, value):
                    self.assigned_variables.add(name)
                    self.add_template(value, location, depth + 1, is_required=False)
                case VariableAccess(_, str(default)):
                    self.add_template(default, location, depth + 1, is_required=False)
                case VariableAccess(name) if is_required:
                    self.required_variables.setdefault(name, location)
                case Wrap(wrapper, inner):
                    children = [wrapper, inner]
            for child in filter(may_have_nodes, children):
                self.add_template(child, location, depth + 1, is_required=is_required)

    def add_variables(self, other: "_Dependencies") -> None:
        self.required_variables.update(other.required_variables)
        self.assigned_variables.update(other.assigned_variables)


# These map a list name to the dependencies of its entries, and to their transitive closure.
type _Cache = WeakKeyDictionary[WildcardLibrary, dict[str, _Dependencies]]
_direct_cache: _Cache = WeakKeyDictionary()
_transitive_cache: _Cache = WeakKeyDictionary()


def _get_direct_dependencies(library: WildcardLibrary, name: str, location: str) -> _Dependencies:
    cache = _direct_cache.setdefault(library, {})
    if name not in cache:
        try:
            word_list = library.get_word_list(name)
        except InputError as error:
            raise InputError(f"{location}{error}") from None
        dependencies = _Dependencies()
        # Published collections have a few broken references, which must not disable a whole glob.
        for source in word_list.sources if word_list.kind != "glob" else ():
            for text, _ in library.read_options(source):
                if may_have_nodes(text):
                    dependencies.add_template(text, f"{source.path}: ")
        cache[name] = dependencies
    return cache[name]


def _get_transitive_dependencies(library: WildcardLibrary, root_name: str) -> _Dependencies:
    cache = _transitive_cache.setdefault(library, {})
    if root_name not in cache:
        total = _Dependencies()
        pending_lists = [(root_name, "")]
        while pending_lists:
            name, location = pending_lists.pop()
            if name not in total.list_names:
                total.list_names[name] = location
                direct = _get_direct_dependencies(library, name, location)
                total.add_variables(direct)
                pending_lists += direct.list_names.items()
        total.list_names.clear()  # Callers use only the variables.
        cache[root_name] = total
    return cache[root_name]


def make_undefined_error(name: str, location: str = "") -> InputError:
    return InputError(
        f"{location}the variable ${{{name}}} is not set there; set it with ${{{name}=value}} in "
        f"the same prompt, or give a default with ${{{name}:value}} ({ESCAPE_HINT})"
    )


@lru_cache(maxsize=1024)
def _get_template_dependencies(text: str) -> _Dependencies:
    dependencies = _Dependencies()
    dependencies.add_template(text, "")
    return dependencies


def check_template(text: str) -> WildcardLibrary | None:
    """Raise for bad syntax, a missing list or an unset variable. Return the library, if used."""
    direct_dependencies = _get_template_dependencies(text)
    library = get_library() if direct_dependencies.list_names else None
    reachable_dependencies = [direct_dependencies]
    if library:
        reachable_dependencies += [
            _get_transitive_dependencies(library, name) for name in direct_dependencies.list_names
        ]
    for dependencies in reachable_dependencies:
        for name, location in dependencies.required_variables.items():
            if (
                name not in direct_dependencies.assigned_variables
                and name not in dependencies.assigned_variables
            ):
                raise make_undefined_error(name, location)
    return library
