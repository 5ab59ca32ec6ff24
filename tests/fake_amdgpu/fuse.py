"""Serves a FakeHost's /sys, /proc and /dev through FUSE, so that other processes get the driver's errors.

It speaks the kernel's protocol (linux/fuse.h) itself: the few requests needed take less code than
bringing libfuse onto a fresh machine would.
"""

import contextlib
import ctypes
import errno
import itertools
import json
import os
import select
import stat
import struct
import threading
import traceback
from collections import defaultdict
from pathlib import Path

from tests.fake_amdgpu import programs, tree
from tests.fake_amdgpu.folder import install_disk
from tests.fake_amdgpu.model import refusal

MOUNT = ".kernel"
RUN, BOOT = "run", "boot"  # control files: a command line as JSON, and a new boot id
PROGRAM = f"""\
#!/usr/bin/python3 -IS
import json, os, sys
control = os.open(os.environ["GPUFLEET_ROOT"] + "/{MOUNT}/{RUN}", os.O_RDWR)
os.write(control, json.dumps([os.path.basename(sys.argv[0]), sys.argv[1:]]).encode())
status, output, error = json.loads(os.pread(control, 65536, 0))
sys.stdout.write(output)
sys.stderr.write(error)
sys.exit(status)
"""
REQUEST = struct.Struct("<IIQQIIII")
REQUESTS = {
    **{1: "lookup", 3: "getattr", 4: "getattr", 5: "readlink", 14: "open", 15: "read", 16: "write"},
    **{18: "release", 25: "nothing", 26: "init", 27: "opendir", 28: "readdir", 29: "release"},
}
CONTROL = tree.File("", store=True)
UNANSWERED = (2, 36, 42)  # forget, interrupt, batch forget
DIRECT_IO = 1
MNT_DETACH = 2
FOLDER_SECONDS = 3600  # a path never changes its type, so the kernel may remember folders


class Server:
    def __init__(self, host):
        self.host = host
        self.paths, self.numbers = [None, ""], {"": 1}
        self.handles, self.kfd_handles = {}, {}
        self.counter = itertools.count(1)
        self.view = None
        host.changed = self.refresh
        self.refresh()

    def refresh(self):
        files = {**tree.render(self.host), RUN: CONTROL, BOOT: CONTROL}
        folders = defaultdict(set)
        for file in files:
            path = file
            while path:
                path, _, name = path.rpartition("/")
                folders[path].add(name)
        self.view = {**folders, **files}

    def serve(self, device, stop):
        while stop not in select.select([device, stop], [], [])[0]:
            try:
                request = os.read(device, 2**18)
            except (BlockingIOError, FileNotFoundError):
                continue  # the caller gave up
            except OSError:
                return  # unmounted
            _, opcode, unique, node, _, _, self.pid, _ = REQUEST.unpack_from(request)
            if opcode not in UNANSWERED:
                code, body = self._answer(opcode, self.paths[node], request[REQUEST.size :])
                with contextlib.suppress(FileNotFoundError):
                    os.write(device, struct.pack("<IiQ", 16 + len(body), -code, unique) + body)

    def _answer(self, opcode, path, body):
        if opcode not in REQUESTS:
            return errno.ENOSYS, b""
        try:
            return 0, getattr(self, f"on_{REQUESTS[opcode]}")(path, body)
        except OSError as error:
            return error.errno, b""
        except Exception:  # a caller that is left without an answer cannot even be killed
            traceback.print_exc()
            return errno.EIO, b""

    def _entry(self, path):
        entry = self.view.get(path)
        if entry is None:
            raise refusal(errno.ENOENT)
        return entry

    def _attributes(self, path):
        entry = self._entry(path)
        if path not in self.numbers:
            self.numbers[path] = len(self.paths)
            self.paths.append(path)
        if isinstance(entry, tree.File):
            mode = stat.S_IFREG | entry.mode
        else:
            mode = stat.S_IFLNK | 0o777 if isinstance(entry, tree.Link) else stat.S_IFDIR | 0o755
        return struct.pack("<6Q10I", self.numbers[path], 4096, 0, 0, 0, 0, 0, 0, 0, mode, 1, 0, 0, 0, 4096, 0)

    def _opened(self, content, flags=0):
        handle = next(self.counter)
        self.handles[handle] = content
        return handle, struct.pack("<QII", handle, flags, 0)

    def on_init(self, path, body):
        return struct.pack("<4I2HI", 7, 22, 0, 0, 16, 16, 2**16)

    def on_nothing(self, path, body):
        return b""

    def on_lookup(self, path, body):
        path = f"{path}/{body[:-1].decode()}".lstrip("/")
        attributes = self._attributes(path)
        seconds = FOLDER_SECONDS if isinstance(self._entry(path), set) else 0
        return struct.pack("<4Q2I", self.numbers[path], 0, seconds, 0, 0, 0) + attributes

    def on_getattr(self, path, body):
        return struct.pack("<Q2I", 0, 0, 0) + self._attributes(path)

    def on_readlink(self, path, body):
        return self._entry(path).target.encode()

    def on_open(self, path, body):
        entry = self._entry(path)
        if struct.unpack_from("<I", body)[0] & os.O_ACCMODE and not entry.store:
            raise refusal(errno.EACCES)
        handle, answer = self._opened(entry.text, DIRECT_IO)
        if path == "dev/kfd":  # like the real one, it blocks partitioning for as long as it is open
            self.kfd_handles[handle] = self.pid
            self.host.hold(self.pid, Path(f"/proc/{self.pid}/comm").read_text().strip())
        return answer

    def on_read(self, path, body):
        handle, offset, size = struct.unpack_from("<QQI", body)
        if self.handles[handle] is None:
            raise refusal(errno.EPERM)
        return self.handles[handle].encode()[offset : offset + size]

    def on_write(self, path, body):
        handle, _, size = struct.unpack_from("<QQI", body)
        text = body[-size:].decode()
        if path == RUN:
            self.handles[handle] = json.dumps(programs.run(self.host, *json.loads(text)))
        elif path == BOOT:
            self.host.boot(text.strip())
        else:
            tree.write(self.host, path, self._entry(path), text)
        return struct.pack("<II", size, 0)

    def on_release(self, path, body):
        (handle,) = struct.unpack_from("<Q", body)
        del self.handles[handle]
        if handle in self.kfd_handles:
            self.host.release(self.kfd_handles.pop(handle))
        return b""

    def on_opendir(self, path, body):
        return self._opened(sorted(self._entry(path)))[1]

    def on_readdir(self, path, body):
        handle, offset, size = struct.unpack_from("<QQI", body)
        listing = b""
        for position, name in enumerate(self.handles[handle][offset:], start=offset + 1):
            entry = struct.pack("<QQII", 1, position, len(name), 0) + name.encode()
            entry += bytes(-len(entry) % 8)
            if len(listing) + len(entry) > size:
                break
            listing += entry
        return listing


@contextlib.contextmanager
def mounted(host, root):
    """Makes `root` the host's root for as long as the block lasts. Needs root."""
    install_disk(host, root, PROGRAM)
    (root / MOUNT).mkdir()
    for folder in ("sys", "proc", "dev"):
        (root / folder).symlink_to(f"{MOUNT}/{folder}")
    libc = ctypes.CDLL(None, use_errno=True)
    with contextlib.ExitStack() as cleanup:
        device = os.open("/dev/fuse", os.O_RDWR | os.O_NONBLOCK)
        stop, stopper = os.pipe()
        for descriptor in (device, stop, stopper):
            cleanup.callback(os.close, descriptor)
        options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other".encode()
        if libc.mount(b"fake-amdgpu", bytes(root / MOUNT), b"fuse", ctypes.c_ulong(0), options):
            raise refusal(ctypes.get_errno())
        cleanup.callback(libc.umount2, bytes(root / MOUNT), MNT_DETACH)
        thread = threading.Thread(target=Server(host).serve, args=(device, stop), daemon=True)
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(os.write, stopper, b".")
        yield root
