//! Runs one workload with and without aqlhook, in turn.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Instant;

use aqlhook_e2e_support::{Rocm, Run};
use aqlhook_test_support::c_plugins::Library;
use tempfile::TempDir;

use crate::AQLHOOK;

/// Other load on the machine only adds time, so each measurement is the minimum of this many runs.
pub const RUN_COUNT: usize = 5;

pub struct BenchmarkRunner {
    pub rocm: Rocm,
    pub directory: TempDir,
    pub rust_plugin: String,
    pub c_plugin: String,
    _c_library: Library,
    /// An `LD_PRELOAD` assignment with the virtual GPU but without the tool library.
    virtual_gpu_preload: String,
}

/// One way to run a workload.
#[derive(Clone, Default)]
pub struct Variant {
    /// Space-separated `NAME=value` environment variables.
    settings: String,
    uses_aqlhook: bool,
    plugins: Vec<String>,
}

impl Variant {
    /// Loads `library`, which may be empty, instead of aqlhook.
    pub fn with_other_tool(library: &str, settings: &str) -> Self {
        Self { settings: format!("{settings} HSA_TOOLS_LIB={library}"), ..Self::default() }
    }

    pub fn with_aqlhook(settings: &str, plugins: &[&str]) -> Self {
        let plugins = plugins.iter().map(|&plugin| plugin.into()).collect();
        Self { settings: format!("{settings} SHADOWED=1"), uses_aqlhook: true, plugins }
    }
}

/// The metrics that a program printed, and its `wall_time` in nanoseconds. Empty after a crash or
/// hang.
pub type Measurements = HashMap<String, f64>;

impl BenchmarkRunner {
    pub fn new() -> Self {
        let rocm = Rocm::find_installations(env!("CARGO_TARGET_TMPDIR")).remove(0);
        let rust_library = aqlhook_test_support::artifacts::get_example_library("pass_through");
        let c_library = Library::build("benches/plugins/pass_through.c", &["-O2"]);
        let preloaded =
            Run::new(AQLHOOK, "printenv").arguments(["LD_PRELOAD"]).assert_success().stdout;
        let gpu = preloaded.trim().split(':').find(|path| path.contains("virtual_gpu")).unwrap();
        Self {
            virtual_gpu_preload: format!("LD_PRELOAD={gpu}"),
            rocm,
            directory: TempDir::new().unwrap(),
            rust_plugin: format!("'{}'", rust_library.display()),
            c_plugin: format!("'{}'", c_library.path.display()),
            _c_library: c_library,
        }
    }

    pub fn get_output_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Returns the `-p` value for a shipped plugin, with `out` set to a file named after `plugin`.
    pub fn format_plugin(&self, plugin: &str) -> String {
        match plugin {
            "serialize" => plugin.into(),
            _ => format!("{plugin}:out='{}'", self.get_output_path(plugin).display()),
        }
    }

    /// `workload` is a case's name, then its settings.
    pub fn run(&self, workload: &str, variant: &Variant) -> Measurements {
        let (case, shape) = workload.split_once(' ').unwrap_or((workload, ""));
        let source =
            if matches!(case, "launches" | "graph") { "hip_bench.hip" } else { "bench_hsa.cpp" };
        let flags: &[&str] = if case == "load" { &["-DMANY"] } else { &[] };
        let kernels = self.rocm.build_code_object_with_flags("bench_kernels.cl", "gfx90a", flags);
        let program = self.rocm.build_program(source);
        // Outputs of earlier runs would be kept, beside the new ones.
        for entry in std::fs::read_dir(self.directory.path()).unwrap() {
            std::fs::remove_file(entry.unwrap().path()).unwrap();
        }
        let run = Run::new(AQLHOOK, "env")
            .arguments(["--chdir".as_ref(), self.directory.path().as_os_str()])
            .arguments((!variant.uses_aqlhook).then_some(&self.virtual_gpu_preload))
            .arguments(shape.split_whitespace().chain(variant.settings.split_whitespace()))
            .arguments([program.as_os_str(), case.as_ref()])
            .env("TEST_TOOL", self.rocm.build_library("api_table_tool.c"))
            .env("CODE_OBJECT", kernels);
        let run = variant.plugins.iter().fold(run, |run, plugin| run.plugin(plugin));
        let start = Instant::now();
        let outcome = run.execute();
        let wall_time = ("wall_time".into(), start.elapsed().as_nanos() as f64);
        if !outcome.status.success() {
            assert!(!variant.uses_aqlhook, "{outcome}");
            return Measurements::new();
        }
        let parse_metric = |line: &str| {
            line.split_once(' ').and_then(|(name, value)| Some((name.into(), value.parse().ok()?)))
        };
        outcome.stdout.lines().filter_map(parse_metric).chain([wall_time]).collect()
    }

    /// Returns the minimum measurements of each variant. A variant that fails is not run again.
    pub fn compare<const N: usize>(
        &self,
        workload: &str,
        variants: [Variant; N],
    ) -> [Measurements; N] {
        let mut best = variants.each_ref().map(|variant| self.run(workload, variant));
        for _ in 1..RUN_COUNT {
            for (variant, best) in
                variants.iter().zip(&mut best).filter(|(_, best)| !best.is_empty())
            {
                let next = self.run(workload, variant);
                best.retain(|name, value| {
                    let Some(next_value) = next.get(name) else { return false };
                    *value = next_value.min(*value);
                    true
                });
            }
        }
        best
    }
}
