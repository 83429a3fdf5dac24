//! Compiles plugins that are written in C and C++.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::get_workspace_root;

/// Returns a compiler command that runs in the workspace root and treats warnings as errors.
pub fn create_compiler(name: &str) -> Command {
    let mut compiler = Command::new(name);
    compiler.current_dir(get_workspace_root()).args([
        "-Wall",
        "-Wextra",
        "-Wpedantic",
        "-Werror",
        "-Iinclude",
    ]);
    compiler
}

#[track_caller]
pub fn assert_command_succeeds(command: &mut Command) {
    let result = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(result.status.success(), "{command:?}\n{}", String::from_utf8_lossy(&result.stderr));
}

/// A plugin's library, in a directory of its own.
pub struct Library {
    pub path: PathBuf,
    directory: TempDir,
}

impl Library {
    /// Builds a file, by its path from the workspace root.
    #[track_caller]
    pub fn build(source: &str, flags: &[&str]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("libplugin.so");
        let mut compiler =
            create_compiler(if source.ends_with(".cpp") || flags.contains(&"-xc++") {
                "c++"
            } else {
                "cc"
            });
        compiler.args(["-shared", "-fPIC", "-Wno-unused-parameter"]).args(flags);
        assert_command_succeeds(compiler.arg(source).arg("-o").arg(&path));
        Self { path, directory }
    }

    /// Returns the plugin's `-p` argument with `options`. [`Self::output`] reads its output file.
    pub fn with(&self, options: &str) -> String {
        let out = self.directory.path().join("out.txt");
        format!("'{}':out='{}',{options}", self.path.display(), out.display())
    }

    /// Empty if the plugin has written nothing, and so has no file.
    pub fn output(&self) -> String {
        std::fs::read_to_string(self.directory.path().join("out.txt")).unwrap_or_default()
    }
}
