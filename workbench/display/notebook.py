"""Execute a parameterised notebook, and render one as a page that needs nothing else."""

import os
import signal
import sys
from collections.abc import Set
from concurrent.futures import ThreadPoolExecutor, wait
from html import escape
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbconvert import HTMLExporter
from nbformat import NotebookNode
from traitlets import default

from workbench.base.errors import UserError, WorkbenchError
from workbench.base.progress import STYLE, style

_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{font: 15px/1.5 system-ui, sans-serif; color: #1c2128; max-width: 76em; margin: 2.5em auto; padding: 0 1.2em}}
p, li {{max-width: 56em}}
h1 {{font-size: 1.7em; overflow-wrap: anywhere}}
h2 {{font-size: 1.25em; margin-top: 2em; border-bottom: 1px solid #d8dee4}}
pre {{white-space: pre-wrap; background: #f5f7f9; padding: .8em; border-radius: 4px}}
.anchor-link {{display: none}}
</style>
</head>
<body>
<h1>{title}</h1>
{body}
</body>
</html>
"""


class _ThisPython(AsyncKernelManager):
    """Runs the interpreter that we run in, whatever kernels the user has registered."""

    @default("kernel_spec_manager")
    def _no_registered_kernels(self) -> KernelSpecManager:
        return KernelSpecManager(kernel_dirs=[])

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        await super().start_kernel(**options | {"env": os.environ | {STYLE: "log" if style() == "log" else "bar"}})


def _run(source: NotebookNode, parameters: dict[str, Any] | None) -> NotebookNode:
    """In a thread. In the main one, nbclient would take Ctrl-C for itself and report a dead kernel."""
    managers: list[_ThisPython] = []

    class Remembered(_ThisPython):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options)
            managers.append(self)

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(
            papermill.execute_notebook,
            source,
            None,
            parameters,
            kernel_name="python3",
            kernel_manager_class=Remembered,
            extra_arguments=["--log-level=CRITICAL"],
            progress_bar=False,
            stderr_file=sys.stderr,
        )
        try:
            return running.result()
        finally:
            while not running.done():  # we were interrupted. Between cells a kernel ignores that, so it is repeated.
                for process in filter(None, (getattr(each.provisioner, "process", None) for each in managers)):
                    process.send_signal(signal.SIGINT)
                wait([running], timeout=1)


def execute(notebook: Path, parameters: dict[str, Any] | None = None, skip: Set[str] = frozenset()) -> NotebookNode:
    """Run a notebook, without the cells tagged as in `skip`. Progress goes to our standard error, and is not kept."""
    source = nbformat.read(notebook, 4)
    source.cells = [cell for cell in source.cells if skip.isdisjoint(cell.metadata.get("tags", []))]
    try:
        executed = _run(source, parameters)
    except papermill.PapermillExecutionError as error:
        if error.ename not in ("UserError", "NativeError"):
            raise
        raise (UserError if error.ename == "UserError" else WorkbenchError)(error.evalue) from None
    del executed.metadata["papermill"]
    executed.metadata.pop("widgets", None)
    for cell in executed.cells:
        cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.tags else {}
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not _is_progress(output)]
    return executed


def _is_progress(output: NotebookNode) -> bool:
    """Our bars are text on standard error, and those of other libraries can be widgets."""
    return output.get("name") == "stderr" or "application/vnd.jupyter.widget-view+json" in output.get("data", {})


def to_file(notebook: NotebookNode, parameters: dict[str, Any]) -> str:
    """With one parameter cell, which holds these values in place of the ones that it ran with."""
    saved = nbformat.reads(nbformat.writes(notebook), 4)
    saved.cells = [cell for cell in saved.cells if "injected-parameters" not in cell.metadata.get("tags", [])]
    for cell in saved.cells:
        if "parameters" in cell.metadata.get("tags", []):
            cell.source = "\n".join(f"{name} = {value!r}" for name, value in parameters.items())
    return str(nbformat.writes(saved))


def to_page(notebook: NotebookNode, title: str) -> str:
    """The prose and outputs only. nbconvert's full pages load scripts from the web, so we wrap its bare body."""
    exporter = HTMLExporter(template_name="basic", exclude_input=True, exclude_output_prompt=True)
    return _PAGE.format(title=escape(title), body=exporter.from_notebook_node(notebook)[0])


if __name__ == "__main__":
    for name in sys.argv[1:]:
        nbformat.write(execute(Path(name)), name)
