//! Checks numbers against the installed C headers, by compiling `static_assert`s.

use std::fmt::Write as _;
use std::io::Write as _;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// The `include/hsa` directory of each ROCm installation that the tests are to use.
pub fn get_hsa_header_directories() -> Vec<PathBuf> {
    crate::get_rocm_prefixes().iter().map(|prefix| prefix.join("include/hsa")).collect()
}

pub fn header_contains(header: &Path, name: &str) -> bool {
    std::fs::read_to_string(header).is_ok_and(|text| text.contains(name))
}

/// C++ expressions with the values that Rust has for them.
#[derive(Default)]
pub struct Assertions(String);

impl Assertions {
    /// Adds C++ that later assertions use.
    pub fn declare(&mut self, source: &str) {
        self.0.push_str(source);
    }

    pub fn equal(&mut self, expression: &str, value: impl std::fmt::Display) {
        writeln!(self.0, "static_assert((long long)({expression}) == {value}, \"\");").unwrap();
    }

    /// Fails with the compiler's messages unless every assertion holds.
    pub fn check(&self, directory: &Path, headers: &[&str]) {
        let includes: String = headers
            .iter()
            .map(|name| format!("#include \"{}\"\n", directory.join(name).display()))
            .collect();
        let mut compiler = Command::new("c++")
            .args(["-std=c++17", "-fsyntax-only", "-w", "-DAMD_INTERNAL_BUILD", "-x", "c++", "-"])
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .expect("c++ is installed");
        write!(compiler.stdin.take().unwrap(), "#include <cstddef>\n{includes}{}", self.0).unwrap();
        let result = compiler.wait_with_output().unwrap();
        assert!(
            result.status.success(),
            "{directory:?}:\n{}",
            String::from_utf8_lossy(&result.stderr)
        );
    }
}
