//! Predicts whether an `exec` will succeed, by making the kernel's checks. Nothing here allocates.
//!
//! `finish` must run before a successful `exec`, and must not run before a failing one. A format
//! that is not recognised counts as a failure, because outputs are durable without `finish`.

use std::ffi::{CStr, c_char, c_int};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use object::elf::{self, FileHeader64, ProgramHeader64};
use object::{LittleEndian as LE, pod};
use rustix::fs::{Access, AtFlags, FileType, Mode, OFlags, accessat, openat, statat};
use rustix::process::{Resource, getrlimit};

/// The kernel's limit on scripts that name another script as their interpreter.
const MAX_INTERPRETER_DEPTH: u32 = 5;
/// The kernel's `BINPRM_BUF_SIZE`.
const BINPRM_BUF_SIZE: usize = 256;
/// The kernel's `MAX_ARG_STRLEN`, which is also its lowest limit on the total.
const MAX_ARG_STRLEN: u64 = 128 << 10;
const MAX_TOTAL_SIZE: u64 = 6 << 20;

#[derive(PartialEq)]
enum ExecPrediction {
    Success,
    /// `ENOEXEC`, after which `execvp` passes the file to the shell.
    UnknownFormat,
    Failure,
}

/// Whether the arguments and the environment are within the limits that `E2BIG` reports.
///
/// # Safety
/// Each of `lists` is null, or an array of C strings that ends with a null pointer.
pub unsafe fn is_within_argument_limits(lists: [*const *const c_char; 2]) -> bool {
    let stack_size = getrlimit(Resource::Stack).current.unwrap_or(u64::MAX);
    // The kernel also counts the file's name and its interpreters.
    let mut total_size = libc::PATH_MAX as u64;
    for mut entry in lists.into_iter().filter(|list| !list.is_null()) {
        // SAFETY: `entry` stays within its array, because the loop ends at the null pointer.
        while let Some(string) = unsafe { (*entry).as_ref().map(|start| CStr::from_ptr(start)) } {
            let size = string.count_bytes() as u64 + 1;
            if size > MAX_ARG_STRLEN {
                return false;
            }
            total_size += size + size_of::<usize>() as u64;
            entry = entry.wrapping_add(1);
        }
    }
    total_size <= (stack_size / 4).clamp(MAX_ARG_STRLEN, MAX_TOTAL_SIZE)
}

/// Whether `execveat` can run `path`. An empty `path` refers to the descriptor `directory` itself.
pub fn can_execute(directory: c_int, path: &CStr) -> bool {
    if directory < 0 && directory != libc::AT_FDCWD {
        return false;
    }
    // SAFETY: `directory` is not -1, and a closed descriptor only makes the calls fail.
    let descriptor = unsafe { BorrowedFd::borrow_raw(directory) };
    // An interpreter opens such a script through /dev/fd, so the descriptor must survive the `exec`.
    let is_descriptor_lost = !path.to_bytes().starts_with(b"/")
        && rustix::io::fcntl_getfd(descriptor).is_ok_and(|flags| !flags.is_empty());
    let depth = if is_descriptor_lost { 0 } else { MAX_INTERPRETER_DEPTH };
    let mut buffer = [0; 32];
    let _ = write!(&mut buffer[..], "/proc/self/fd/{directory}");
    let descriptor_path = CStr::from_bytes_until_nul(&buffer).unwrap_or_default();
    predict_exec(descriptor, if path.is_empty() { descriptor_path } else { path }, depth)
        == ExecPrediction::Success
}

/// Whether `execvp` finds and runs `name`.
pub fn can_execute_from_path(name: &CStr) -> bool {
    let can_run = |path: &CStr| {
        predict_exec(rustix::fs::CWD, path, MAX_INTERPRETER_DEPTH) != ExecPrediction::Failure
    };
    if name.to_bytes().contains(&b'/') {
        return can_run(name);
    }
    // SAFETY: `getenv` returns null or a C string, which `execvp` reads without a lock too.
    let search_path =
        unsafe { libc::getenv(c"PATH".as_ptr()).as_ref().map(|start| CStr::from_ptr(start)) };
    let mut directories =
        search_path.unwrap_or(c"/bin:/usr/bin").to_bytes().split(|&byte| byte == b':');
    directories.any(|directory| {
        // Shorter than PATH_MAX, to fit a signal stack.
        let mut buffer = [0; 1024];
        let (mut rest, directory) =
            (&mut buffer[..], if directory.is_empty() { b"." } else { directory });
        [directory, b"/", name.to_bytes_with_nul()].iter().all(|part| rest.write_all(part).is_ok())
            && CStr::from_bytes_until_nul(&buffer).is_ok_and(can_run)
    })
}

/// `depth` is the number of scripts that may still name an interpreter.
fn predict_exec(directory: BorrowedFd<'_>, path: &CStr, depth: u32) -> ExecPrediction {
    if !is_executable_file(directory, path) {
        return ExecPrediction::Failure;
    }
    let Ok(file) = openat(directory, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()) else {
        return ExecPrediction::UnknownFormat;
    };
    let (file, mut header) = (File::from(file), [0; BINPRM_BUF_SIZE]);
    if is_open_for_writing(&file) || file.read_at(&mut header[..BINPRM_BUF_SIZE - 1], 0).is_err() {
        return ExecPrediction::Failure;
    }
    if header.starts_with(b"#!") {
        predict_script(&mut header, depth)
    } else {
        predict_elf(&file, &mut header).unwrap_or(ExecPrediction::UnknownFormat)
    }
}

fn is_executable_file(directory: BorrowedFd<'_>, path: &CStr) -> bool {
    let status = statat(directory, path, AtFlags::empty());
    status.is_ok_and(|status| FileType::from_raw_mode(status.st_mode).is_file())
        && accessat(directory, path, Access::EXEC_OK, AtFlags::EACCESS).is_ok()
}

/// The kernel refuses a read lease in the same case in which `exec` fails with `ETXTBSY`.
fn is_open_for_writing(file: &File) -> bool {
    const F_SETSIG: c_int = 10;
    let descriptor = file.as_raw_fd();
    // SAFETY: the calls take no pointer, and closing `file` ends the lease.
    unsafe {
        // A writer that breaks the lease meanwhile would send SIGIO, which is fatal by default.
        libc::fcntl(descriptor, F_SETSIG, libc::SIGURG);
        libc::fcntl(descriptor, libc::F_SETLEASE, libc::F_RDLCK) != 0
            && aqlhook_interpose::get_errno() == libc::EAGAIN
    }
}

fn predict_script(header: &mut [u8; BINPRM_BUF_SIZE], depth: u32) -> ExecPrediction {
    let start = 2 + header[2..].iter().take_while(|byte| b" \t".contains(byte)).count();
    let length = header[start..].iter().take_while(|byte| !b" \t\n\0".contains(byte)).count();
    header[start + length] = 0;
    match CStr::from_bytes_until_nul(&header[start..]) {
        _ if depth == 0 => ExecPrediction::Failure,
        Ok(interpreter) if length > 0 => predict_exec(rustix::fs::CWD, interpreter, depth - 1),
        _ => ExecPrediction::UnknownFormat,
    }
}

/// Returns `None` unless `file` is an x86-64 ELF program. `buffer` starts with the file's header.
fn predict_elf(file: &File, buffer: &mut [u8; BINPRM_BUF_SIZE]) -> Option<ExecPrediction> {
    let header: FileHeader64<LE> = *pod::from_bytes(buffer).ok()?.0;
    if header.e_ident.magic != elf::ELFMAG
        || header.e_machine.get(LE) != elf::EM_X86_64
        || ![elf::ET_EXEC, elf::ET_DYN].contains(&header.e_type.get(LE))
    {
        return None;
    }
    let entry_size = size_of::<ProgramHeader64<LE>>();
    for index in 0..u64::from(header.e_phnum.get(LE)) {
        let offset = header.e_phoff.get(LE).checked_add(index * entry_size as u64)?;
        file.read_exact_at(&mut buffer[..entry_size], offset).ok()?;
        let segment: ProgramHeader64<LE> = *pod::from_bytes(buffer).ok()?.0;
        if segment.p_type.get(LE) == elf::PT_INTERP {
            let path = buffer.get_mut(..segment.p_filesz.get(LE) as usize)?;
            file.read_exact_at(path, segment.p_offset.get(LE)).ok()?;
            let loader = CStr::from_bytes_until_nul(path).ok()?;
            return Some(if is_executable_file(rustix::fs::CWD, loader) {
                ExecPrediction::Success
            } else {
                ExecPrediction::Failure
            });
        }
    }
    Some(ExecPrediction::Success)
}
