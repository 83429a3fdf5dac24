//! Builds libraries with cargo, and takes their paths from its messages.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use cargo_metadata::Message;

/// Runs `cargo build` in `directory`, and returns the `cdylib` files of that build.
///
/// # Panics
/// If the build fails or prints a warning.
pub fn build_libraries(directory: &Path, arguments: &[&str]) -> Vec<PathBuf> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(directory).env_remove("LD_PRELOAD");
    cargo.args(["build", "--message-format=json-render-diagnostics"]).args(arguments);
    let output = cargo.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !stderr.contains("warning"), "{cargo:?}\n{stderr}");
    let mut libraries = Vec::new();
    for message in Message::parse_stream(&output.stdout[..]) {
        if let Message::CompilerArtifact(artifact) = message.unwrap()
            && artifact.target.crate_types.contains(&cargo_metadata::CrateType::CDyLib)
        {
            libraries.extend(artifact.filenames.into_iter().map(PathBuf::from));
        }
    }
    libraries
}

/// The library that cargo builds from the workspace's `[[example]]` called `name`.
pub fn get_example_library(name: &str) -> PathBuf {
    static LIBRARIES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
        let profile = if cfg!(debug_assertions) { "--profile=dev" } else { "--profile=bench" };
        let arguments = ["--locked", "--workspace", "--examples", profile];
        build_libraries(crate::get_workspace_root(), &arguments)
    });
    let library = LIBRARIES.iter().find(|path| path.ends_with(format!("lib{name}.so")));
    library.unwrap_or_else(|| panic!("no example {name:?} among {LIBRARIES:?}")).clone()
}
