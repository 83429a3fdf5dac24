//! Claims an output file that no active run has written, including this process's own run.
//!
//! A file that is locked belongs to a running process. One that has changed since this run began,
//! or that the owner table lists, belongs to an active run. Any other is an earlier run's, and is
//! truncated at the first record. No file is ever deleted.

use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::Access;

use super::descriptor::duplicate_program_descriptor;
use super::name::{OutputName, WriterProcess, insert_name_suffix};
use super::owners::OutputOwnerTable;
use super::path::{ResolvedPath, create_private_file, open_owned_file};
use crate::host::run::run_id;

/// The run id of a trace or a capture is within this many bytes of its start.
const HEADER_BYTES: u64 = 1024;
/// Used if the output is the launcher's stdout or stderr, which no process may truncate.
const NEVER_REPLACE: RunStart = RunStart::At(0);

/// When the process's run started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunStart {
    /// The start time, in nanoseconds on the clock of the output's file system.
    At(i128),
    /// There is no enclosing run.
    Standalone,
}

/// Checks that the output is writable, modifies no file, and returns the run's start time.
pub(crate) fn check_output(name: &OutputName, writer: &WriterProcess) -> io::Result<RunStart> {
    let resolved = ResolvedPath::resolve(&name.path, get_effective_uid())?;
    if duplicate_program_descriptor(&resolved.path).is_some() {
        return Ok(NEVER_REPLACE);
    }
    resolved.validate_existing_file()?;
    if resolved.is_stream() {
        // Opening and closing a FIFO would give its reader EOF.
        rustix::fs::access(&name.path, Access::WRITE_OK)?;
        return Ok(RunStart::Standalone);
    }
    if name.path.as_os_str().as_bytes().ends_with(b"/") {
        return Err(io::Error::other("the path names a directory, not a file"));
    }
    let path = name.get_rank_path(writer.rank);
    let previous = match path == name.path {
        true => match File::options().append(true).open(resolved.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            file => Some(file?),
        },
        false => open_owned_file(&path, &mut File::options()),
    };
    let previous = previous.map(|file| file.metadata()).transpose()?.as_ref().map(get_change_time);
    // Read the time from a probe file: a file server has its own clock, whose resolution may be 1
    // s.
    loop {
        let probe = tempfile::tempfile_in(&name.base_directory).and_then(|probe| probe.metadata());
        match (probe.map(|probe| get_change_time(&probe)), previous) {
            (Ok(now), _) if Some(now) == previous => std::thread::sleep(Duration::from_millis(1)),
            (Ok(now), _) => return Ok(RunStart::At(now)),
            (Err(_), Some(previous)) => return Ok(RunStart::At(previous + 1)),
            (Err(error), None) => {
                rustix::fs::access(&name.base_directory, Access::WRITE_OK)?;
                return Err(error);
            }
        }
    }
}

/// Opens the output if it is a pipe, a device or one of the program's descriptors: opening those
/// destroys nothing, and a pipe's reader waits for it. For a file, only checks its directory.
pub(super) fn open_stream(name: &OutputName) -> io::Result<Option<File>> {
    // `claim_output_file` reports an untrusted path, and selects another name.
    let Ok(resolved) = ResolvedPath::resolve(&name.path, get_effective_uid()) else {
        return Ok(None);
    };
    if let Some(descriptor) = duplicate_program_descriptor(&resolved.path) {
        return Ok(Some(descriptor.into()));
    }
    if resolved.is_stream() && resolved.validate_existing_file().is_ok() {
        return resolved.open().map(Some);
    }
    match resolved.path.metadata() {
        Ok(status) if status.is_dir() => Err(io::Error::from_raw_os_error(libc::EISDIR)),
        Ok(_) => Ok(None),
        Err(_) => Ok(rustix::fs::access(&name.base_directory, Access::WRITE_OK).map(|()| None)?),
    }
}

/// Opens the process's output file, empty and locked, and returns it with its path.
pub(super) fn claim_output_file(
    name: &OutputName,
    writer: &WriterProcess,
    run_start: RunStart,
) -> io::Result<(File, PathBuf)> {
    let directory =
        ResolvedPath::resolve(name.path.parent().unwrap_or(&name.path), get_effective_uid())?;
    if name.path.parent() != Some(&name.base_directory) {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(directory.path)?;
    }
    // The application may have run for a long time, so an untrusted file is not fatal: use another
    // name in the same directory.
    let resolved = ResolvedPath::resolve(&name.path, get_effective_uid())
        .and_then(|resolved| resolved.validate_existing_file().map(|()| resolved));
    let resolved = resolved.inspect_err(|error| tracing::warn!("{error}")).ok();
    let path = name.get_rank_path(writer.rank);
    let file = match path == name.path {
        true => resolved.map(|resolved| resolved.open()).transpose()?,
        false => {
            create_private_file(&path).ok().or_else(|| open_owned_file(&path, &mut File::options()))
        }
    };
    if let Some(file) = file
        && try_take_ownership(&file, &path, writer, run_start)?
    {
        return Ok((file, path));
    }
    // `O_EXCL` keeps the names unique even if two hosts have the same process id.
    for attempt in 1.. {
        let suffix = if attempt == 1 { String::new() } else { format!("-{attempt}") };
        let path = insert_name_suffix(&path, &format!("{}{suffix}", writer.process_id));
        match create_private_file(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            file => {
                let file = file?;
                let _ = file.try_lock();
                return Ok((file, path));
            }
        }
    }
    unreachable!("some `attempt` names no existing file")
}

/// Locks and truncates `file`, unless it belongs to a run that may be active.
fn try_take_ownership(
    file: &File,
    path: &Path,
    writer: &WriterProcess,
    run_start: RunStart,
) -> io::Result<bool> {
    // Some cluster file systems have no locks; only the other checks apply there.
    if run_start == NEVER_REPLACE || matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
        return Ok(false);
    }
    let status = file.metadata()?;
    // Do not truncate an empty file: a truncated file is written to disk when it is closed.
    if status.len() > 0 {
        if matches!(run_start, RunStart::At(start) if get_change_time(&status) >= start)
            || OutputOwnerTable::open().is_some_and(|owners| owners.contains(&status))
            || writer.rank.is_none() && run_id::is_from_another_host(&read_header(path))
        {
            return Ok(false);
        }
        file.set_len(0)?;
    }
    if let (RunStart::At(_), Some(leader)) = (run_start, writer.leader)
        && let Some(Err(error)) =
            OutputOwnerTable::open().map(|mut table| table.insert(&status, leader))
    {
        tracing::debug!(?path, %error, "cannot record the owner of an output file");
    }
    Ok(true)
}

/// Empty if the file cannot be read.
fn read_header(path: &Path) -> Vec<u8> {
    let mut header = Vec::new();
    let _ = File::open(path).and_then(|file| file.take(HEADER_BYTES).read_to_end(&mut header));
    header
}

fn get_effective_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

fn get_change_time(file: &Metadata) -> i128 {
    i128::from(file.ctime()) * 1_000_000_000 + i128::from(file.ctime_nsec())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    struct TestDirectory(tempfile::TempDir);

    impl TestDirectory {
        fn new() -> Self {
            Self(tempfile::tempdir().unwrap())
        }

        fn create_output_name(&self, template: &str, writer: &WriterProcess) -> OutputName {
            OutputName::new(self.0.path().join(template).to_str().unwrap(), writer).unwrap()
        }

        fn start_run(&self, writer: &WriterProcess) -> RunStart {
            check_output(&self.create_output_name("out.txt", writer), writer).unwrap()
        }

        fn write_output(&self, writer: &WriterProcess, run_start: RunStart, text: &str) -> File {
            let (mut file, _) =
                claim_output_file(&self.create_output_name("out.txt", writer), writer, run_start)
                    .unwrap();
            file.write_all(text.as_bytes()).unwrap();
            file
        }

        fn describe_files(&self) -> String {
            let describe = |entry: io::Result<fs::DirEntry>| {
                let entry = entry.unwrap();
                let text = fs::read_to_string(entry.path()).unwrap();
                format!("{}={text}", entry.file_name().display())
            };
            let mut files: Vec<_> = fs::read_dir(&self.0).unwrap().map(describe).collect();
            files.sort();
            files.join(" ")
        }
    }

    fn create_rank_writer(rank: u32) -> WriterProcess {
        WriterProcess { process_id: 7, host_name: "host".into(), rank: Some(rank), leader: None }
    }

    #[test]
    fn run_replaces_only_the_file_of_an_earlier_run() {
        let (directory, writer) = (TestDirectory::new(), create_rank_writer(0));
        directory.write_output(&writer, RunStart::Standalone, "earlier");
        let run = directory.start_run(&writer);
        assert_eq!(directory.describe_files(), "out.txt=earlier");

        let running = directory.write_output(&writer, run, "first");
        directory.write_output(&writer, RunStart::Standalone, "meanwhile");
        running.unlock().unwrap();
        directory.write_output(&writer, run, "after");
        assert_eq!(
            directory.describe_files(),
            "out.7-2.txt=after out.7.txt=meanwhile out.txt=first"
        );
    }

    #[test]
    fn late_launcher_keeps_the_files_of_finished_ranks() {
        let directory = TestDirectory::new();
        for text in ["earlier", "new"] {
            for writer in [create_rank_writer(2), create_rank_writer(0), create_rank_writer(1)] {
                directory
                    .write_output(&writer, directory.start_run(&writer), text)
                    .unlock()
                    .unwrap();
            }
        }
        assert_eq!(directory.describe_files(), "out.rank1.txt=new out.rank2.txt=new out.txt=new");
    }

    #[test]
    fn run_keeps_the_other_files_of_an_earlier_run() {
        let directory = TestDirectory::new();
        let running = [0, 0, 1].map(|rank| {
            directory.write_output(&create_rank_writer(rank), RunStart::Standalone, "old")
        });
        running.iter().for_each(|file| file.unlock().unwrap());
        directory.write_output(&create_rank_writer(0), RunStart::Standalone, "new");
        assert_eq!(directory.describe_files(), "out.7.txt=old out.rank1.txt=old out.txt=new");
    }

    #[test]
    fn a_process_without_a_rank_keeps_the_file_of_another_host() {
        let (directory, remote_header) = (TestDirectory::new(), "aqlhook-run/other host/x/1.2");
        fs::write(directory.0.path().join("out.txt"), remote_header).unwrap();
        directory.write_output(
            &WriterProcess { rank: None, ..create_rank_writer(0) },
            RunStart::Standalone,
            "new",
        );
        assert_eq!(directory.describe_files(), format!("out.7.txt=new out.txt={remote_header}"));
    }

    #[test]
    fn symlink_at_a_rank_path_is_not_followed() {
        let directory = TestDirectory::new();
        fs::write(directory.0.path().join("victim"), "whole").unwrap();
        std::os::unix::fs::symlink("victim", directory.0.path().join("out.rank1.txt")).unwrap();
        directory.write_output(&create_rank_writer(1), RunStart::Standalone, "new");
        assert_eq!(
            directory.describe_files(),
            "out.rank1.7.txt=new out.rank1.txt=whole victim=whole"
        );
    }

    #[test]
    fn untrusted_file_fails_the_check_and_is_skipped_by_the_claim() {
        let (directory, writer) = (TestDirectory::new(), create_rank_writer(0));
        let path = |name: &str| directory.0.path().join(name);
        fs::set_permissions(&directory.0, std::os::unix::fs::PermissionsExt::from_mode(0o1777))
            .unwrap();
        fs::write(path("victim"), "whole").unwrap();
        fs::hard_link(path("victim"), path("out.txt")).unwrap();
        assert!(check_output(&directory.create_output_name("out.txt", &writer), &writer).is_err());
        let file = directory.write_output(&writer, RunStart::Standalone, "new");
        assert_eq!(directory.describe_files(), "out.7.txt=new out.txt=whole victim=whole");
        assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o600);
    }

    #[test]
    fn only_directories_with_a_placeholder_are_created() {
        let (directory, writer) = (TestDirectory::new(), create_rank_writer(1));
        assert!(
            check_output(&directory.create_output_name("missing/%r/out", &writer), &writer)
                .is_err()
        );
        let name = directory.create_output_name("%h/%r/out", &writer);
        let (_, path) =
            claim_output_file(&name, &writer, check_output(&name, &writer).unwrap()).unwrap();
        assert_eq!(path, directory.0.path().join("host/1/out"));
        assert_eq!(directory.0.path().join("host").metadata().unwrap().mode() & 0o777, 0o700);
    }
}
