"""Bring a virtual environment up to date: `prepare.py FOLDER [--adapter] [EXTRA ...]`.

It looks at what is there and keeps no record, so it mends whatever an interrupted run left. It starts under any
Python 3, in order to say that one is too old.
"""

import argparse
import glob
import json
import os
import re
import shutil
import subprocess
import sys

ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
OLDEST = (3, 11)
VENV_ENTRIES = {"bin", "include", "lib", "lib64", "share", "etc", "pyvenv.cfg", ".gitignore", ".lock", "CACHEDIR.TAG"}
DRIVER = "mesa-vulkan-drivers"
MODULES = {  # where a package's module is not named after it
    "cuda-bindings": "cuda.bindings",
    "mpich": None,
    "nvidia-cuda-nvrtc": None,
    "pillow": "PIL",
    "pytest-xdist": "xdist",
    "python-rapidjson": "rapidjson",
    "types-tqdm": None,
}

READ_PROJECT = "import json, sys, tomllib; print(json.dumps(tomllib.load(open(sys.argv[1], 'rb'))['project']))"
FIND_PACKAGE = "import importlib.util; print(importlib.util.find_spec('lazygrad').origin)"
# OpenGL is only what wgpu falls back to, and lacks features that the tests cover.
FIND_ADAPTER = "import sys, lazygrad; sys.exit(all(d.api in ('host', 'OpenGL') for d in lazygrad.devices()))"


def say(*words):
    print(*words, file=sys.stderr, flush=True)


def fail(*words):
    say(*words)
    sys.exit(1)


def output(*command):
    """What the command prints, or None if it fails."""
    try:
        return subprocess.check_output(command, stderr=subprocess.DEVNULL).decode()
    except (OSError, subprocess.CalledProcessError):
        return None


def works(*command):
    return output(*command) is not None


def make_environment(folder, python):
    is_new_enough = "import sys; sys.exit(sys.version_info < " + repr(OLDEST) + " or sys.prefix == sys.base_prefix)"
    usable = works(python, "-c", is_new_enough)
    if usable and works(python, "-m", "pip", "--version"):
        return
    if usable:
        # The installed packages are worth saving, so replace pip alone.
        for pattern in ("pip", "pip-*.dist-info"):
            for path in glob.glob(os.path.join(glob.escape(folder), "lib", "*", "site-packages", pattern)):
                shutil.rmtree(path)
        if works(python, "-m", "ensurepip"):
            return
    if sys.version_info < OLDEST:
        version = sys.version.split()[0]
        fail("lazygrad needs Python 3.11 or newer, and this is", version + ". Name another: make PYTHON=python3.11")
    entries = set(os.listdir(folder)) if os.path.isdir(folder) else set()
    has_files = any(files for _, _, files in os.walk(folder))
    if entries - VENV_ENTRIES or (has_files and "pyvenv.cfg" not in entries):  # the folder is about to be emptied
        fail(folder, "holds files that are no part of a virtual environment: remove it, or pass VENV=folder")
    say("Creating the virtual environment", folder)
    if subprocess.call([sys.executable, "-m", "venv", "--clear", folder]):
        fail("Could not create", folder + ". On Debian and Ubuntu: sudo apt-get install python3-venv")


def pip_install(python, *arguments):
    if subprocess.call([python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *arguments]):
        fail("pip could not install the packages. Check the network and run this again.")


def install(python, extras):
    project = json.loads(output(python, "-c", READ_PROJECT, os.path.join(ROOT, "pyproject.toml")))
    requirements = project["dependencies"]
    for extra in extras:
        if extra not in project["optional-dependencies"]:
            fail("There is no extra", extra + ". Use one of:", *project["optional-dependencies"])
        requirements += project["optional-dependencies"][extra]

    origin = (output(python, "-I", "-c", FIND_PACKAGE) or "").strip()
    is_installed = os.path.realpath(origin) == os.path.realpath(os.path.join(ROOT, "lazy", "__init__.py"))
    if not is_installed:
        say("Installing lazygrad and what it needs")
    pip_install(python, *requirements)
    if not is_installed:
        pip_install(python, "--no-deps", "--editable", ROOT)

    # pip takes a package whose files were only partly unpacked for a whole one.
    names = {requirement: re.match(r"[\w-]+", requirement).group() for requirement in requirements}
    modules = {requirement: MODULES.get(name, name.replace("-", "_")) for requirement, name in names.items()}
    if not works(python, "-I", "-c", "import " + ", ".join(filter(None, modules.values()))):
        for requirement, module in modules.items():
            if module and not works(python, "-I", "-c", "import " + module):
                say("Reinstalling", requirement + ", which does not import")
                pip_install(python, "--force-reinstall", requirement)


def apt_install(why, *packages):
    """It does nothing where there is no apt, or where that would need a password."""
    as_root = [] if os.geteuid() == 0 else ["sudo", "-n"]
    if works(*as_root, "apt-get", "--version"):
        say(why + ", so installing", packages[0])
        apt = [*as_root, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        subprocess.call([*apt, "update"])
        subprocess.call([*apt, "install", "--yes", "--no-install-recommends", *packages])


def provide_browser():
    if not (os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")):
        apt_install("The browser tests found no Chromium", "chromium")


def provide_clang():
    if not shutil.which("clang++-19"):
        apt_install("The fast-math tests found no clang++-19", "clang-19")


def provide_adapter(python):
    if works(python, "-c", FIND_ADAPTER):
        return
    apt_install("wgpu found no Vulkan adapter", DRIVER, "libvulkan1")
    if not works(python, "-c", FIND_ADAPTER):
        say("wgpu found no Vulkan adapter, so the WGSL tests may be skipped. To run them, install a Vulkan driver.")
        say("On Debian and Ubuntu: sudo apt-get install", DRIVER)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--adapter", action="store_true", help="install a software driver if wgpu finds no adapter")
    options, extras = parser.parse_known_args()
    folder = os.path.realpath(options.folder)
    python = os.path.join(folder, "bin", "python")
    make_environment(folder, python)
    install(python, [extra for extra in extras if extra != "clang"])  # that one is a program
    if options.adapter:
        provide_adapter(python)
    if "clang" in extras:
        provide_clang()
    if "browser" in extras:
        provide_browser()


if __name__ == "__main__":
    main()
