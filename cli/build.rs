//! Builds the two libraries that the program injects.
//!
//! `cargo install` installs no library, and artifact dependencies are unstable, so a second cargo
//! builds them. A release build embeds them. A debug build refers to them by path.

use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use cargo_metadata::{Artifact, Message};

/// Each library's target name, and the variable that gives the program its path.
const LIBRARIES: [(&str, &str); 2] = [
    ("aqlhook_tool", "AQLHOOK_TOOL_LIBRARY"),
    ("aqlhook_virtual_gpu", "AQLHOOK_VIRTUAL_GPU_LIBRARY"),
];

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    let is_release = env::var("PROFILE")? == "release";
    let artifacts = build_libraries(is_release)?;
    watch_sources(&artifacts);

    let mut hasher = DefaultHasher::new();
    for (name, variable) in LIBRARIES {
        let artifact = artifacts.iter().find(|artifact| artifact.target.name == name);
        let path = artifact.and_then(|artifact| artifact.filenames.first());
        let path = path.ok_or(format!("cargo reported no artifact for {name}"))?;
        println!("cargo::rustc-env={variable}={path}");
        if is_release {
            hasher.write(&fs::read(path)?);
        }
    }
    println!("cargo::rustc-check-cfg=cfg(embeds_libraries)");
    if is_release {
        println!("cargo::rustc-cfg=embeds_libraries");
        println!("cargo::rustc-env=AQLHOOK_LIBRARIES_HASH={:016x}", hasher.finish());
    }
    Ok(())
}

fn build_libraries(is_release: bool) -> Result<Vec<Artifact>> {
    let output_directory = env::var("OUT_DIR")?;
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo
        .args(["build", "--package=aqlhook-tool", "--package=aqlhook-virtual-gpu"])
        .args(["--target", &env::var("TARGET")?, "--message-format=json-render-diagnostics"])
        .args(is_release.then_some("--release"))
        .args(Path::new("../Cargo.lock").exists().then_some("--locked"))
        // Not in the manifest, because the program gains too little for the longer build.
        .env("CARGO_PROFILE_RELEASE_LTO", "fat")
        .env("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "1")
        .env("CARGO_TARGET_DIR", &output_directory)
        .env("CARGO_BUILD_BUILD_DIR", &output_directory)
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    let output = cargo.stderr(Stdio::inherit()).output()?;
    output.status.success().ok_or("the injected libraries did not build")?;

    let mut artifacts = Vec::new();
    for message in Message::parse_stream(&output.stdout[..]) {
        if let Message::CompilerArtifact(artifact) = message? {
            artifacts.push(artifact);
        }
    }
    Ok(artifacts)
}

/// Runs this script again when a package of the workspace that the libraries contain changes.
fn watch_sources(artifacts: &[Artifact]) {
    if Path::new("../Cargo.lock").exists() {
        println!("cargo::rerun-if-changed=../Cargo.lock");
    }
    for artifact in
        artifacts.iter().filter(|artifact| artifact.package_id.repr.starts_with("path+"))
    {
        let source = artifact.target.src_path.as_path();
        let directory = source.parent().filter(|_| !artifact.target.is_custom_build());
        println!("cargo::rerun-if-changed={}", directory.unwrap_or(source));
        println!("cargo::rerun-if-changed={}", artifact.manifest_path);
    }
}
