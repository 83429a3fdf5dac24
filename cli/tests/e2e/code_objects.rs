//! Kernel identity and the API tables, under real ROCr and HIP on the virtual GPU.

use std::path::PathBuf;

use aqlhook_test_support::requires;

use crate::support::{AQLHOOK, Outcome, Rocm, Run, get_rocm_installations};

fn get_detour_fixture() -> PathBuf {
    aqlhook_test_support::artifacts::get_example_library("detour_fixture")
}

fn create_run(rocm: &Rocm, source: &str, case: &str) -> Run {
    let run = Run::new(AQLHOOK, rocm.build_program(source));
    run.arguments([case]).env("TEST_TOOL", rocm.build_library("api_table_tool.c"))
}

/// Parses the lines of the `log` plugin.
fn get_logged_kernel_names(outcome: &Outcome) -> Vec<&str> {
    outcome.stderr.lines().filter_map(|line| Some(line.split_once(" kernel=")?.1)).collect()
}

/// Asserts that case `name` of `loading.cpp` dispatches `kernels`, and that the plugin writes
/// `expected_report`.
fn assert_loading_case(source: &str, name: &str, kernels: &[&str], expected_report: &str) {
    for rocm in get_rocm_installations() {
        let code = rocm.build_code_object(source, "gfx90a");
        let directory = tempfile::tempdir().unwrap();
        let report_path = directory.path().join("report");
        let plugin = format!(
            "{}:original={},out={}",
            get_detour_fixture().display(),
            code.display(),
            report_path.display()
        );
        let run = create_run(&rocm, "loading.cpp", name).plugin("log").plugin(&plugin);
        let outcome = run
            .env("CODE_OBJECT", &code)
            .env("OUTPUT_DIRECTORY", directory.path())
            .assert_success();
        assert_eq!(get_logged_kernel_names(&outcome), kernels, "{outcome}");
        assert_eq!(std::fs::read_to_string(report_path).unwrap(), expected_report, "{outcome}");
    }
}

fn format_load_events(description: &str) -> String {
    format!("loaded {description}\nunloaded {description}\n")
}

#[requires(rocm, clang)]
#[test]
fn code_object_bytes_outlive_their_source() {
    for (name, origin) in [
        ("memory", "memory"),
        ("deprecated_call", "memory"),
        ("patched_mapping", "memory"),
        ("deleted_file", "a b#1%.co+0"),
        ("overwritten_file", "a b#1%.co+0"),
        ("part_of_file", "a b#1%.co+5000"),
    ] {
        for source in ["store_constant.cl", "large_code_object.cl"] {
            assert_loading_case(
                source,
                name,
                &["store_constant"],
                &format_load_events(&format!("intact from {origin}")),
            );
        }
    }
}

#[requires(rocm, clang)]
#[test]
fn loads_of_equal_bytes_share_one_copy() {
    let expected_report =
        format_load_events("intact from memory").repeat(2) + "2 loads share a copy\n";
    assert_loading_case(
        "large_code_object.cl",
        "two_buffers",
        &["store_constant"; 2],
        &expected_report,
    );
}

#[requires(rocm, clang)]
#[test]
fn only_frozen_executables_are_reported_and_shutdown_unloads_them() {
    let expected_report = format_load_events("intact from memory").repeat(2);
    assert_loading_case(
        "store_constant.cl",
        "never_frozen_or_never_destroyed",
        &["store_constant"; 2],
        &expected_report,
    );
}

#[requires(rocm, clang)]
#[test]
fn version_1_00_of_loader_extension_lacks_only_uri() {
    assert_loading_case(
        "store_constant.cl",
        "oldest_extension",
        &["store_constant"],
        &format_load_events("intact from unknown"),
    );
}

#[requires(rocm, clang)]
#[test]
fn code_objects_loaded_by_earlier_tool_are_registered() {
    let later = format_load_events("intact from memory");
    let expected_report = format!("loaded intact from a b#1%.co+0\n{later}");
    assert_loading_case(
        "store_constant.cl",
        "earlier_tool",
        &["store_constant"; 2],
        &expected_report,
    );
}

#[requires(rocm, hipcc)]
#[test]
fn hip_kernel_names_are_resolved() {
    for rocm in get_rocm_installations() {
        let program = rocm.build_program("hip_kernels.hip");
        let outcome =
            Run::new(AQLHOOK, program).arguments(["target_kernel"]).plugin("log").assert_success();
        let mut names = get_logged_kernel_names(&outcome);
        names.retain(|name| !name.starts_with("__amd_rocclr_"));
        assert_eq!(names, ["append_digit", "void demo::target_kernel<int>(int*)"], "{outcome}");
    }
}

#[requires(rocm)]
#[test]
fn detours_chain_with_each_other_and_with_other_tools_through_restart() {
    let directory = tempfile::tempdir().unwrap();
    let copy = |name: &str| {
        std::fs::copy(get_detour_fixture(), directory.path().join(name)).unwrap();
        directory.path().join(name).display().to_string()
    };
    let (first, failing, second) = (copy("first.so"), copy("failing.so"), copy("second.so"));
    for rocm in get_rocm_installations() {
        let outcome = create_run(&rocm, "detours.cpp", "chain")
            .plugin(&format!("{first}:digit=1"))
            .plugin(&format!("{failing}:digit=5,fails"))
            .plugin(&format!("{second}:digit=2"))
            .plugin(&format!("{first}:digit=1"))
            .assert_success();
        // The tool appends 9 when it is listed later, then earlier, then later again.
        let later = "all 912, real 0, next 2\n";
        assert_eq!(
            outcome.stdout,
            format!("{later}all 129, real 9, next 29\n{later}"),
            "{outcome}"
        );
    }
}

#[requires(rocm)]
#[test]
fn detour_receives_shadow_queue_and_missing_entry_is_none() {
    let plugin = format!("{}:digit=1", get_detour_fixture().display());
    for rocm in get_rocm_installations() {
        let outcome = create_run(&rocm, "detours.cpp", "detour_receives_shadow_queue")
            .plugin(&plugin)
            .assert_success();
        let queue = outcome.stdout.lines().next().unwrap();
        assert_eq!(outcome.stdout, format!("{queue}\ndetour: {queue} HSA status 0x0\n"));
        create_run(&rocm, "detours.cpp", "missing_entry").plugin(&plugin).assert_success();
    }
}

#[requires(rocm)]
#[test]
fn second_gpu_reports_its_lds_size() {
    for rocm in get_rocm_installations() {
        let run = Run::new(AQLHOOK, rocm.build_program("dispatches.c"))
            .arguments(["65537"])
            .gpu_options("gpus=2");
        run.plugin("validate").assert_failure("the LDS size is 65537; the GPU has 65536 bytes");
    }
}

#[requires(rocm)]
#[test]
fn detour_that_panics_or_throws_disables_its_plugin_and_call_is_made_once() {
    for rocm in get_rocm_installations() {
        let plugins = [
            (format!("{}:digit=1", get_detour_fixture().display()), "it panicked: detour failure"),
            (
                rocm.build_library("throwing_detour_plugin.cpp").display().to_string(),
                "detour failure",
            ),
        ];
        for (plugin, cause) in &plugins {
            for stage in
                ["before_next", "after_next", "after_tables_next", "after_real", "after_own_call"]
            {
                let run = create_run(&rocm, "detours.cpp", "failure").env("FAILURE_STAGE", stage);
                let outcome = run.plugin(plugin).assert_success();
                let reports = outcome.stderr.lines().filter(|line| line.ends_with(cause));
                let reports = reports.filter(|line| line.starts_with("aqlhook"));
                assert_eq!(reports.count(), 1, "{stage}: {outcome}");
            }
            let outcome = create_run(&rocm, "detours.cpp", "exception_from_next")
                .plugin(plugin)
                .assert_success();
            assert!(!outcome.stderr.contains("plugin"), "{outcome}");
        }
    }
}

#[requires(rocm)]
#[test]
fn two_detours_of_one_entry_in_one_plugin_run_in_order() {
    for rocm in get_rocm_installations() {
        let cpp = rocm.build_library("throwing_detour_plugin.cpp").display().to_string();
        for plugin in [format!("{}:digit=1", get_detour_fixture().display()), cpp] {
            create_run(&rocm, "detours.cpp", "two_in_one_plugin").plugin(&plugin).assert_success();
        }
    }
}
