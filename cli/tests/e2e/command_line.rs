//! `aqlhook run` and `aqlhook lib-path`, with programs that need no ROCm.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output};

use crate::support::AQLHOOK;

fn create_command(arguments: &[&str]) -> Command {
    let mut command = Command::new(AQLHOOK);
    command.args(arguments).env_remove("HSA_TOOLS_LIB").env_remove("AQLHOOK_PLUGINS");
    command
}

fn get_stdout(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap().trim_end().into()
}

#[test]
fn tool_library_precedes_other_tools() {
    let library = get_stdout(&mut create_command(&["lib-path"]));
    assert!(std::path::Path::new(&library).is_file() && library.starts_with('/'));
    let tools = get_stdout(
        create_command(&["run", "--", "printenv", "HSA_TOOLS_LIB"])
            .env("HSA_TOOLS_LIB", "other.so"),
    );
    assert_eq!(tools, format!("{} other.so", library.replace(' ', "\\ ")));
}

#[test]
fn plugin_list_is_normalized_with_absolute_paths() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = create_command(&[
        "run",
        "-p",
        " LOG : Out = 'a, b.txt' ",
        "-p",
        "log",
        "printenv",
        "AQLHOOK_PLUGINS",
    ]);
    let path = directory.path().canonicalize().unwrap().join("a, b.txt");
    assert_eq!(
        get_stdout(command.current_dir(&directory)),
        format!("log:out=\"{}\";log", path.display())
    );
}

#[test]
fn exit_code_and_fatal_signal_are_propagated() {
    let status = |script| create_command(&["run", "--", "sh", "-c", script]).status().unwrap();
    assert_eq!(status("exit 42").code(), Some(42));
    assert_eq!(status("kill -TERM $$").signal(), Some(15));
    assert_eq!(
        create_command(&["run", "--", "no-such-program"]).output().unwrap().status.code(),
        Some(127)
    );
}

#[test]
fn invalid_plugin_option_fails_before_program_starts() {
    for (plugin, expected) in [
        ("lgo", ["no plugin \"lgo\"", "log"]),
        ("log:ouf=x", ["no option \"ouf\"", "out=PATH"]),
        ("Serialize:scope=host", ["serialize", "gpu or process"]),
        ("instrument:from=/no/such", ["/no/such", "No such file"]),
        ("log:out", ["option out", "needs a value"]),
        ("log:out=a,out=b", ["option out", "twice"]),
        ("log:out=/no/such/directory/x", ["\"/no/such/directory/x\"", "No such file"]),
        ("log:out=a%x", ["\"%x\" is not a placeholder", "%p (process)"]),
        ("log:out=/", ["cannot write", "names a directory"]),
        ("log:out='x", ["log:out=", "never closed"]),
    ] {
        let Output { status, stdout, stderr } =
            create_command(&["run", "-p", plugin, "--", "echo", "started"]).output().unwrap();
        let stderr = String::from_utf8(stderr).unwrap();
        assert_eq!(
            (status.code(), stdout.len(), stderr.lines().count()),
            (Some(2), 0, 1),
            "{stderr}"
        );
        assert!(expected.iter().all(|part| stderr.contains(part)), "{stderr}");
    }
}

#[test]
fn check_passes_shipped_plugin() {
    assert_eq!(
        get_stdout(&mut create_command(&["check", "log", "--seed", "3"])),
        "plugin log follows the queue rules (seeds tried: 1)"
    );
}

#[test]
fn completions_and_manual_pages_cover_commands() {
    for shell in ["bash", "Zsh", "fish"] {
        let script = get_stdout(&mut create_command(&["completions", shell]));
        assert!(script.contains("error-exitcode") && !script.contains("other_tools"), "{shell}");
    }
    assert!(get_stdout(&mut create_command(&["man"])).contains("aqlhook\\-doctor"));
    let directory = tempfile::tempdir().unwrap();
    get_stdout(create_command(&["man", "man1"]).current_dir(&directory));
    let page = std::fs::read_to_string(directory.path().join("man1/aqlhook-run.1")).unwrap();
    assert!(page.contains("paused"));
}
