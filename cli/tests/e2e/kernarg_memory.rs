//! Kernarg memory, under real ROCr on the virtual GPU.

use std::process::Command;

use aqlhook_test_support::artifacts::get_example_library;
use aqlhook_test_support::requires;

use crate::support::{AQLHOOK, Rocm, Run, get_rocm_installations};

fn create_run(rocm: &Rocm, name: &str) -> Run {
    let program = rocm.build_program("kernarg_memory.cpp");
    Run::new(AQLHOOK, program)
        .arguments([name])
        .env("TEST_TOOL", rocm.build_library("api_table_tool.c"))
}

#[requires(rocm)]
#[test]
fn kernarg_pool_is_allocated_as_executable() {
    for rocm in get_rocm_installations() {
        // The pool is allocated for the first buffer that a plugin requests.
        let plugin =
            format!("'{}':action=allocate", get_example_library("rewrite_fixture").display());
        let outcome = create_run(&rocm, "flags").plugin(&plugin).assert_success();
        assert_eq!(outcome.stdout, "flags 4\n", "{outcome}");
    }
}

/// Whether `capture` could read the arguments of each packet of a case.
fn capture_argument_presence(rocm: &Rocm, name: &str) -> Vec<bool> {
    let code = rocm.build_code_object("resource_kernel.cl", "gfx90a");
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("capture");
    let run = create_run(rocm, name).env("CODE_OBJECT", code);
    run.plugin(&format!("capture:out='{}'", file.display())).assert_success();
    let dump = Command::new(AQLHOOK).args(["dump", "--format=jsonl"]).arg(file).output();
    let stdout = String::from_utf8(dump.unwrap().stdout).unwrap();
    let records = stdout.lines().map(|line| line.parse::<serde_json::Value>().unwrap());
    (records.filter(|record| record["record"] == "packet"))
        .map(|record| record["kernargs"].as_str().is_some_and(|bytes| !bytes.is_empty()))
        .collect()
}

#[requires(rocm, clang)]
#[test]
fn arguments_that_host_cannot_read_are_empty() {
    for rocm in get_rocm_installations() {
        assert_eq!(capture_argument_presence(&rocm, "unreadable_kernargs"), [true, false, false]);
        assert_eq!(capture_argument_presence(&rocm, "freed"), [true, false]);
    }
}

#[requires(rocm, clang)]
#[test]
fn clone_gets_arguments_that_are_written_after_submission() {
    for rocm in get_rocm_installations() {
        let code =
            rocm.build_code_object_with_flags("instrumented.cl", "gfx90a", &["-cl-std=CL2.0"]);
        let run = create_run(&rocm, "written_after_submission").env("CODE_OBJECT", code);
        assert_eq!(run.plugin("instrument:kernel=^append").assert_success().stdout, "42\n7\n");
    }
}
