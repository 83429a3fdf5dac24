//! A run of `interactive.cpp`, which the test controls through its stdin.

use std::io::{BufRead, BufReader, Lines, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};

use tempfile::TempDir;

use crate::support::{AQLHOOK, Rocm};

pub struct InteractiveRun {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

/// The working directory and `TMPDIR` of runs.
pub struct TestEnvironment<'a> {
    rocm: &'a Rocm,
    pub directory: TempDir,
}

impl<'a> TestEnvironment<'a> {
    pub fn new(rocm: &'a Rocm) -> Self {
        Self { rocm, directory: tempfile::tempdir().unwrap() }
    }

    /// Runs a shell script, in which `$RUN` is the launcher and `$PROGRAM` the program.
    pub fn start(&self, script: &str) -> InteractiveRun {
        let script = script
            .replace("$RUN", "\"$AQLHOOK\" run --virtual-gpu")
            .replace("$PROGRAM", "\"$INTERACTIVE_PROGRAM\" read_commands");
        let mut shell = Command::new("bash");
        shell
            .args(["-c", &script])
            .current_dir(&self.directory)
            .env("TMPDIR", self.directory.path());
        shell
            .env("AQLHOOK", AQLHOOK)
            .env("INTERACTIVE_PROGRAM", self.rocm.build_program("interactive.cpp"));
        shell
            .env("TEST_TOOL", self.rocm.build_library("api_table_tool.c"))
            .env_remove("AQLHOOK_PLUGINS");
        shell.envs(aqlhook_e2e_support::LARGE_MALLOC_CACHE);
        let mut child = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        InteractiveRun { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    /// Each file's name, with the number of dispatches that the `log` plugin wrote there.
    pub fn count_logged_dispatches(&self) -> Vec<(String, usize)> {
        let count = |path: PathBuf| {
            let dispatches = std::fs::read_to_string(&path).unwrap().matches(" dispatch ").count();
            (path.file_name().unwrap().to_str().unwrap().into(), dispatches)
        };
        let mut logs: Vec<_> = self
            .directory
            .path()
            .read_dir()
            .unwrap()
            .map(|entry| count(entry.unwrap().path()))
            .collect();
        logs.sort();
        logs
    }
}

impl InteractiveRun {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn read_line(&mut self) -> String {
        self.lines.next().expect("the program has ended").unwrap()
    }

    /// Returns the remaining lines of stdout, concatenated.
    pub fn read_to_end(&mut self) -> String {
        self.lines.by_ref().map(Result::unwrap).collect()
    }

    /// Sends each space-separated command of `commands`, and waits for its acknowledgement.
    pub fn send_commands(&mut self, commands: &str) {
        for command in commands.split(' ') {
            writeln!(self.child.stdin.as_ref().unwrap(), "{command}").unwrap();
            assert_eq!(self.read_line(), "ok");
        }
    }

    /// Sends `command`, which may be empty, closes stdin and returns the exit code.
    pub fn finish(&mut self, command: &str) -> Option<i32> {
        let _ = writeln!(self.child.stdin.take().unwrap(), "{command}");
        self.child.wait().unwrap().code()
    }

    /// Runs `aqlhook ctl`, and returns its stdout on success or its stderr on failure.
    pub fn run_ctl(&self, arguments: &[&str]) -> Result<String, String> {
        let output = self.create_ctl_command(arguments).output().unwrap();
        let decode = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(decode(output.stdout)) } else { Err(decode(output.stderr)) }
    }

    pub fn create_ctl_command(&self, arguments: &[&str]) -> Command {
        let mut ctl = Command::new(AQLHOOK);
        ctl.args(["ctl", &self.id().to_string()]).args(arguments);
        ctl
    }
}

impl Drop for InteractiveRun {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
