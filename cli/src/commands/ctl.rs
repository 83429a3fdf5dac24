//! `aqlhook ctl`.

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Context, bail};
use aqlhook::host::control::ControlConnection;

use crate::processes;

#[derive(clap::Args)]
pub struct Arguments {
    /// Process id of the program or of an ancestor, such as a shell; the request goes to every
    /// descendant that has plugins
    pid: u32,
    /// The request; PLUGIN is a name or a position in the chain, and defaults to all plugins
    ///
    /// list                 print each plugin's state
    /// enable [PLUGIN]…     pass packets through the plugins
    /// disable [PLUGIN]…    let packets bypass the plugins
    /// PLUGIN               list the plugin's own commands
    /// PLUGIN WORD…         send a command to the plugin
    #[arg(required = true, trailing_var_arg = true, verbatim_doc_comment)]
    request: Vec<String>,
}

pub fn run(Arguments { pid, request }: Arguments) -> anyhow::Result<ExitCode> {
    processes::read_status(pid).with_context(|| format!("there is no process {pid}"))?;
    let process_tree = processes::list_process_tree(pid);
    let (mut connections, mut is_permission_denied) = (Vec::new(), false);
    for &process in &process_tree {
        match ControlConnection::open(process) {
            Ok(connection) => {
                connections.extend(connection.map(|connection| (process, Ok(connection))))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                is_permission_denied = true
            }
            Err(error) => connections.push((process, Err(format!("cannot connect: {error}")))),
        }
    }
    if connections.is_empty() {
        bail!("process {pid} {}", explain_unreachable(&process_tree, is_permission_denied));
    }

    let (is_single_process, mut status) = (connections.len() == 1, ExitCode::SUCCESS);
    // Send the requests concurrently, so that a stopped process does not delay the others.
    let spawn_request = |(process, connection): (u32, Result<ControlConnection, String>)| {
        let (request, name) =
            (request.clone(), processes::read_status(process).map(|status| status.name));
        let title = format!("process {process} ({})", name.unwrap_or_default());
        (title, std::thread::spawn(move || connection?.send_request(&request)))
    };
    for (title, request_thread) in connections.into_iter().map(spawn_request).collect::<Vec<_>>() {
        match request_thread.join().expect("`send_request` does not panic") {
            Ok(text) if is_single_process => {
                io::stdout().write_all(sanitize_lines(&text).as_bytes())?
            }
            Ok(text) => {
                io::stdout().write_all(sanitize_lines(&format!("{title}:\n{text}")).as_bytes())?
            }
            Err(text) => {
                crate::diagnostic::print_message(
                    sanitize_lines(&format!("{title}: {text}")).trim_end(),
                );
                status = ExitCode::FAILURE;
            }
        }
    }
    Ok(status)
}

fn explain_unreachable(process_tree: &[u32], is_permission_denied: bool) -> &'static str {
    let any_entry = |file, predicate: &dyn Fn(&str) -> bool| {
        process_tree
            .iter()
            .any(|&process| processes::read_proc_file(process, file).split('\0').any(predicate))
    };
    let has_plugins = any_entry("environ", &|variable| {
        variable.strip_prefix("AQLHOOK_PLUGINS=").is_some_and(|list| !list.trim().is_empty())
    });
    let is_in_tool_list = any_entry("environ", &|variable| {
        variable.starts_with("HSA_TOOLS_LIB=") && variable.contains("aqlhook")
    });
    let is_loaded = any_entry("maps", &|maps| {
        maps.contains("/libaqlhook.so") || maps.contains("/libaqlhook_tool")
    });
    // `run` preloads the library, so only a mapping of driver memory shows that `hsa_init` ran.
    let is_driver_memory = |mapping: &str| {
        mapping.ends_with(" /dev/kfd") || mapping.ends_with(" /memfd:aqlhook-virtual-gpu (deleted)")
    };
    let has_started = any_entry("maps", &|maps| maps.lines().any(is_driver_memory));
    match (is_in_tool_list || is_loaded, has_plugins) {
        _ if is_permission_denied => "belongs to another user, and only that user can control it",
        (true, false) => "has no plugins; load them with `aqlhook run -p`",
        (true, true) if has_started => {
            "has not started its plugins yet, or its stderr says why not"
        }
        (true, true) => "has not called hsa_init yet, so its plugins have not started; try again",
        (false, _) => "does not run under aqlhook, and none of its descendants does",
    }
}

/// Replaces control characters, because a response may contain an untrusted kernel name.
fn sanitize_lines(text: &str) -> String {
    let is_unsafe = |character: char| character.is_control() && character != '\t';
    text.lines().map(|line| line.replace(is_unsafe, "\u{FFFD}") + "\n").collect()
}
