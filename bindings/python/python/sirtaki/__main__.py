"""The `sirtaki` command."""

from __future__ import annotations

import os
import shutil
import signal
import sys
import sysconfig
from collections.abc import Sequence
from typing import NoReturn

from sirtaki import _native


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.argv[0]), os.environ.get("PATH", "")]
    program = shutil.which("sirtaki", path=os.pathsep.join(filter(None, folders)))
    if program is None:
        sys.exit("sirtaki: the command starts copies of itself; put the folder that pip installed it to in PATH")
    # Python has changed these two, and ranks would inherit the second.
    for number in (signal.SIGINT, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    sys.exit(_native.main(os.path.abspath(program), ["sirtaki", *(sys.argv[1:] if arguments is None else arguments)]))


if __name__ == "__main__":
    main()
