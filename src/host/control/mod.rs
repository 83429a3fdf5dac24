//! The control socket, through which `aqlhook ctl` lists, pauses and commands a process's plugins.
//!
//! A request is a list of NUL-terminated arguments. A response is `+` (success) or `-` (error),
//! followed by text. Each ends when its sender shuts down the connection. `socket` creates and
//! finds the socket, and `requests` executes a request.

mod requests;
mod socket;

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

pub use requests::PluginEntry;

use crate::executor::spawn_thread;

/// The timeout for a client's I/O, and for a plugin's response.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 1 << 20;

/// A connection to one process, for one request.
pub struct ControlConnection(UnixStream);

impl ControlConnection {
    /// Connects to `process_id`. Returns `None` if that process runs no plugins.
    pub fn open(process_id: u32) -> io::Result<Option<Self>> {
        Ok(socket::connect_to_process(process_id)?.map(Self))
    }

    /// Sends `arguments`, which start with `list`, `enable`, `disable` or a plugin's name. Returns
    /// the response or the error text.
    pub fn send_request(mut self, arguments: &[String]) -> Result<String, String> {
        let request: String = arguments.iter().flat_map(|argument| [argument, "\0"]).collect();
        if request.len() > MAX_REQUEST_BYTES {
            return Err(format!("the request is longer than {MAX_REQUEST_BYTES} bytes"));
        }
        let mut exchange = || {
            set_timeouts(&self.0, REQUEST_TIMEOUT + REQUEST_TIMEOUT / 2)?;
            self.0.write_all(request.as_bytes())?;
            self.0.shutdown(Shutdown::Write)?;
            io::read_to_string(&self.0)
        };
        let response = exchange().map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => {
                "the request timed out; a stopped process executes it when it resumes".into()
            }
            _ => format!("the request failed: {error}"),
        })?;
        match response.split_at_checked(1) {
            Some(("+", text)) => Ok(text.into()),
            Some((_, text)) => Err(text.into()),
            None => Err("the process exited before it responded".into()),
        }
    }
}

/// Starts a thread that serves requests until the process exits.
pub fn start_server(entries: Vec<PluginEntry>) -> io::Result<()> {
    let (listener, entries) = (socket::ControlListener::new()?, Arc::new(entries));
    let accept = move || {
        loop {
            match listener.accept() {
                Ok(Some(client)) => {
                    // One thread per request, so that a blocked client or plugin delays no other.
                    let entries = Arc::clone(&entries);
                    let _ = spawn_thread("aqlhook-request", move || {
                        _ = handle_connection(client, &entries)
                    });
                }
                Ok(None) => return,
                // Temporarily out of descriptors or memory.
                Err(_) => std::thread::sleep(Duration::from_millis(100)),
            }
        }
    };
    spawn_thread("aqlhook-control", accept).map(drop)
}

fn handle_connection(mut client: UnixStream, entries: &[PluginEntry]) -> io::Result<()> {
    set_timeouts(&client, REQUEST_TIMEOUT)?;
    let request = io::read_to_string((&client).take(MAX_REQUEST_BYTES as u64))?;
    // A request without a final NUL was truncated.
    let Some(arguments) = request.strip_suffix('\0') else { return Ok(()) };
    let arguments: Vec<_> = arguments.split('\0').collect();
    tracing::debug!(?arguments, "received control request");
    let result = requests::handle_request(entries, &arguments, REQUEST_TIMEOUT);
    tracing::debug!(?arguments, error = result.as_ref().err(), "handled control request");
    let response = match result {
        Ok(text) => format!("+{text}"),
        Err(text) => format!("-{text}"),
    };
    client.write_all(response.as_bytes())?;
    // `close` is not enough: a child that was forked meanwhile also has the descriptor.
    client.shutdown(Shutdown::Both)
}

fn set_timeouts(stream: &UnixStream, timeout: Duration) -> io::Result<()> {
    stream.set_read_timeout(Some(timeout))?;
    stream.set_write_timeout(Some(timeout))
}
