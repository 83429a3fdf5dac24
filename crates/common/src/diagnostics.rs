//! Prints `tracing` events on stderr, one line each.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::Write;

use aqlhook::host::Stderr;
use tracing::{Event, Subscriber};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::FormatFields;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

/// Installs a subscriber for warnings and errors, or for the events that `AQLHOOK_LOG` selects.
/// Later calls have no effect.
pub fn init_logging() {
    Stderr::retain();
    // Warnings stay enabled for all that the directives do not select. A misspelt level is a target.
    let directives = format!("warn,{}", std::env::var("AQLHOOK_LOG").unwrap_or_default());
    let filter = EnvFilter::builder().parse_lossy(directives);
    let subscriber = tracing_subscriber::registry().with(StderrLayer).with(filter);
    if subscriber.try_init().is_ok() {
        std::panic::set_hook(Box::new(print_panic));
    }
}

/// Replaces the default panic hook, which writes to descriptor 2 whatever file that is.
fn print_panic(panic: &std::panic::PanicHookInfo<'_>) {
    let (mut text, backtrace) = (format!("aqlhook: {panic}\n"), Backtrace::capture());
    if backtrace.status() == BacktraceStatus::Captured {
        text += &backtrace.to_string();
    }
    let _ = Stderr.write_all(text.as_bytes());
}

/// Prints an event as `aqlhook: MESSAGE FIELD=VALUE...`, and ignores write errors.
///
/// `tracing_subscriber::fmt::Layer` formats into a thread-local buffer, and so panics if the
/// application calls ROCr from a thread's destructor after that buffer has been dropped.
struct StderrLayer;

impl<S: Subscriber> Layer<S> for StderrLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = String::from("aqlhook: ");
        if DefaultFields::new().format_fields(Writer::new(&mut line), event).is_ok() {
            line.push('\n');
            let _ = Stderr.write_all(line.as_bytes());
        }
    }
}
