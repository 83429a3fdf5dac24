//! Runs a program under `aqlhook run --virtual-gpu`.

use std::ffi::{OsStr, OsString};
use std::process::{Command, ExitStatus};

/// Long enough that only a hung program reaches it.
const DEFAULT_TIMEOUT: &str = "120s";

/// Keeps `hsa_shut_down` of older runtimes from hanging: see "Limits" in `docs/user-guide/virtual-gpu.md`.
pub const LARGE_MALLOC_CACHE: [(&str, &str); 1] =
    [("GLIBC_TUNABLES", "glibc.malloc.tcache_count=1000")];

pub struct Run {
    aqlhook: &'static str,
    launcher: Command,
    program: Vec<OsString>,
}

#[derive(Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    command: String,
}

impl Run {
    /// `aqlhook` is the path of the launcher.
    pub fn new(aqlhook: &'static str, program: impl AsRef<OsStr>) -> Self {
        Self::with_timeout(aqlhook, DEFAULT_TIMEOUT, program)
    }

    /// `timeout` has the syntax of timeout(1).
    pub fn with_timeout(aqlhook: &'static str, timeout: &str, program: impl AsRef<OsStr>) -> Self {
        let mut launcher = Command::new("timeout");
        launcher.args(["--verbose", "--signal=KILL", timeout, aqlhook, "run", "--virtual-gpu"]);
        for variable in ["AQLHOOK_PLUGINS", "AQLHOOK_LOG", "AQLHOOK_C_BATCHES", "HSA_TOOLS_LIB"] {
            launcher.env_remove(variable);
        }
        launcher.envs(LARGE_MALLOC_CACHE);
        Self { aqlhook, launcher, program: vec![program.as_ref().into()] }
    }

    /// Adds to the program's own arguments.
    pub fn arguments(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.program.extend(arguments.into_iter().map(|argument| argument.as_ref().into()));
        self
    }

    /// Prepends `wrapper` to the program's command line.
    pub fn wrap_with<const N: usize>(mut self, wrapper: [&str; N]) -> Self {
        self.program.splice(..0, wrapper.map(OsString::from));
        self
    }

    /// Adds to the virtual GPU's options.
    pub fn gpu_options(mut self, options: &str) -> Self {
        self.launcher.arg(format!("--virtual-gpu={options}"));
        self
    }

    pub fn plugin(mut self, plugin: &str) -> Self {
        self.launcher.args(["-p", plugin]);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.launcher.env(name, value);
        self
    }

    pub fn execute(mut self) -> Outcome {
        let output = self.launcher.arg("--").args(&self.program).output().unwrap();
        let decode = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let (stdout, stderr) = (decode(&output.stdout), decode(&output.stderr));
        Outcome { status: output.status, stdout, stderr, command: format!("{:?}", self.launcher) }
    }

    #[track_caller]
    pub fn assert_success(self) -> Outcome {
        let outcome = self.execute();
        assert!(outcome.status.success(), "{outcome}");
        outcome
    }

    /// Asserts that the program fails and that its stderr contains `message`.
    #[track_caller]
    pub fn assert_failure(self, message: &str) -> Outcome {
        let outcome = self.execute();
        assert!(!outcome.status.success() && outcome.stderr.contains(message), "{outcome}");
        outcome
    }

    /// Runs the program under the `trace` plugin, and returns the trace's dispatch count too.
    #[track_caller]
    pub fn run_traced(self) -> (Outcome, u64) {
        let aqlhook = self.aqlhook;
        let directory = tempfile::tempdir().unwrap();
        let trace = directory.path().join("trace.pftrace");
        let outcome = self.plugin(&format!("trace:out={}", trace.display())).assert_success();
        let report = Command::new(aqlhook).args(["report", "--format=csv"]).arg(trace).output();
        let report = String::from_utf8(report.unwrap().stdout).unwrap();
        let mut rows = report.lines().map(|row| row.split(','));
        let column = rows.next().and_then(|mut names| names.position(|name| name == "calls"));
        let calls = rows.map(|mut row| row.nth(column.unwrap()).unwrap().parse::<u64>().unwrap());
        (outcome, calls.sum())
    }
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}\n{}\n{}{}", self.command, self.status, self.stdout, self.stderr)
    }
}
