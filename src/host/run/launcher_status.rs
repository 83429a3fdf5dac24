//! Status messages from the processes of a run to `aqlhook run`.
//!
//! Each message is a datagram that is sent immediately, so that it survives `_exit`. The socket is
//! abstract: it leaves no file, and the program inherits no descriptor. Any user can see its name,
//! so a datagram is accepted only with a secret from the program's environment.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::rand::{GetRandomFlags, getrandom};

/// Contains a space-separated `NAME/SECRET` for each ancestor launcher of the process.
pub const ADDRESSES_VARIABLE: &str = "AQLHOOK_RUN";

const MESSAGE_LOADED: char = 'L';
const MESSAGE_FINDING: char = 'F';
/// Followed by a plugin's name. Omits the cause, because any user can bind a freed socket name.
const MESSAGE_START_FAILED: char = 'N';
/// Sent after the last [`MESSAGE_START_FAILED`] of a process.
const MESSAGE_STARTED: char = 'S';
/// Exceeds the socket's capacity, and bounds the loop if another user floods the socket.
const MAX_DATAGRAMS_PER_RECEIVE: usize = 4096;
/// How long a process waits for a launcher that is stopped, and whose socket is full.
const SEND_TIMEOUT: Duration = Duration::from_secs(1);

/// The status that a launcher has received.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RunStatus {
    /// Some process has loaded the tool library.
    pub is_loaded: bool,
    /// Some plugin has failed, or has counted a finding.
    pub has_finding: bool,
}

/// The launcher's receiving socket.
pub struct StatusListener {
    socket: UnixDatagram,
    name: String,
    secret: String,
    status: RunStatus,
    has_started: bool,
    failed_plugins: BTreeSet<String>,
}

impl StatusListener {
    /// Listens under a new name.
    pub fn new() -> io::Result<Self> {
        let random = || {
            let mut bytes = [0; 16];
            getrandom(&mut bytes, GetRandomFlags::empty()).map(|_| u128::from_ne_bytes(bytes))
        };
        let (name, secret) = (format!("aqlhook-{:x}", random()?), format!("{:x}", random()?));
        let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            name,
            secret,
            status: RunStatus::default(),
            has_started: false,
            failed_plugins: BTreeSet::new(),
        })
    }

    /// Returns this listener's entry for [`ADDRESSES_VARIABLE`].
    pub fn address(&self) -> String {
        format!("{}/{}", self.name, self.secret)
    }

    /// Receives the pending messages without blocking, and returns the accumulated status.
    pub fn receive_status(&mut self) -> RunStatus {
        let mut datagram = [0; 4096];
        for _ in 0..MAX_DATAGRAMS_PER_RECEIVE {
            let Ok(length) = self.socket.recv(&mut datagram) else { break };
            if let Some([kind, text @ ..]) = datagram[..length].strip_prefix(self.secret.as_bytes())
            {
                self.status.is_loaded = true;
                match char::from(*kind) {
                    MESSAGE_FINDING => self.status.has_finding = true,
                    MESSAGE_START_FAILED => {
                        _ = self.failed_plugins.insert(String::from_utf8_lossy(text).into())
                    }
                    MESSAGE_STARTED => self.has_started = true,
                    _ => {}
                }
            }
        }
        self.status
    }

    /// The plugins that failed to start in any process. `None` until a process has tried them all.
    pub fn failed_plugins(&self) -> Option<&BTreeSet<String>> {
        self.has_started.then_some(&self.failed_plugins)
    }
}

impl AsFd for StatusListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Reports to the launchers that the tool library is loaded, and later the first finding.
pub fn report_to_launchers() {
    static ADDRESSES: OnceLock<String> = OnceLock::new();
    static HAS_SENT_FINDING: AtomicBool = AtomicBool::new(false);
    let addresses =
        || ADDRESSES.get_or_init(|| std::env::var(ADDRESSES_VARIABLE).unwrap_or_default());
    send_loaded_status(addresses());
    crate::host::set_finding_listener(|| {
        // Set the flag after sending: a second thread with a finding may be about to exit the
        // process.
        if !HAS_SENT_FINDING.load(Ordering::Relaxed) {
            let addresses = ADDRESSES.get().map_or("", String::as_str);
            HAS_SENT_FINDING
                .store(send_status(addresses, MESSAGE_FINDING).is_ok(), Ordering::Relaxed);
        }
    });
}

/// Reports the tool library as loaded, which suppresses these launchers' not-loaded diagnostic.
pub fn send_loaded_status(addresses: &str) {
    let _ = send_status(addresses, MESSAGE_LOADED);
}

/// Reports that this process has started all its plugins except `failed_plugins`.
pub fn send_started_status<'a>(failed_plugins: impl Iterator<Item = &'a str>) {
    let addresses = std::env::var(ADDRESSES_VARIABLE).unwrap_or_default();
    for name in failed_plugins {
        let _ = send_status(&addresses, format_args!("{MESSAGE_START_FAILED}{name}"));
    }
    let _ = send_status(&addresses, MESSAGE_STARTED);
}

fn send_status(addresses: &str, kind: impl std::fmt::Display) -> io::Result<()> {
    for (name, secret) in addresses.split(' ').filter_map(|address| address.split_once('/')) {
        let socket = UnixDatagram::unbound()?;
        socket.set_write_timeout(Some(SEND_TIMEOUT))?;
        let address = SocketAddr::from_abstract_name(name)?;
        // Fails if the launcher has stopped listening or is on another host.
        let _ = socket.send_to_addr(format!("{secret}{kind}").as_bytes(), &address);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn status_reaches_every_launcher_and_requires_the_secret() {
        let (mut outer, mut inner) =
            (StatusListener::new().unwrap(), StatusListener::new().unwrap());
        send_status(&format!("{}/guess", outer.name), MESSAGE_FINDING).unwrap();
        assert_eq!(outer.receive_status(), RunStatus::default());
        send_loaded_status(&outer.address());
        assert_eq!(outer.receive_status(), RunStatus { is_loaded: true, has_finding: false });
        send_status(&format!("gone/0 {} {}", outer.address(), inner.address()), MESSAGE_FINDING)
            .unwrap();
        assert!(outer.receive_status().has_finding && inner.receive_status().has_finding);
    }
}
