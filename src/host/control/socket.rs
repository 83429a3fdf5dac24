//! A Unix socket without a directory entry, so that no other user can replace it and no file
//! remains.
//!
//! The process keeps a descriptor of the unlinked file, and a client connects through
//! `/proc/PID/fd`, which the kernel restricts to the same user. Both sides also check the peer's
//! uid.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};

use rustix::fs::{Mode, OFlags};
use rustix::net::sockopt::socket_peercred;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;

use crate::host::output::descriptor::CheckedDescriptor;

const SOCKET_NAME: &str = "aqlhook-control";

pub(super) struct ControlListener {
    socket: CheckedDescriptor,
    _file: CheckedDescriptor,
}

impl ControlListener {
    pub fn new() -> io::Result<Self> {
        let open_path =
            |path: &_| rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let directory =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir()?;
        // The directory's own path may be too long for a socket address.
        let directory_descriptor = open_path(directory.path())?;
        let path = format!("/proc/self/fd/{}/{SOCKET_NAME}", directory_descriptor.as_raw_fd());
        let socket = CheckedDescriptor::new(UnixListener::bind(&path)?)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        Ok(Self { socket, _file: CheckedDescriptor::new(open_path(path.as_ref())?)? })
    }

    /// Waits for a client with the same uid. Returns `None` if the application closed the socket.
    pub fn accept(&self) -> io::Result<Option<UnixStream>> {
        // Check the descriptor each time: the application may reuse its number for another
        // listener.
        while let Some((socket, _)) = self.socket.get() {
            let client = rustix::net::accept_with(socket, SocketFlags::CLOEXEC)?;
            if socket_peercred(&client).is_ok_and(|peer| peer.uid == geteuid()) {
                return Ok(Some(client.into()));
            }
        }
        Ok(None)
    }
}

/// Returns `None` if `process_id` has no control socket of its own.
pub(super) fn connect_to_process(process_id: u32) -> io::Result<Option<UnixStream>> {
    let suffix = format!("/{SOCKET_NAME} (deleted)");
    for descriptor in fs::read_dir(format!("/proc/{process_id}/fd"))?.flatten() {
        let path = descriptor.path();
        if !path
            .read_link()
            .is_ok_and(|target| target.as_os_str().as_bytes().ends_with(suffix.as_bytes()))
        {
            continue;
        }
        // Non-blocking, so that `connect` returns even if the process never calls `accept`.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        rustix::net::connect(&socket, &SocketAddrUnix::new(&path)?)?;
        let peer = socket_peercred(&socket)?;
        if peer.uid != geteuid() {
            return Err(ErrorKind::PermissionDenied.into());
        }
        // A forked child has its parent's descriptors.
        if peer.pid.as_raw_pid().cast_unsigned() == process_id {
            let stream = UnixStream::from(socket);
            stream.set_nonblocking(false)?;
            return Ok(Some(stream));
        }
    }
    Ok(None)
}
