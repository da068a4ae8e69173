"""Refusing a store that other users of this host could reach, where no gate can keep them out.

Whoever is logged in now says nothing of who will be, so an account counts as much as a process.
It does not in a container that runs nothing through which to log in, whose image merely has one.
"""

import glob
import os
import pwd
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress

from torchcrew.errors import UsageError
from torchcrew.system import gate

# The ids of people's accounts. Lower ones are the system's services, and the rest are `nobody`.
_PEOPLE = range(501 if sys.platform == "darwin" else 1000, 2**31 - 1)
_NOBODY = 65534
_NO_SHELLS = ("nologin", "false")
_LOGIN_SERVICES = {"launchd", "systemd", "init", "sshd", "dropbear", "getty", "agetty"}
_NSSWITCH = "/etc/nsswitch.conf"
_LOCAL_SOURCES = {"files", "compat", "systemd", "db", "altfiles", "extrausers"}
_MAC_DIRECTORIES = "/Library/Preferences/OpenDirectory/Configurations/*/*.plist"


def refuse_open_store(env: Mapping[str, str]) -> None:
    if env.get("TORCHCREW_OPEN_STORE") == "1" or gate.is_possible():
        return
    if who := next(_others(), None):
        raise UsageError(
            f"{who}, and its system cannot keep other users out of torch's store, through which "
            "they could run code in the ranks. Use a host of your own or Linux 4.5 or later, or if "
            "you trust all who can log in here, set TORCHCREW_OPEN_STORE=1"
        )


def _others() -> Iterator[str]:
    import psutil

    processes = [each.info for each in psutil.process_iter(["uids", "name"])]
    for process in processes:
        if (uids := process["uids"]) and _is_another_person(uids.real):
            yield f"another user (uid {uids.real}) runs programs on this host"
    if _LOGIN_SERVICES.isdisjoint(process["name"] for process in processes):
        return
    for source in _directory_services():  # They need not list their accounts.
        yield f"this host takes accounts from a directory service ({source})"
    for account in pwd.getpwall():
        if _is_another_person(account.pw_uid) and not account.pw_shell.endswith(_NO_SHELLS):
            yield f"another user ({account.pw_name}) has an account on this host"


def _directory_services() -> Iterator[str]:
    yield from (os.path.basename(os.path.dirname(path)) for path in glob.glob(_MAC_DIRECTORIES))
    with suppress(OSError), open(_NSSWITCH, errors="replace") as file:
        for line in re.findall(r"(?m)^\s*passwd(?:_compat)?\s*:([^#\n]*)", file.read()):
            yield from sorted(set(re.sub(r"\[.*?\]", " ", line).split()) - _LOCAL_SOURCES)


def _is_another_person(uid: int) -> bool:
    return uid in _PEOPLE and uid not in (os.getuid(), os.geteuid(), _NOBODY)
