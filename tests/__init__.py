"""Without this file, a package named `tests` that a dependency installs would hide this one."""
