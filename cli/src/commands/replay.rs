//! `aqlhook replay`.

use std::fs::File;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::ensure;
use aqlhook::sim::Switch;
use aqlhook_replay::Replay;

use crate::capture_messages::{format_truncation_warning, prefix_error_with_path};
use crate::diagnostic::print_message;
use crate::plugin_list::resolve_plugins;
use crate::progress::ReadProgress;

/// The total number of findings, plugin failures and failed outputs.
static FINDING_AND_FAILURE_COUNT: AtomicUsize = AtomicUsize::new(0);

#[derive(clap::Args)]
pub struct Arguments {
    /// A capture file, written by `aqlhook run -p capture`
    file: PathBuf,
    /// Load a plugin, by built-in name or library path; repeat to chain plugins in that order
    #[arg(short, long = "plugin", value_name = "NAME[:key=value,…]", env = "AQLHOOK_PLUGINS")]
    plugins: Vec<String>,
    /// Exit with status N if a plugin fails or reports a finding
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    error_exitcode: Option<u8>,
}

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    aqlhook_common::diagnostics::init_logging();
    aqlhook::host::set_finding_listener(|| {
        _ = FINDING_AND_FAILURE_COUNT.fetch_add(1, Ordering::Relaxed)
    });
    let (path, plugins) = (&arguments.file, resolve_plugins(&arguments.plugins)?);
    plugins.iter().try_for_each(|plugin| plugin.check_output().map(drop))?;
    ensure!(
        !path.exists() || path.is_file() || path.is_dir(),
        "{path:?} is a pipe or a device, not a file; a replay reads its capture twice"
    );
    let progress = ReadProgress::from_paths(&[path.clone(), path.clone()]);
    let replay =
        Replay::prepare(progress.open_file(path)?).map_err(prefix_error_with_path(path))?;
    if replay.is_cut_off() {
        progress.print_message(format_truncation_warning(path));
    }
    // Plugins never replace a locked file, so an output with the capture's path gets another name.
    let input = File::open(path)?;
    let _ = input.try_lock_shared();
    let start = |plugin| replay.gpu().start(plugin);
    let plugins = plugins.into_iter().map(start).collect::<Result<Vec<_>, _>>()?;
    let played = replay.play(progress.open_file(path)?).map_err(prefix_error_with_path(path))?;
    // Clear the progress bar before the plugins print their results.
    drop(progress);
    let outcome = played.finish();

    for message in &outcome.stopped {
        print_message(message);
    }
    if outcome.unfinished > 0 {
        let (unfinished, dispatch_count) = (outcome.unfinished, outcome.dispatches);
        print_message(format_args!(
            "{unfinished} of {dispatch_count} dispatches have no recorded end, and were replayed with a duration of 1 µs"
        ));
    }
    if plugins.is_empty() {
        print_message(format_args!(
            "replayed {} packets through no plugin; load one with -p",
            outcome.packets
        ));
    }
    let finding_count: usize = plugins.iter().map(Switch::findings).sum();
    let has_failed = FINDING_AND_FAILURE_COUNT.load(Ordering::Relaxed) > finding_count
        || !outcome.stopped.is_empty();
    Ok(ExitCode::from(match arguments.error_exitcode {
        Some(status) if has_failed || finding_count > 0 => status,
        _ => has_failed.into(),
    }))
}
