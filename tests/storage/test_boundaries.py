"""Only storage/ may know where a file is, and only system/ which system this is."""

import ast
import re
from pathlib import Path

import pytest

import featstore
from samples import run_python

PACKAGE = Path(featstore.__file__).parent
NATIVE = Path(__file__).parents[2] / "featstore" / "native"
WHERE = {"is_http", "is_url", "LocalBackend"}
SYSTEM_MODULES = {"fcntl", "resource", "pwd", "grp", "termios", "posix", "msvcrt", "winreg", "nt"}
SYSTEM_NAMES = {
    *("fork", "register_at_fork", "uname", "prctl", "statvfs", "fstatvfs", "getuid", "killpg"),
    *("pread", "preadv", "pwrite", "pwritev", "fsync", "fdatasync", "posix_fadvise", "lockf"),
    *("O_TMPFILE", "O_NONBLOCK", "O_NOFOLLOW", "O_DIRECTORY", "O_CLOEXEC", "SIGKILL"),
    *("geteuid", "fchmod", "madvise", "st_blocks", "st_ctime_ns", "sched_getaffinity", "SIGALRM"),
    *("WinDLL", "windll", "winerror", "O_BINARY", "O_DIRECT", "startfile"),
}
# These ask which system it is, or fail on Windows if the file is open.
SYSTEM_CALLS = (
    r"sys\.platform|os\.(name|replace|rename|unlink|remove)|platform\.\w+|shlex\.(quote|join)"
)
SYSTEM_CODE = (
    r"_WIN32|__linux__|__APPLE__|__MINGW|_MSC_VER|<(sys/\w+|windows|unistd|pthread|fcntl)\.h>"
)


def mentions(text):
    """The modules that the code imports, the names that it takes from others, and its strings."""
    modules, names, strings = set(), set(), set()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            modules |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            strings.add(node.value)
    return modules, names, strings


def asks_where(text):
    modules, names, strings = mentions(text)
    found = {module for module in modules if module.startswith("featstore.storage.remote")}
    found |= {string for string in strings if re.fullmatch(r"\w+://", string)}
    return found | ((names | strings) & WHERE)


def asks_system(text):
    modules, names, strings = mentions(text)
    found = {string for string in strings if string.startswith(("/proc/", "/dev/shm"))}
    dotted = re.findall(rf"(?<![\w.`])({SYSTEM_CALLS})\b", " ".join([text, *modules]))
    found |= {match[0] for match in dotted}
    return found | (modules & SYSTEM_MODULES) | (names & SYSTEM_NAMES)


def offenders(check, allowed):
    files = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    found = {name: check(path.read_text("utf-8")) for name, path in files.items()}
    assert any(found[name] for name in found if name.startswith(allowed))
    return {name: what for name, what in found.items() if what and not name.startswith(allowed)}


def test_only_storage_asks_whether_a_path_is_remote():
    assert offenders(asks_where, "storage/") == {}


def test_only_the_platform_layer_asks_which_system_this_is():
    assert offenders(asks_system, "system/") == {}


def test_only_the_kernels_platform_layer_asks_which_system_this_is():
    sources = [path for path in NATIVE.rglob("*") if path.suffix in (".h", ".cpp")]
    askers = {path for path in sources if re.search(SYSTEM_CODE, path.read_text("utf-8"))}
    assert askers == {NATIVE / "system" / "posix.cpp", NATIVE / "system" / "windows.cpp"}


def interface_of(module):
    """Each public name, with its arguments if it is a function."""
    found = {}
    for node in ast.parse((PACKAGE / "system" / module).read_text("utf-8")).body:
        if isinstance(node, ast.FunctionDef):
            found[node.name] = ast.unparse(node.args).replace("mmap.mmap", "Any")
        elif isinstance(node, ast.ClassDef):
            found[node.name] = ""
        elif isinstance(node, ast.Assign):
            found |= dict.fromkeys(re.findall(r"\w+", " ".join(map(ast.unparse, node.targets))), "")
    return {name: arguments for name, arguments in found.items() if not name.startswith("_")}


def test_both_systems_have_the_same_interface():
    posix, windows = interface_of("posix.py"), interface_of("windows.py")
    del posix["cgroup_quotas"]  # Only its own module and its test call it.
    assert posix | {"at_fork": ""} == windows | {"at_fork": ""} and len(posix) > 40


@pytest.mark.parametrize("source", ["posix.cpp", "windows.cpp"])
def test_both_systems_define_all_of_the_kernels_header(source):
    declared = re.findall(r"^\w[^=({\n]* (\w+)\([^{]*?;", (NATIVE / "system.h").read_text(), re.M)
    defined = re.findall(r"^\w[^=({\n]* (\w+)\(", (NATIVE / "system" / source).read_text(), re.M)
    assert set(declared) - set(defined) == set() and len(declared) > 10


def test_local_files_load_nothing_that_urls_need(tmp_path):
    code = f"""
import sys, featstore
with featstore.Writer({str(tmp_path / "a")!r}) as writer:
    writer.write("a", [1])
assert featstore.open({str(tmp_path)!r})["a"].tolist() == [1]
assert not {{"asyncio", "fsspec", "featstore.storage.remote"}} & set(sys.modules)
"""
    ended = run_python(code)
    assert ended.returncode == 0, ended.stderr


@pytest.mark.parametrize(
    ("check", "text"),
    [
        (asks_where, "source.location.is_http"),
        (asks_where, "getattr(location, 'is_http')"),
        (asks_where, "def f():\n    from featstore.storage import remote"),
        (asks_where, "import featstore.storage.remote.client"),
        (asks_where, "name.startswith('s3://')"),
        (asks_system, "import fcntl"),
        (asks_system, "sys.platform == 'win32'"),
        (asks_system, "from os import name"),
        (asks_system, "platform.system()"),
        (asks_system, "os.replace(draft, path)"),
        (asks_system, "from os import pread"),
        (asks_system, "os.register_at_fork(before=f)"),
        (asks_system, "f'/proc/{pid}/fd'"),
    ],
)
def test_the_checks_see_each_way_round_them(check, text):
    assert check(text)
