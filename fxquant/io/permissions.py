"""Giving a draft the owner, group and permissions of the file that it replaces."""

import contextlib
import os
import stat
from pathlib import Path

_ACCESS_LIST = "system.posix_acl_access"


def copy_permissions(earlier: Path, draft: int) -> list[str]:
    """Onto the open file `draft`. Returns which of "owner" and "group" this process may not give away."""
    if not hasattr(os, "fchown"):  # on Windows, a file has its folder's permissions
        return []
    wanted = earlier.stat()
    # One at a time: any member of a group may give a file to it, but only root may change the owner.
    for owner, group in ((-1, wanted.st_gid), (wanted.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(draft, owner, group)
    got, mode = os.fstat(draft), wanted.st_mode & 0o777
    lost = ["owner"] * (got.st_uid != wanted.st_uid) + ["group"] * (got.st_gid != wanted.st_gid)
    if "group" in lost:  # the new group gets no more than its members had as "others"
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if hasattr(os, "listxattr"):
        _copy_attributes(earlier, draft)
    os.fchmod(draft, mode)
    return lost


def _copy_attributes(earlier: Path, draft: int) -> None:
    """Extended attributes, which hold access lists. Not every file system has them, or lets us set each."""
    with contextlib.suppress(OSError):
        os.removexattr(draft, _ACCESS_LIST)  # the folder's default, which the earlier file may have shed
    with contextlib.suppress(OSError):
        for name in os.listxattr(earlier):
            with contextlib.suppress(OSError):
                os.setxattr(draft, name, os.getxattr(earlier, name))
