"""Packs the host code into the one file that Ansible, units and node pods all run."""

import functools
import io
import zipfile
from pathlib import Path

from gpufleet import host

# Another name than ours, so that it cannot meet an installed gpufleet of another version.
PACKAGE = "gpufleet_agent"


@functools.cache
def agent_archive() -> bytes:
    """The same source always gives the same bytes."""
    folder = Path(host.__file__).parent
    files = {f"{PACKAGE}/{path.relative_to(folder)}": path.read_bytes() for path in folder.rglob("*.py")}
    files["__main__.py"] = f"from {PACKAGE}.main import main\n\nraise SystemExit(main())\n".encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
