"""Runs the notebooks and stores their outputs in them, so that they can be read without being run.

python scripts/run_notebooks.py [NAME...]
"""

import base64
import io
import sys
from pathlib import Path

import nbclient
import nbformat
from PIL import Image

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def run_notebook(path: Path) -> None:
    """Runs one notebook in its own folder, and writes it back without what is particular to this machine."""
    notebook = nbformat.read(path, as_version=4)
    client = nbclient.NotebookClient(notebook, record_timing=False, resources={"metadata": {"path": path.parent}})
    client.execute()
    notebook.metadata.pop("language_info", None)
    for cell in notebook.cells:
        # Progress goes to stderr, and names the folders of this machine.
        if "outputs" in cell:
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        for output in cell.get("outputs", []):
            if "image/png" in output.get("data", {}):
                output.data["image/png"] = _with_a_palette(output.data["image/png"])
    nbformat.write(notebook, path)


def _with_a_palette(encoded_png: str) -> str:
    """A plot has few colours, and with a palette it takes a third of the room in the repository."""
    image = Image.open(io.BytesIO(base64.b64decode(encoded_png))).convert("RGB")
    file = io.BytesIO()
    image.quantize(dither=Image.Dither.NONE).save(file, format="png", optimize=True)
    return base64.b64encode(file.getvalue()).decode()


if __name__ == "__main__":
    for notebook_path in sorted(NOTEBOOKS.glob("*.ipynb")):
        if notebook_path.stem in sys.argv[1:] or not sys.argv[1:]:
            run_notebook(notebook_path)
