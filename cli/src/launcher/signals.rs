//! Safe wrappers for the signal system calls. Signals are plain numbers, to include real-time
//! signals.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd};
use std::time::Duration;
use std::{mem, ptr};

pub struct SignalSet(libc::sigset_t);

impl SignalSet {
    fn from_initializer(initialize: impl FnOnce(*mut libc::sigset_t) -> i32) -> Self {
        // SAFETY: all zeros is a valid, empty `sigset_t`.
        let mut set = unsafe { mem::zeroed() };
        initialize(&mut set);
        Self(set)
    }

    pub fn all() -> Self {
        // SAFETY: `from_initializer` passes a pointer to a writable `sigset_t`.
        Self::from_initializer(|set| unsafe { libc::sigfillset(set) })
    }

    pub fn from_signal(signal: i32) -> Self {
        // SAFETY: `from_initializer` passes a pointer to a writable `sigset_t`.
        Self::from_initializer(|set| unsafe { libc::sigaddset(set, signal) })
    }

    pub fn get_blocked() -> Self {
        // SAFETY: `from_initializer` passes a pointer to a writable `sigset_t`.
        Self::from_initializer(|set| unsafe {
            libc::sigprocmask(libc::SIG_BLOCK, ptr::null(), set)
        })
    }

    pub fn set_as_mask(&self) {
        self.change_mask(libc::SIG_SETMASK);
    }

    fn change_mask(&self, how: i32) {
        // SAFETY: `self.0` is an initialized set, and the old mask may be null.
        unsafe { libc::sigprocmask(how, &self.0, ptr::null_mut()) };
    }

    /// Dequeues a pending blocked signal of this set, if any, and returns its `si_code`.
    pub fn take_pending(&self) -> Option<i32> {
        let zero_timeout = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: all three pointers are to initialized values; all zeros is a valid `siginfo_t`.
        unsafe {
            let mut signal = mem::zeroed();
            (libc::sigtimedwait(&self.0, &mut signal, &zero_timeout) > 0).then_some(signal.si_code)
        }
    }
}

/// A non-blocking `signalfd` that receives every blocked signal.
pub struct SignalReceiver(File);

impl SignalReceiver {
    pub fn new() -> io::Result<Self> {
        let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
        // SAFETY: the set is initialized and outlives the call.
        match unsafe { libc::signalfd(-1, &SignalSet::all().0, flags) } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: `signalfd` returned a new descriptor, which nothing else owns.
            descriptor => Ok(Self(unsafe { File::from_raw_fd(descriptor) })),
        }
    }

    pub fn try_receive(&self) -> Option<libc::signalfd_siginfo> {
        let mut bytes = [0; size_of::<libc::signalfd_siginfo>()];
        (&self.0).read_exact(&mut bytes).ok()?;
        // SAFETY: `signalfd_siginfo` has only integer fields, so any bytes are valid.
        Some(unsafe { mem::transmute::<[u8; 128], libc::signalfd_siginfo>(bytes) })
    }
}

impl AsFd for SignalReceiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Sends this process a signal periodically, until it is dropped.
pub struct SignalTimer(libc::timer_t);

impl SignalTimer {
    pub fn start(signal: i32, interval: Duration) -> Option<Self> {
        let interval = libc::timespec {
            tv_sec: interval.as_secs() as _,
            tv_nsec: interval.subsec_nanos().into(),
        };
        let schedule = libc::itimerspec { it_interval: interval, it_value: interval };
        // SAFETY: all zeros is a valid `sigevent`, and `timer` is used only once it has been created.
        unsafe {
            let (mut event, mut timer): (libc::sigevent, _) = (mem::zeroed(), ptr::null_mut());
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, signal);
            if libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer) != 0 {
                return None;
            }
            libc::timer_settime(timer, 0, &schedule, ptr::null_mut());
            Some(Self(timer))
        }
    }
}

impl Drop for SignalTimer {
    fn drop(&mut self) {
        // SAFETY: `start` created the timer, and only this call deletes it.
        unsafe { libc::timer_delete(self.0) };
    }
}

pub fn is_pending(signal: i32) -> bool {
    // SAFETY: `sigpending` writes to a valid `sigset_t`, which `sigismember` then reads.
    unsafe {
        libc::sigismember(&SignalSet::from_initializer(|set| libc::sigpending(set)).0, signal) == 1
    }
}

pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and the call writes only `action`.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

pub fn set_ignored(signal: i32, is_ignored: bool) {
    // SAFETY: `SIG_IGN` and `SIG_DFL` install no handler function.
    unsafe { libc::signal(signal, if is_ignored { libc::SIG_IGN } else { libc::SIG_DFL }) };
}

pub fn send_signal(pid: u32, signal: i32) {
    // SAFETY: `kill` takes no pointer.
    unsafe { libc::kill(pid.cast_signed(), signal) };
}

/// Sends a received `signal` on to `pid`, with its `sigqueue` value if it has one.
pub fn forward_signal(pid: u32, signal: &libc::signalfd_siginfo) {
    let number = signal.ssi_signo.cast_signed();
    if signal.ssi_code != libc::SI_QUEUE {
        return send_signal(pid, number);
    }
    let value = libc::sigval { sival_ptr: signal.ssi_ptr as _ };
    // SAFETY: `sigqueue` copies `value` and does not dereference it.
    unsafe { libc::sigqueue(pid.cast_signed(), number, value) };
}

/// Raises `signal` with its default action, which may stop or terminate this process.
pub fn raise_with_default_action(signal: i32) {
    set_ignored(signal, false);
    send_signal(std::process::id(), signal);
    SignalSet::from_signal(signal).change_mask(libc::SIG_UNBLOCK);
    SignalSet::all().set_as_mask();
}
