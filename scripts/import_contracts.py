"""An import-linter contract that lists what is allowed, so that a new dependency must be named."""

import sys

from importlinter import Contract, ContractCheck, fields, output


class OnlyImports(Contract):
    """The sources import only each other and the allowed modules, which are held to the same.

    `<stdlib>` allows all of the standard library.
    """

    source_modules = fields.ListField(subfield=fields.StringField())
    allowed_modules = fields.ListField(subfield=fields.StringField())

    def check(self, graph, verbose):
        if unknown := set(self.source_modules) - graph.modules:
            raise ValueError(f"no such modules: {sorted(unknown)}")
        names = {*self.source_modules, *self.allowed_modules}
        if "<stdlib>" in names:
            names |= sys.stdlib_module_names
        allowed = {
            module
            for module in graph.modules
            if any(module == name or module.startswith(f"{name}.") for name in names)
        }
        breaches = sorted(
            (importer, imported)
            for importer in allowed
            for imported in graph.find_modules_directly_imported_by(importer) - allowed
        )
        return ContractCheck(kept=not breaches, metadata={"breaches": breaches})

    def render_broken_contract(self, check):
        for importer, imported in check.metadata["breaches"]:
            output.print_error(f"{importer} -> {imported}")
