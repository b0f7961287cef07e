"""`keeper.py OWNER_PID PID_FILE COMMAND...` runs a daemon and stays the ancestor of all that it spawns.

Job steps and detached jobs leave their parent and session. As a subreaper, the keeper inherits them,
and kills them on SIGTERM or when the test run dies without cleaning up.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from pathlib import Path

import psutil

PR_SET_CHILD_SUBREAPER = 36


def kill_descendants():
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def follow(owner):
    with contextlib.suppress(psutil.NoSuchProcess):
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            if signal.sigtimedwait([signal.SIGTERM], 2):
                break
    kill_descendants()


def main(owner_pid, pid_file, *argv):
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # A handler would not run if the signal came just before the main thread began to wait.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    owner = psutil.Process(int(owner_pid))
    # Python ignores these two, and jobs would inherit that.
    ignored = [signal.SIGPIPE, signal.SIGXFSZ]
    pid = os.posix_spawnp(argv[0], argv, os.environ, setsigdef=ignored, setsigmask=[])
    Path(pid_file).write_text(str(pid))
    threading.Thread(target=follow, args=[owner], daemon=True).start()
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
