//! Interposes the functions that end a program without running its exit handlers.
//!
//! They may be called in a signal handler or after `vfork`, so nothing here allocates or locks
//! before a call that succeeds.

mod exec_check;

use std::ffi::{CStr, VaList, c_char, c_int};
use std::sync::Once;

use aqlhook_interpose::{get_errno, next_function, set_errno};
use aqlhook_rocr::shutdown;
use smallvec::SmallVec;

type CStringArray = *const *const c_char;
type ExecveFn = unsafe extern "C" fn(*const c_char, CStringArray, CStringArray) -> c_int;

macro_rules! interpose_exit {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(status: c_int) -> ! {
            shutdown::finish_immediately();
            // SAFETY: this is the C library's signature of `_exit` and `_Exit`.
            unsafe { next_function!($name: extern "C" fn(c_int) -> !)(status) }
        }
    )*};
}
interpose_exit!(_exit, _Exit);

/// Calls `exec`. The plugins finish first, if `will_succeed` predicts that it does not return.
fn finish_plugins_and_exec(
    will_succeed: impl FnOnce() -> bool,
    exec: impl FnOnce() -> c_int,
) -> c_int {
    static REPORT_ONCE: Once = Once::new();
    if !(shutdown::is_active() && will_succeed()) {
        return exec();
    }
    shutdown::finish_immediately();
    let (status, errno) = (exec(), get_errno());
    // `is_active` is false in the child of `daemon`, where returning is not a failure.
    if shutdown::is_active() {
        let cause = std::io::Error::from_raw_os_error(errno);
        REPORT_ONCE.call_once(|| {
            tracing::error!("plugins have finished for an `exec` that then failed: {cause}");
            aqlhook::host::notify_finding_listener();
        });
    }
    set_errno(errno);
    status
}

/// # Safety
/// `path` is null or a C string, and `arguments` and `environment` are valid for execve(2).
unsafe fn will_exec_succeed(
    path: *const c_char,
    arguments: CStringArray,
    environment: CStringArray,
    check_file: impl FnOnce(&CStr) -> bool,
) -> bool {
    // SAFETY: `path` is a non-null C string, and both arrays are null or null-terminated.
    !path.is_null()
        && unsafe {
            exec_check::is_within_argument_limits([arguments, environment])
                && check_file(CStr::from_ptr(path))
        }
}

fn get_environment() -> CStringArray {
    unsafe extern "C" {
        static mut environ: CStringArray;
    }
    // SAFETY: the `exec` functions read this variable without a lock too.
    unsafe { environ }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execve(
    path: *const c_char,
    arguments: CStringArray,
    environment: CStringArray,
) -> c_int {
    let check_file = |path: &CStr| exec_check::can_execute(libc::AT_FDCWD, path);
    // SAFETY: execve(2) requires valid arguments, which are forwarded unchanged.
    unsafe {
        finish_plugins_and_exec(
            || will_exec_succeed(path, arguments, environment, check_file),
            || next_function!(execve: ExecveFn)(path, arguments, environment),
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvpe(
    name: *const c_char,
    arguments: CStringArray,
    environment: CStringArray,
) -> c_int {
    // SAFETY: execvpe(3) requires valid arguments, which are forwarded unchanged.
    unsafe {
        finish_plugins_and_exec(
            || will_exec_succeed(name, arguments, environment, exec_check::can_execute_from_path),
            || next_function!(execvpe: ExecveFn)(name, arguments, environment),
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fexecve(
    file: c_int,
    arguments: CStringArray,
    environment: CStringArray,
) -> c_int {
    type FexecveFn = unsafe extern "C" fn(c_int, CStringArray, CStringArray) -> c_int;
    let check_file = |path: &CStr| exec_check::can_execute(file, path);
    // SAFETY: fexecve(3) requires valid arguments, which are forwarded unchanged.
    unsafe {
        finish_plugins_and_exec(
            || will_exec_succeed(c"".as_ptr(), arguments, environment, check_file),
            || next_function!(fexecve: FexecveFn)(file, arguments, environment),
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execveat(
    directory: c_int,
    path: *const c_char,
    arguments: CStringArray,
    environment: CStringArray,
    flags: c_int,
) -> c_int {
    let check_file = |path: &CStr| exec_check::can_execute(directory, path);
    // SAFETY: execveat(2) requires valid arguments, which are forwarded unchanged.
    unsafe {
        finish_plugins_and_exec(
            || will_exec_succeed(path, arguments, environment, check_file),
            // glibc has no wrapper before 2.34.
            || {
                libc::syscall(libc::SYS_execveat, directory, path, arguments, environment, flags)
                    as c_int
            },
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execv(path: *const c_char, arguments: CStringArray) -> c_int {
    // SAFETY: execv(3) is defined as this call.
    unsafe { execve(path, arguments, get_environment()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(name: *const c_char, arguments: CStringArray) -> c_int {
    // SAFETY: execvp(3) is defined as this call.
    unsafe { execvpe(name, arguments, get_environment()) }
}

/// Allocates only for more than 64 arguments.
///
/// # Safety
/// `first`, followed by `rest`, is a list of pointers that ends with a null one.
unsafe fn collect_arguments(
    first: *const c_char,
    rest: &mut VaList,
) -> SmallVec<*const c_char, 64> {
    // SAFETY: no argument is read past the null pointer.
    let read_next = |last: &*const c_char| (!last.is_null()).then(|| unsafe { rest.next_arg() });
    std::iter::successors(Some(first), read_next).collect()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execl(path: *const c_char, first: *const c_char, mut rest: ...) -> c_int {
    // SAFETY: execl(3) requires a null-terminated list of arguments.
    unsafe { execv(path, collect_arguments(first, &mut rest).as_ptr()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execlp(name: *const c_char, first: *const c_char, mut rest: ...) -> c_int {
    // SAFETY: execlp(3) requires a null-terminated list of arguments.
    unsafe { execvp(name, collect_arguments(first, &mut rest).as_ptr()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execle(path: *const c_char, first: *const c_char, mut rest: ...) -> c_int {
    // SAFETY: execle(3) requires a null-terminated list of arguments, and then the environment.
    unsafe { execve(path, collect_arguments(first, &mut rest).as_ptr(), rest.next_arg()) }
}

/// The parent's `_exit` is inside the C library, where it cannot be interposed.
#[unsafe(no_mangle)]
extern "C" fn daemon(keeps_directory: c_int, keeps_streams: c_int) -> c_int {
    // SAFETY: this is the C library's signature of `daemon`.
    let daemon = unsafe { next_function!(daemon: extern "C" fn(c_int, c_int) -> c_int) };
    finish_plugins_and_exec(|| true, || daemon(keeps_directory, keeps_streams))
}
