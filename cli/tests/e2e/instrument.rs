//! The `instrument` plugin, under real ROCr and HIP on the virtual GPU.

use std::path::PathBuf;

use aqlhook_test_support::requires;

use crate::support::{AQLHOOK, Rocm, Run, get_rocm_installations};

const CLONE_ONLY_FLAGS: [&str; 2] = ["-DCLONE_ONLY", "-Wl,-z,undefs"];

struct TestConfig<'a> {
    rocm: &'a Rocm,
    program: &'a PathBuf,
    isa: &'a str,
    version: u32,
}

impl TestConfig<'_> {
    fn compile_kernels(&self, isa: &str, flags: &[&str]) -> PathBuf {
        let version = format!("-mcode-object-version={}", self.version);
        self.rocm.build_code_object_with_flags(
            "instrumented.cl",
            isa,
            &[&["-cl-std=CL2.0", &version], flags].concat(),
        )
    }

    fn create_run(&self, case: &str) -> Run {
        let run = Run::new(AQLHOOK, self.program)
            .arguments([case])
            .gpu_options(&format!("arch={}", self.isa));
        let run = run.env("INSTRUMENTED_CODE_OBJECT", self.compile_kernels(self.isa, &[]));
        run.env("VERSION", self.version.to_string())
    }

    /// Returns the plugin's report for `case`, without the histogram bars.
    fn get_report(&self, case: &str, options: &str) -> String {
        self.create_run(case)
            .plugin(&format!("instrument:{options}"))
            .assert_success()
            .stderr
            .replace('#', "")
    }

    fn format_from_options(&self, isa: &str, flags: &[&str]) -> String {
        format!("kernel=^append,from='{}'", self.compile_kernels(isa, flags).display())
    }
}

/// Runs `test` on each runtime, with the first `limit` pairs of ISA and code object version that
/// the runtime supports.
fn for_each_config(limit: usize, test: impl Fn(&TestConfig)) {
    for rocm in &get_rocm_installations() {
        let program = &rocm.build_program("hip_probes.cpp");
        let targets: &[_] = match rocm.is_6_1_or_later() {
            true if rocm.is_6_3_or_later() => {
                &[("gfx90a", 6), ("gfx942", 6), ("gfx942", 5), ("gfx90a", 4)]
            }
            true => &[("gfx90a", 5), ("gfx942", 5), ("gfx942", 4)],
            false => &[("gfx90a", 4)],
        };
        for &(isa, version) in targets.iter().take(limit) {
            println!("{rocm:?}, {isa}, version {version}");
            let config = TestConfig { rocm, program, isa, version };
            test(&config);
        }
    }
}

#[track_caller]
fn assert_contains(report: &str, expected: &str) {
    assert!(report.contains(expected), "{report}");
}

#[requires(rocm, clang)]
#[test]
fn clone_replaces_dispatch_and_counters_are_reported() {
    for_each_config(usize::MAX, |config| {
        assert_contains(
            &config.get_report("many", "kernel=^(append|no_clone)"),
            "swapped append: 3000 dispatches\n  0  1000  \n  1  1000  \n  2  1000  \n\
             not swapped no_clone: 1 dispatch: its code object has no kernel __amd_crk_no_clonePv\n",
        );
    });
}

#[requires(rocm, clang)]
#[test]
fn each_replay_of_graph_is_swapped() {
    for_each_config(1, |config| {
        // HIP 5 does not capture a module's launches.
        if !config.rocm.is_6_1_or_later() {
            return;
        }
        let report = config.get_report("graph", "kernel=^append");
        assert_contains(&report, "swapped append: 6 dispatches\n  4  3  \n  7  3  \n");
    });
}

#[requires(rocm, clang)]
#[test]
fn clone_from_file_shares_variables_of_each_load() {
    for_each_config(1, |config| {
        let report = config
            .get_report("reloads", &config.format_from_options(config.isa, &CLONE_ONLY_FLAGS));
        assert_contains(&report, "swapped append: 3 dispatches\n  2  3  \n");
    });
}

#[requires(rocm, clang)]
#[test]
fn unusable_clone_is_reported_once() {
    for_each_config(1, |config| {
        for (options, reason) in [
            (config.format_from_options("gfx908", &CLONE_ONLY_FLAGS), "the file is for gfx908"),
            (
                config.format_from_options(config.isa, &[]),
                "the clone's code object has its own copy of the variable",
            ),
        ] {
            let report = config.get_report("unchanged", &options);
            let warning = format!("instrument: append runs unchanged: {reason}");
            assert_eq!(report.matches(&warning).count(), 1, "{report}");
            assert_contains(&report, &format!("not swapped append: 3 dispatches: {reason}"));
        }
    });
}

#[requires(rocm, clang)]
#[test]
fn side_kernel_runs_before_and_after_each_dispatch() {
    for_each_config(1, |config| {
        let side_kernel_plugin = format!(
            "'{}':kernel=^append",
            config.rocm.build_library("side_kernel_plugin.c").display()
        );
        let log = config
            .create_run("unchanged")
            .plugin(&side_kernel_plugin)
            .plugin("log:kernel=^(append|no_clone)")
            .assert_success();
        let kernels = log.stderr.lines().filter_map(|line| Some(line.split_once(" kernel=")?.1));
        assert_eq!(Vec::from_iter(kernels), ["no_clone", "append", "no_clone"].repeat(3), "{log}");
    });
}

#[requires(rocm, clang)]
#[test]
fn swap_on_hip_stream_adds_no_barrier() {
    for_each_config(1, |config| {
        let run = config.create_run("many").plugin("instrument:kernel=^append").plugin("log");
        let log = run.assert_success().stderr;
        assert_contains(&log, "swapped append: 3000 dispatches");
        let barrier_count = log.lines().filter(|line| line.contains("barrier-and")).count();
        assert!((1..100).contains(&barrier_count), "{barrier_count} barriers");
    });
}
