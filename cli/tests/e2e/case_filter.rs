//! Runs one C++ case by its name. The crate's doc comment has the command.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use aqlhook_e2e_support::FIXTURE_DIRECTORY;

const MODULE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e");

/// The value of `AQLHOOK_TEST_CASE`. Panics if no program defines that case.
static SELECTED_CASE: LazyLock<Option<String>> = LazyLock::new(|| {
    let case = env::var("AQLHOOK_TEST_CASE").ok()?;
    assert!(!find_programs(&case).is_empty(), "AQLHOOK_TEST_CASE={case:?} matches no TEST(...)");
    Some(case)
});

/// Whether a test that iterates over the cases of a program should run `case`.
pub fn is_case_selected(case: &str) -> bool {
    SELECTED_CASE.as_ref().is_none_or(|selected| selected == case)
}

/// Returns the path and text of each file in `directory`.
fn read_sources(directory: &Path) -> impl Iterator<Item = (PathBuf, String)> + use<> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.is_file()).map(|path| {
        let text = fs::read_to_string(&path).unwrap();
        (path, text)
    })
}

/// Returns the file names of the programs that define `case`.
fn find_programs(case: &str) -> Vec<String> {
    read_sources(&Path::new(FIXTURE_DIRECTORY).join("programs"))
        .filter(|(_, text)| text.contains(&format!("TEST({case})")))
        .map(|(path, _)| path.file_name().unwrap().display().to_string())
        .collect()
}

/// Returns the full names of the tests that run `case` of `program`: those that iterate over all
/// cases of `program`, or else those that contain `case` as a string literal.
fn find_tests(program: &str, case: &str) -> Vec<String> {
    let (program_literal, case_literal) = (format!("{program:?}"), format!("{case:?}"));
    let (mut iterating_tests, mut naming_tests) = (Vec::new(), Vec::new());
    for (path, text) in read_sources(Path::new(MODULE_DIRECTORY)) {
        if !text.contains(&program_literal) {
            continue;
        }
        let module = path.file_stem().unwrap().display();
        let mut sections = text.split("\n#[test]\nfn ");
        let is_in_shared_helper = sections.next().unwrap().contains(&case_literal);
        for section in sections {
            let (function, _) = section.split_once("\n}\n").unwrap();
            let name = format!("{module}::{}", function.split_once('(').unwrap().0);
            let iterates = function.contains("run_all_cases(") || function.contains("list_cases(");
            if iterates && function.contains(&program_literal) {
                iterating_tests.push(name);
            } else if is_in_shared_helper || function.contains(&case_literal) {
                naming_tests.push(name);
            }
        }
    }
    if iterating_tests.is_empty() { naming_tests } else { iterating_tests }
}

#[test]
#[ignore = "runs the case that AQLHOOK_TEST_CASE selects"]
fn run_selected_case() {
    let case = SELECTED_CASE.as_ref().expect("AQLHOOK_TEST_CASE is not set");
    let tests: Vec<String> =
        find_programs(case).iter().flat_map(|program| find_tests(program, case)).collect();
    assert!(!tests.is_empty(), "no test runs the case {case:?}");
    let mut test_binary = Command::new(env::current_exe().unwrap());
    let status = test_binary.arg("--exact").args(&tests).status().unwrap();
    assert!(status.success(), "{tests:?}: {status}");
}

#[test]
fn every_case_is_selectable() {
    // The benchmark runs the `bench` programs, `interactive.cpp` is driven through stdin, and
    // `forks.cpp` executes these two cases itself.
    const INDIRECT_CASES: [&str; 3] = ["read_commands", "has_no_aqlhook_descriptor", "work"];
    let mut unselectable = Vec::new();
    for (path, text) in read_sources(&Path::new(FIXTURE_DIRECTORY).join("programs")) {
        let program = path.file_name().unwrap().to_str().unwrap();
        let cases = text.lines().filter_map(|line| line.strip_prefix("TEST(")?.split(')').next());
        for case in
            cases.filter(|case| !program.contains("bench") && !INDIRECT_CASES.contains(case))
        {
            if find_tests(program, case).is_empty() {
                unselectable.push(format!("{program}: {case}"));
            }
        }
    }
    assert!(unselectable.is_empty(), "no test runs {unselectable:#?}");
}
