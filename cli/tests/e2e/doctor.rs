//! `aqlhook doctor`, on the virtual GPU.

use std::process::Command;

use aqlhook_test_support::requires;

use crate::support::{AQLHOOK, Rocm, get_rocm_installations};

fn run_doctor(
    rocm: &Rocm,
    arguments: &[&str],
    variables: &[(&str, &str)],
) -> (Option<i32>, String) {
    let mut doctor = Command::new(AQLHOOK);
    doctor.args(["doctor", "--virtual-gpu"]).args(arguments).env_remove("HSA_TOOLS_LIB");
    doctor.env("ROCM_PATH", &rocm.prefix).envs(variables.iter().copied());
    let output = doctor.output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[requires(rocm)]
#[test]
fn all_checks_pass_on_each_runtime() {
    for rocm in get_rocm_installations() {
        let (status, report) = run_doctor(&rocm, &["--virtual-gpu=gpus=2,unruly=1"], &[]);
        assert_eq!(
            (status, report.matches("200 barriers marked and timed").count()),
            (Some(0), 2),
            "{report}"
        );
        let prefix = rocm.prefix.canonicalize().unwrap();
        assert!(
            report.contains(&format!("{}/lib", prefix.display())) && report.contains("core "),
            "{report}"
        );
    }
}

#[requires(rocm)]
#[test]
fn each_failed_check_suggests_fix() {
    let rocm = get_rocm_installations().pop().unwrap();
    for (variable, expected_fix) in [
        (("ROCM_PATH", "/no/such"), "correct or unset it"),
        (("HSA_TOOLS_LIB", "a.so:b.so"), "spaces between its entries"),
        (("HSA_TOOLS_LIB", "libm.so.6"), "no OnLoad"),
        (("AQLHOOK_PLUGINS", "lgo"), "no plugin \"lgo\""),
        (("ROCR_VISIBLE_DEVICES", "7"), "unset ROCR_VISIBLE_DEVICES"),
    ] {
        let (status, report) = run_doctor(&rocm, &[], &[variable]);
        let is_reported =
            report.lines().any(|line| line.starts_with("FAIL") && line.contains(expected_fix));
        assert!(status == Some(1) && is_reported, "{variable:?}: {report}");
    }
}

#[requires(rocm)]
#[test]
fn suggests_preload_with_rocprofiler_sdk() {
    let rocm = get_rocm_installations().pop().unwrap();
    let (_, report) = run_doctor(&rocm, &[], &[("ROCP_TOOL_LIBRARIES", "x.so")]);
    assert!(report.contains("use `aqlhook run`, or LD_PRELOAD"), "{report}");
}

#[requires(rocm)]
#[test]
fn reports_crash_hang_and_bypassed_plugins() {
    let rocm = get_rocm_installations().pop().unwrap();
    let tool = rocm.build_library("faulty_tool.c");
    for (fault, timeout, expected) in [
        ("crash", "60", "(SIGABRT)) while starting ROCr"),
        ("hang", "1", "hung for 1 s"),
        ("bypass", "60", "of 200 barriers, 0 were marked"),
    ] {
        let variables = [("HSA_TOOLS_LIB", tool.to_str().unwrap()), ("TEST_FAULT", fault)];
        let (status, report) = run_doctor(&rocm, &["--time-limit", timeout], &variables);
        assert!(status == Some(1) && report.contains(expected), "{fault}: {report}");
    }
}
