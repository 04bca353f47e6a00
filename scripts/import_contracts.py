"""A kind of contract that import-linter lacks. pyproject.toml uses it."""

import sys

from importlinter import Contract, ContractCheck, fields, output


class StandardLibraryOnly(Contract):
    """A package imports only itself and the standard library, apart from its `exceptions`."""

    package = fields.StringField()
    exceptions = fields.ListField(subfield=fields.StringField())

    def check(self, graph, verbose):
        own = {self.package, *graph.find_descendants(self.package)}
        found = {
            f"{importer} -> {imported}"
            for importer in own
            for imported in graph.find_modules_directly_imported_by(importer)
            if imported not in own and imported not in sys.stdlib_module_names
        }
        problems = [f"{each} is not allowed" for each in sorted(found - set(self.exceptions))]
        for each in sorted(set(self.exceptions) - found):
            problems.append(f"{each} is listed as an exception, but no longer exists")
        return ContractCheck(kept=not problems, metadata={"problems": problems})

    def render_broken_contract(self, check):
        for problem in check.metadata["problems"]:
            output.print_error(problem)
