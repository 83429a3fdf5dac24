//! The framework's source files, embedded so that `aqlhook new` can copy them into a project.

use std::path::{Path, PathBuf};

use include_dir::{Dir, DirEntry, include_dir};
use toml::{Table, Value};

/// `include/aqlhook.h`.
pub const C_HEADER: &str = include_str!("../../../../include/aqlhook.h");
pub const LOCK_FILE: &str = include_str!("../../../../Cargo.lock");

/// A package's directory in the workspace, its manifest, and its `src`.
type Package = (&'static str, &'static str, Dir<'static>);

static PACKAGES: [Package; 4] = [
    ("", include_str!("../../../../Cargo.toml"), include_dir!("$CARGO_MANIFEST_DIR/../src")),
    (
        "crates/abi",
        include_str!("../../../../crates/abi/Cargo.toml"),
        include_dir!("$CARGO_MANIFEST_DIR/../crates/abi/src"),
    ),
    (
        "crates/code-object",
        include_str!("../../../../crates/code-object/Cargo.toml"),
        include_dir!("$CARGO_MANIFEST_DIR/../crates/code-object/src"),
    ),
    (
        "crates/plugin",
        include_str!("../../../../crates/plugin/Cargo.toml"),
        include_dir!("$CARGO_MANIFEST_DIR/../crates/plugin/src"),
    ),
];

/// The files of `aqlhook` and of the packages that it depends on, by their paths in the workspace.
pub fn list_files() -> Vec<(PathBuf, Vec<u8>)> {
    let mut files = Vec::new();
    for (directory, manifest, source) in &PACKAGES {
        let directory = Path::new(directory);
        files.push((directory.join("Cargo.toml"), strip_manifest(manifest).into()));
        let mut entries = Vec::from_iter(source.entries());
        while let Some(entry) = entries.pop() {
            match entry {
                DirEntry::Dir(subdirectory) => entries.extend(subdirectory.entries()),
                DirEntry::File(file) => {
                    files.push((directory.join("src").join(file.path()), file.contents().into()))
                }
            }
        }
    }
    files
}

/// Removes the packages and targets that are not copied.
fn strip_manifest(manifest: &str) -> String {
    let mut manifest: Table = manifest.parse().expect("cargo has parsed this manifest");
    manifest.retain(|key, _| {
        !["bench", "example", "test", "dev-dependencies", "profile"].contains(&key)
    });
    if let Some(Value::Table(workspace)) = manifest.get_mut("workspace") {
        workspace.retain(|key, _| !key.ends_with("members"));
    }
    manifest.to_string()
}
