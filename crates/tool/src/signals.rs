//! Handles the fatal signals whose action is the default. The program's own handlers are never
//! wrapped.
//!
//! In a preloaded library, the interposers report `handle_signal` as `SIG_DFL`, and install it
//! again when the program restores the default action.

use std::ffi::c_int;
use std::{mem, ptr};

use aqlhook_interpose::{get_errno, next_function, set_errno};
use aqlhook_rocr::shutdown;
use libc::{SIG_DFL, pid_t, sighandler_t};

type SignalAction = libc::sigaction;

const FATAL_SIGNALS: [c_int; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGPIPE, libc::SIGTERM];
// SAFETY: all zeros is `SIG_DFL` with no flags and an empty mask.
const DEFAULT_ACTION: SignalAction = unsafe { mem::zeroed() };

/// # Safety
/// The arguments are valid for sigaction(2).
unsafe fn call_next_sigaction(
    signal: c_int,
    new: *const SignalAction,
    old: *mut SignalAction,
) -> c_int {
    type SigactionFn = unsafe extern "C" fn(c_int, *const SignalAction, *mut SignalAction) -> c_int;
    // SAFETY: `SigactionFn` is the function's type, and `new` and `old` are null or valid.
    unsafe { next_function!(sigaction: SigactionFn)(signal, new, old) }
}

fn get_installed_handler(signal: c_int) -> sighandler_t {
    let mut action = DEFAULT_ACTION;
    // SAFETY: the call only writes `action`.
    unsafe { call_next_sigaction(signal, ptr::null(), &mut action) };
    action.sa_sigaction
}

fn get_handler_address() -> sighandler_t {
    handle_signal as extern "C" fn(c_int) as sighandler_t
}

extern "C" fn handle_signal(signal: c_int) {
    let errno = get_errno();
    // Otherwise the program's handler has chained to this one, which it would not do for `SIG_DFL`.
    if [get_handler_address(), SIG_DFL].contains(&get_installed_handler(signal)) {
        shutdown::handle_fatal_signal(signal);
    }
    set_errno(errno);
}

/// Must be called after the plugins have started.
pub fn install_handlers() {
    FATAL_SIGNALS.into_iter().for_each(install_handler_if_default);
}

fn install_handler_if_default(signal: c_int) {
    // The first process of a PID namespace ignores the default action.
    if FATAL_SIGNALS.contains(&signal)
        && shutdown::is_active()
        && std::process::id() != 1
        && get_installed_handler(signal) == SIG_DFL
    {
        let sa_flags = libc::SA_RESTART | libc::SA_ONSTACK;
        let mut action =
            SignalAction { sa_sigaction: get_handler_address(), sa_flags, ..DEFAULT_ACTION };
        // SAFETY: `action` is valid, and the library that holds its handler is never unloaded.
        unsafe {
            libc::sigfillset(&mut action.sa_mask);
            call_next_sigaction(signal, &action, ptr::null_mut());
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(
    signal: c_int,
    new: *const SignalAction,
    old: *mut SignalAction,
) -> c_int {
    // SAFETY: the arguments are forwarded unchanged, and a successful call has initialised `old`.
    unsafe {
        let status = call_next_sigaction(signal, new, old);
        if status == 0 && !old.is_null() && (*old).sa_sigaction == get_handler_address() {
            *old = DEFAULT_ACTION;
        }
        if status == 0 && !new.is_null() {
            install_handler_if_default(signal);
        }
        status
    }
}

macro_rules! interpose_signal {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(number: c_int, new: sighandler_t) -> sighandler_t {
            type SignalFn = unsafe extern "C" fn(c_int, sighandler_t) -> sighandler_t;
            // SAFETY: `SignalFn` is the function's type, and the arguments are forwarded unchanged.
            let old = unsafe { next_function!($name: SignalFn)(number, new) };
            install_handler_if_default(number);
            if old == get_handler_address() { SIG_DFL } else { old }
        }
    )*};
}
interpose_signal!(signal, bsd_signal, sysv_signal, __sysv_signal, sigset);

// `SA_RESETHAND` restores the default action without a call, and such a handler usually sends the
// signal again through one of the next two functions. A handler that they run may throw.

#[unsafe(no_mangle)]
extern "C-unwind" fn raise(signal: c_int) -> c_int {
    install_handler_if_default(signal);
    // SAFETY: this is the C library's signature of `raise`.
    unsafe { next_function!(raise: extern "C-unwind" fn(c_int) -> c_int)(signal) }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn kill(process: pid_t, signal: c_int) -> c_int {
    install_handler_if_default(signal);
    // SAFETY: this is the C library's signature of `kill`.
    unsafe { next_function!(kill: extern "C-unwind" fn(pid_t, c_int) -> c_int)(process, signal) }
}
