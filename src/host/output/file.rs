//! A plugin's buffered output. A file is claimed when its first bytes are flushed.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{FileType, Mode, OFlags};

use super::claim::{RunStart, claim_output_file, open_stream};
use super::descriptor::{CheckedDescriptor, duplicate_program_descriptor};
use super::name::{OutputName, WriterProcess};
use super::stderr::Stderr;
use super::write_signals::write_blocking;

pub(crate) struct OutputFile {
    /// `None` once writing has failed.
    writer: Option<BufWriter<OutputSink>>,
    /// Set at most once, so that pointers to it stay valid.
    c_path: Option<CString>,
    write_sequence: Arc<WriteSequence>,
}

/// A sequence number that is odd while a write is in progress.
#[derive(Default)]
pub(crate) struct WriteSequence(AtomicU64);

impl WriteSequence {
    pub fn get_write_in_progress(&self) -> Option<u64> {
        Some(self.0.load(Ordering::Relaxed)).filter(|count| count % 2 == 1)
    }
}

struct OutputSink {
    target: OutputTarget,
    /// A forked child has a copy of its parent's buffer, and must not write that again.
    process_id: u32,
    write_sequence: Arc<WriteSequence>,
}

enum OutputTarget {
    Stderr,
    Unclaimed(Box<UnclaimedFile>),
    Open(OpenOutputFile),
}

struct UnclaimedFile {
    name: OutputName,
    writer: WriterProcess,
    run_start: RunStart,
    /// Closed just before the claim, so that the claim succeeds even at `RLIMIT_NOFILE`.
    reserved_descriptor: Option<CheckedDescriptor>,
}

struct OpenOutputFile {
    descriptor: CheckedDescriptor,
    path: PathBuf,
    was_linked: bool,
    /// The file's minimum size, unless another process has truncated it.
    expected_size: u64,
}

impl OpenOutputFile {
    fn new(file: File, path: PathBuf) -> io::Result<Self> {
        let descriptor = CheckedDescriptor::new(file)?;
        let was_linked = descriptor.get().is_some_and(|(_, status)| {
            status.st_nlink > 0 && FileType::from_raw_mode(status.st_mode).is_file()
        });
        Ok(Self { descriptor, path, was_linked, expected_size: 0 })
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some((file, status)) = self.descriptor.get() else {
            self.reopen().ok_or_else(|| io::Error::other("the program has closed it"))?;
            return self.write(bytes);
        };
        if self.was_linked && status.st_nlink == 0 {
            return Err(io::Error::other("it has been deleted"));
        }
        if self.was_linked && status.st_size.cast_unsigned() < self.expected_size {
            tracing::warn!("{:?} was truncated, so its earlier records are lost", self.path);
            crate::registry::notify_finding_listener();
            self.expected_size = 0;
        }
        let byte_count = write_blocking(file, Some(&status), bytes)?;
        self.expected_size += byte_count as u64;
        Ok(byte_count)
    }

    fn reopen(&mut self) -> Option<()> {
        if let Some(duplicate) = duplicate_program_descriptor(&self.path) {
            return self.descriptor.replace_if_same_file(duplicate);
        }
        let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let file = File::from(rustix::fs::open(&self.path, flags, Mode::empty()).ok()?);
        let _ = file.try_lock();
        self.descriptor.replace_if_same_file(file.into())
    }
}

impl OutputTarget {
    /// Claims the file on first use. Returns `None` for stderr.
    fn claim_file(&mut self) -> io::Result<Option<&mut OpenOutputFile>> {
        if let Self::Unclaimed(unclaimed) = self {
            unclaimed.reserved_descriptor = None;
            let (file, path) =
                claim_output_file(&unclaimed.name, &unclaimed.writer, unclaimed.run_start)?;
            tracing::debug!(?path, rank = unclaimed.writer.rank, "claimed output file");
            // Ignore the link count: the file may have been deleted since the claim.
            let was_linked = file.metadata()?.is_file();
            *self = Self::Open(OpenOutputFile { was_linked, ..OpenOutputFile::new(file, path)? });
        }
        Ok(if let Self::Open(file) = self { Some(file) } else { None })
    }

    fn get_path(&self) -> Option<&Path> {
        match self {
            Self::Stderr => None,
            Self::Unclaimed(unclaimed) => Some(&unclaimed.name.path),
            Self::Open(file) => Some(&file.path),
        }
    }
}

impl Write for OutputSink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.process_id != std::process::id() {
            return Ok(bytes.len());
        }
        self.write_sequence.0.fetch_add(1, Ordering::Relaxed);
        let outcome = self.target.claim_file().and_then(|file| match file {
            Some(file) => file.write(bytes),
            None => Stderr.write(bytes),
        });
        self.write_sequence.0.fetch_add(1, Ordering::Relaxed);
        outcome
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl OutputFile {
    pub fn stderr() -> Self {
        Self::with_target(OutputTarget::Stderr)
    }

    /// Opens a stream now. A regular file is not modified until it is claimed.
    pub fn new(name: &OutputName, writer: &WriterProcess, run_start: RunStart) -> io::Result<Self> {
        Ok(Self::with_target(match open_stream(name)? {
            Some(stream) => OutputTarget::Open(OpenOutputFile::new(stream, name.path.clone())?),
            None => OutputTarget::Unclaimed(Box::new(UnclaimedFile {
                name: name.clone(),
                writer: writer.clone(),
                run_start,
                reserved_descriptor: Some(CheckedDescriptor::reserve()?),
            })),
        }))
    }

    fn with_target(target: OutputTarget) -> Self {
        let write_sequence = Arc::default();
        let sink = OutputSink {
            target,
            process_id: std::process::id(),
            write_sequence: Arc::clone(&write_sequence),
        };
        Self {
            writer: Some(BufWriter::with_capacity(64 << 10, sink)),
            c_path: None,
            write_sequence,
        }
    }

    pub fn write_sequence(&self) -> Arc<WriteSequence> {
        Arc::clone(&self.write_sequence)
    }

    /// Claims the file, which determines its path. Returns `None` for stderr and after an error.
    pub fn claim_path(&mut self) -> Option<&CStr> {
        match self.writer.as_mut()?.get_mut().target.claim_file() {
            Ok(file) if self.c_path.is_none() => {
                self.c_path = CString::new(file?.path.as_os_str().as_bytes()).ok();
            }
            Ok(_) => {}
            Err(error) => self.close_after_error(&error),
        }
        self.c_path.as_deref()
    }

    /// Returns the output's path if nothing has been written, so that the file is unmodified.
    pub fn get_unclaimed_path(&self) -> Option<PathBuf> {
        let writer = self.writer.as_ref().filter(|writer| writer.buffer().is_empty())?;
        let OutputTarget::Unclaimed(unclaimed) = &writer.get_ref().target else {
            return None;
        };
        Some(unclaimed.name.get_rank_path(unclaimed.writer.rank))
    }

    /// Buffers `bytes`. Returns true if the buffer became non-empty, and so needs a later flush.
    ///
    /// A full disk or a closed pipe stops the output and leaves the application running.
    pub fn write(&mut self, bytes: &[u8], flush: bool) -> bool {
        let Some(writer) = &mut self.writer else { return false };
        let was_empty = writer.buffer().is_empty();
        if let Err(error) =
            writer.write_all(bytes).and_then(|()| if flush { writer.flush() } else { Ok(()) })
        {
            self.close_after_error(&error);
        }
        was_empty && self.writer.as_ref().is_some_and(|writer| !writer.buffer().is_empty())
    }

    fn close_after_error(&mut self, error: &io::Error) {
        // Use `into_parts`, because dropping a `BufWriter` retries the write.
        let Some((sink, _)) = self.writer.take().map(BufWriter::into_parts) else { return };
        let name = sink.target.get_path().map_or("stderr".into(), |path| format!("{path:?}"));
        tracing::error!("output to {name} has stopped: {error}");
        crate::registry::notify_finding_listener();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open_output(path: &Path) -> OutputFile {
        let writer = WriterProcess::default();
        let name = OutputName::new(path.to_str().unwrap(), &writer).unwrap();
        OutputFile::new(&name, &writer, RunStart::Standalone).unwrap()
    }

    #[test]
    fn a_full_disk_stops_the_output() {
        let mut full = open_output("/dev/full".as_ref());
        assert_eq!(full.claim_path(), Some(c"/dev/full"));
        full.write(b"line", true);
        assert_eq!(full.claim_path(), None);
    }

    #[test]
    fn an_earlier_file_is_replaced_only_at_the_first_record() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "earlier").unwrap();
        let mut output = open_output(file.path());
        output.write(b"", true);
        assert_eq!(std::fs::read(&file).unwrap(), b"earlier");
        assert_eq!(output.get_unclaimed_path().as_deref(), Some(file.path()));
        output.write(b"new", true);
        assert_eq!(std::fs::read(&file).unwrap(), b"new");
        assert_eq!(output.get_unclaimed_path(), None);
    }

    #[test]
    fn a_forked_child_does_not_write_its_parents_buffer() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut output = open_output(file.path());
        output.claim_path();
        output.write(b"once", false);
        // SAFETY: the child takes no lock, and ends with `_exit`.
        unsafe {
            let child = libc::fork();
            output.write(b"", true);
            if child == 0 {
                libc::_exit(0);
            }
            assert_eq!(libc::waitpid(child, &mut 0, 0), child);
        }
        assert_eq!(std::fs::read(file).unwrap(), b"once");
    }
}
