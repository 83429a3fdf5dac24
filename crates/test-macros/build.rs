//! Finds the tools that tests require. The test harness cannot ignore a test at run time.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

fn get_path_list(variable: &str) -> Option<Vec<PathBuf>> {
    println!("cargo::rerun-if-env-changed={variable}");
    env::var_os(variable).map(|list| env::split_paths(&list).collect())
}

fn main() {
    let mut rocm_prefixes = get_path_list("AQLHOOK_TEST_ROCM").unwrap_or_else(|| {
        let configured = get_path_list("ROCM_PATH").unwrap_or_default();
        [configured, vec!["/opt/rocm".into(), "/usr".into()]].concat()
    });
    rocm_prefixes.retain(|prefix| prefix.join("include/hsa/hsa.h").exists());
    let rocm_list = env::join_paths(&rocm_prefixes).expect("no prefix contains a separator");
    println!("cargo::rustc-env=ROCM_PREFIXES={}", rocm_list.display());

    let mut search_path = get_path_list("PATH").unwrap_or_default();
    search_path.retain(|directory| directory.is_dir());
    let is_on_path = |name| search_path.iter().any(|directory| directory.join(name).exists());
    let rocm_has = |path| rocm_prefixes.iter().any(|prefix| prefix.join(path).exists());
    let rocm_declares = |name| {
        let header = |prefix: &PathBuf| prefix.join("include/hsa/hsa_ext_amd.h");
        let mut texts = rocm_prefixes.iter().flat_map(|path| std::fs::read_to_string(header(path)));
        texts.any(|text| text.contains(name))
    };
    let import = Command::new("python3").args(["-c", "import perfetto.protos"]).output();
    let unshare = Command::new("unshare").args(["-Urpf", "true"]).output();
    let tools = [
        ("rocm", !rocm_prefixes.is_empty()),
        ("rocm_6_3", rocm_declares("hsa_amd_enable_logging")),
        ("hipcc", rocm_has("bin/hipcc") || is_on_path("hipcc")),
        ("clang", is_on_path("clang-19")),
        ("llvm_headers", Path::new("/usr/include/llvm-19").exists()),
        ("opencl_headers", Path::new("/usr/include/CL/cl_icd.h").exists()),
        ("pocl", Path::new("/etc/OpenCL/vendors/pocl.icd").exists()),
        ("namespaces", unshare.is_ok_and(|output| output.status.success())),
        ("perfetto", import.is_ok_and(|output| output.status.success())),
    ];

    // In CI a missing tool is a failure, so nothing is ignored there.
    println!("cargo::rerun-if-env-changed=CI");
    let is_ci = env::var_os("CI").is_some();
    let states = tools.map(|(name, is_installed)| format!("{name}={}", is_installed || is_ci));
    println!("cargo::rustc-env=TOOLS={}", states.join(" "));
    if tools.iter().any(|(_, is_installed)| !is_installed) {
        for directory in &search_path {
            println!("cargo::rerun-if-changed={}", directory.display());
        }
    }
}
