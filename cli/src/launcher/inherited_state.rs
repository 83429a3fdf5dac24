//! Passes the launcher's inherited process state on to the program. Rust's runtime changes that
//! state before `main`: it ignores SIGPIPE, and opens `/dev/null` for a closed standard stream.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

use super::signals::{self, SignalSet};

struct InheritedState {
    blocked_signals: SignalSet,
    ignored_signals: [(i32, bool); 2],
    is_stream_closed: [bool; 3],
}

static INHERITED_STATE: OnceLock<InheritedState> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static INIT_ARRAY_ENTRY: extern "C" fn() = save_state;

extern "C" fn save_state() {
    INHERITED_STATE.get_or_init(|| InheritedState {
        blocked_signals: SignalSet::get_blocked(),
        ignored_signals: [libc::SIGPIPE, libc::SIGCHLD]
            .map(|signal| (signal, signals::is_ignored(signal))),
        // SAFETY: `F_GETFD` takes no pointer and changes no state.
        is_stream_closed: [0, 1, 2].map(|stream| unsafe { libc::fcntl(stream, libc::F_GETFD) } < 0),
    });
}

pub fn restore_before_exec(program: &mut Command) {
    let inherited = INHERITED_STATE.get().expect("`save_state` runs before `main`");
    let restore = move || {
        for (stream, _) in (0..).zip(inherited.is_stream_closed).filter(|(_, is_closed)| *is_closed)
        {
            // SAFETY: `FD_CLOEXEC` leaves `stream` open until `exec`.
            unsafe { libc::fcntl(stream, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
        for (signal, is_ignored) in inherited.ignored_signals {
            signals::set_ignored(signal, is_ignored);
        }
        inherited.blocked_signals.set_as_mask();
        Ok(())
    };
    // SAFETY: `restore` makes only async-signal-safe system calls.
    unsafe { program.pre_exec(restore) };
}
