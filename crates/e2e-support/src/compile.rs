//! Finds ROCm, and compiles the sources in `cli/tests/fixtures`.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

pub const FIXTURE_DIRECTORY: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../../cli/tests/fixtures");
const FIXTURE_HEADERS: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../../cli/tests/fixtures/headers");
const PUBLIC_HEADERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../include");

/// One installation of ROCm. Its methods take a fixture's file name, without the directory.
#[derive(Clone, Debug)]
pub struct Rocm {
    pub prefix: PathBuf,
    /// Caches the compiled fixtures between test runs.
    build_directory: PathBuf,
}

impl Rocm {
    pub fn new(prefix: impl Into<PathBuf>, build_directory: impl Into<PathBuf>) -> Self {
        Self { prefix: prefix.into(), build_directory: build_directory.into() }
    }

    /// Returns the installations to test. There is at least one.
    pub fn find_installations(build_directory: &str) -> Vec<Self> {
        let prefixes = aqlhook_test_support::get_rocm_prefixes();
        prefixes.into_iter().map(|prefix| Self::new(prefix, build_directory)).collect()
    }

    /// Whether this ROCm supports gfx942 and scratch events.
    pub fn is_6_1_or_later(&self) -> bool {
        self.prefix.join("include/hsa/hsa_amd_tool.h").exists()
    }

    /// Whether this ROCm loads code objects of version 6.
    pub fn is_6_3_or_later(&self) -> bool {
        let header = fs::read_to_string(self.prefix.join("include/hsa/hsa_ext_amd.h"));
        header.is_ok_and(|header| header.contains("hsa_amd_enable_logging"))
    }

    /// Builds a program from a `.c`, `.cpp` or `.hip` file. If `source` starts with `hip_`, the
    /// program is linked with HIP.
    pub fn build_program(&self, source: &str) -> PathBuf {
        self.build_program_with_flags(source, &[])
    }

    /// Like [`Self::build_program`], with more `flags` for the host compiler.
    pub fn build_program_with_flags(&self, source: &str, flags: &[&str]) -> PathBuf {
        let mut link = self.create_compiler(source);
        link.args(flags);
        if source.starts_with("hip_") {
            if source.ends_with(".hip") {
                let mut compile = Command::new(self.find_tool("bin/hipcc", "hipcc"));
                compile.args([
                    "-std=c++17",
                    "--offload-arch=gfx90a",
                    "-fPIC",
                    "-c",
                    "-I",
                    PUBLIC_HEADERS,
                    "-I",
                    FIXTURE_HEADERS,
                    source,
                ]);
                // This fixture uses the API table, whose layout depends on the runtime's headers.
                if source == "hip_bench.hip" {
                    compile.args(["-DAMD_INTERNAL_BUILD", "-I"]).arg(self.prefix.join("include"));
                }
                link.arg(self.build_cached(source, compile));
            } else {
                link.args(["-D__HIP_PLATFORM_AMD__", source]);
            }
            link.arg("-lamdhip64");
        } else {
            link.arg(source);
        }
        let libraries = self.prefix.join("lib");
        link.arg("-L").arg(&libraries).arg(format!("-Wl,-rpath,{}", libraries.display()));
        link.args(["-rdynamic", "-lhsa-runtime64", "-ldl"]);
        self.build_cached(source, link)
    }

    /// Builds a program that does not use ROCm.
    pub fn build_host_program(&self, source: &str) -> PathBuf {
        let mut compile = self.create_compiler(source);
        compile.arg(source);
        self.build_cached(source, compile)
    }

    /// Builds a shared library, such as a tool for `HSA_TOOLS_LIB`.
    pub fn build_library(&self, source: &str) -> PathBuf {
        let mut compile = self.create_compiler(source);
        compile.args(["-shared", "-fPIC", source]);
        self.build_cached(source, compile)
    }

    /// Builds a code object from an OpenCL file.
    pub fn build_code_object(&self, source: &str, architecture: &str) -> PathBuf {
        self.build_code_object_with_flags(source, architecture, &[])
    }

    /// Like [`Self::build_code_object`], with `flags` that override the defaults.
    pub fn build_code_object_with_flags(
        &self,
        source: &str,
        architecture: &str,
        flags: &[&str],
    ) -> PathBuf {
        let mut compile = Command::new(self.find_tool("llvm/bin/clang", "clang-19"));
        // Version 4 is the last that ROCr 5.2 loads.
        compile.args(["--target=amdgcn-amd-amdhsa", "-mcode-object-version=4", "-nogpulib", "-O2"]);
        compile.args([&format!("-mcpu={architecture}"), source]).args(flags);
        self.build_cached(source, compile)
    }

    fn create_compiler(&self, source: &str) -> Command {
        let (name, standard) =
            if source.ends_with(".c") { ("cc", "-std=c11") } else { ("c++", "-std=c++17") };
        let mut compiler = Command::new(name);
        compiler.args([
            standard,
            "-g1",
            "-Wall",
            "-Werror",
            "-pthread",
            "-DAMD_INTERNAL_BUILD",
            "-I",
            PUBLIC_HEADERS,
            "-I",
            FIXTURE_HEADERS,
        ]);
        if source.starts_with("bench_") || source.starts_with("soak") {
            compiler.arg("-O2");
        }
        if self.prefix != Path::new("/usr") {
            compiler.arg("-isystem").arg(self.prefix.join("include"));
        }
        compiler
    }

    fn find_tool(&self, relative_path: &str, fallback_name: &str) -> PathBuf {
        let path = self.prefix.join(relative_path);
        if path.exists() { path } else { fallback_name.into() }
    }

    /// Runs `create_compiler`, unless the output for the same command, source and headers is cached.
    fn build_cached(&self, source: &str, mut compiler: Command) -> PathBuf {
        let source_directory = find_source_directory(source);
        let headers = [FIXTURE_HEADERS, PUBLIC_HEADERS]
            .into_iter()
            .flat_map(|directory| fs::read_dir(directory).unwrap());
        let mut inputs: Vec<PathBuf> = headers.map(|entry| entry.unwrap().path()).collect();
        inputs.retain(|path| path.extension().is_some_and(|extension| extension == "h"));
        inputs.sort();
        inputs.push(source_directory.join(source));
        let mut hasher = DefaultHasher::new();
        format!("{compiler:?}").hash(&mut hasher);
        for input in &inputs {
            fs::read(input).unwrap().hash(&mut hasher);
        }

        let name = format!("{}-{:016x}", source.replace('.', "-"), hasher.finish());
        let output_path = self.build_directory.join(name);
        let lock_file = File::create(output_path.with_extension("lock")).unwrap();
        lock_file.lock().unwrap();
        if !output_path.exists() {
            let partial_path = output_path.with_extension("part");
            // hipcc does not delete its temporary directories.
            let temporary_directory = tempfile::tempdir().unwrap();
            compiler.current_dir(source_directory).env("TMPDIR", temporary_directory.path());
            let result = compiler.env_remove("LD_PRELOAD").arg("-o").arg(&partial_path).output();
            let output = result.unwrap_or_else(|error| panic!("{compiler:?}: {error}"));
            let stderr = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.success(), "{compiler:?}\n{stderr}");
            fs::rename(partial_path, &output_path).unwrap();
        }
        output_path
    }
}

fn find_source_directory(source: &str) -> PathBuf {
    ["programs", "plugins", "libraries", "kernels"]
        .into_iter()
        .map(|kind| Path::new(FIXTURE_DIRECTORY).join(kind))
        .find(|directory| directory.join(source).exists())
        .unwrap_or_else(|| panic!("no fixture {source:?} in {FIXTURE_DIRECTORY}"))
}
