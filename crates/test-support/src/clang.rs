//! Compiles the sources in `tests/fixtures/kernels`.

use std::process::Command;

/// Returns the code object. The test needs `#[requires(clang)]`.
pub fn compile(sources: &[&str], isa: &str, version: u32, flags: &[&str]) -> Vec<u8> {
    let directory = tempfile::tempdir().unwrap();
    let (mut clang, built) = (Command::new("clang-19"), directory.path().join("built"));
    clang
        .current_dir(crate::get_workspace_root().join("tests/fixtures/kernels"))
        .env("TMPDIR", directory.path());
    if sources[0].ends_with(".hip") {
        clang.args(["--cuda-device-only", "--no-gpu-bundle-output", "-nogpuinc"]);
        clang.arg(format!("--offload-arch={isa}"));
    } else {
        clang.args(["--target=amdgcn-amd-amdhsa", &format!("-mcpu={isa}")]);
    }
    clang.args(["-nogpulib", "-O2", &format!("-mcode-object-version={version}")]).args(flags);
    let result = clang.args(sources).arg("-o").arg(&built).output();
    let result = result.expect("cannot run clang-19");
    assert!(result.status.success(), "{}", String::from_utf8_lossy(&result.stderr));
    std::fs::read(built).unwrap()
}
