//! The table of output files that this user's active runs have written on this host.
//!
//! A file lock ends with its process, but a run may continue, as a script does between two
//! programs. Each line of the table is `LEADER DEVICE:INODE`, and is valid while `LEADER` is
//! running.

use std::fs::{File, Metadata, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::path::{create_private_file, open_owned_file};
use super::write_signals;
use crate::host::run::process::ProcessIdentity;

/// The holder of the table's lock may be stopped or preempted, and a callback waits for the claim.
const LOCK_TIMEOUT: Duration = Duration::from_millis(20);
const LOCK_RETRY_DELAY: Duration = Duration::from_millis(1);

pub(super) struct OutputOwnerTable {
    file: File,
    /// The valid lines.
    lines: String,
    /// Whether `file` is locked, which rewriting it requires.
    is_locked: bool,
}

impl OutputOwnerTable {
    /// `None` if the table cannot be opened; then only locks and change times protect outputs.
    pub fn open() -> Option<Self> {
        let path = format!("/dev/shm/aqlhook-outputs-{}", rustix::process::geteuid().as_raw());
        Self::open_path(path.as_ref())
    }

    fn open_path(path: &Path) -> Option<Self> {
        drop(create_private_file(path));
        let mut file = open_owned_file(path, File::options().read(true))?;
        let deadline = Instant::now() + LOCK_TIMEOUT;
        let is_locked = loop {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    std::thread::sleep(LOCK_RETRY_DELAY);
                }
                outcome => break outcome.is_ok(),
            }
        };
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok()?;
        let (text, mut is_running) = (String::from_utf8_lossy(&bytes), FxHashMap::default());
        let is_valid = |line: &&str| {
            let leader = line.split(' ').next().unwrap_or_default().to_owned();
            *is_running.entry(leader).or_insert_with_key(|leader| {
                ProcessIdentity::parse(leader).is_some_and(|leader| leader.is_running())
            })
        };
        let lines = text.split_inclusive('\n').filter(is_valid).collect();
        Some(Self { file, lines, is_locked })
    }

    pub fn contains(&self, output: &Metadata) -> bool {
        self.lines.contains(&format_file_field(output))
    }

    /// Adds `output` for as long as `leader` runs, and removes the lines of runs that have ended.
    pub fn insert(&mut self, output: &Metadata, leader: ProcessIdentity) -> io::Result<()> {
        let mut text = format!("{leader}{}", format_file_field(output));
        self.lines += &text;
        if self.is_locked {
            self.file.set_len(0)?;
            text.clone_from(&self.lines);
        }
        write_signals::with_write_signals_blocked(
            || self.file.write_all(text.as_bytes()),
            Result::is_err,
        )
    }
}

impl Drop for OutputOwnerTable {
    fn drop(&mut self) {
        // Closing is not enough if another thread has forked meanwhile.
        let _ = self.file.unlock();
    }
}

fn format_file_field(output: &Metadata) -> String {
    format!(" {}:{}\n", output.dev(), output.ino())
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_file_is_owned_until_its_leader_exits() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("table");
        let open_table = || OutputOwnerTable::open_path(&path).unwrap();
        let outputs = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let [first, second] = outputs.each_ref().map(|file| file.metadata().unwrap());
        let mut leader = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        open_table()
            .insert(&first, ProcessIdentity::from_process_id(leader.id()).unwrap())
            .unwrap();
        assert!(open_table().contains(&first));
        assert!(!open_table().contains(&second));

        leader.wait().unwrap();
        assert!(!open_table().contains(&first));
        let this_process = ProcessIdentity::from_process_id(std::process::id()).unwrap();
        open_table().insert(&second, this_process).unwrap();
        assert_eq!(std::fs::read_to_string(&path).unwrap().lines().count(), 1);
    }
}
