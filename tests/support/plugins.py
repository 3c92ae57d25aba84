"""Plugins that lie outside the repository, as another project's would."""

import os


def install(folder, source, **groups):
    """Gives the environment in which the doctor finds it. Each group maps an entry point to a name in `source`."""
    (folder / "acme.py").write_text(source)
    (folder / "acme-1.dist-info").mkdir()
    (folder / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    lines = []
    for group, points in groups.items():
        lines += [f"[llmdoctor.{group}]", *(f"{point} = acme:{name}" for point, name in points.items())]
    (folder / "acme-1.dist-info/entry_points.txt").write_text("\n".join(lines))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
