//! Plugin development: the examples, `aqlhook new`, `aqlhook plugins`, and invalid libraries.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use aqlhook_test_support::artifacts::{build_libraries, get_example_library};
use aqlhook_test_support::c_plugins::{Library, assert_command_succeeds};
use aqlhook_test_support::get_workspace_root;
use aqlhook_test_support::requires;

use crate::support::{AQLHOOK, Run, get_rocm_installations, lock_cpu};

fn run_aqlhook(directory: &Path, arguments: &[&str]) -> Output {
    Command::new(AQLHOOK).current_dir(directory).args(arguments).output().unwrap()
}

#[track_caller]
fn get_stdout(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Asserts exit code 2, and one line on stderr that contains each of `parts`.
#[track_caller]
fn assert_usage_error(output: Output, parts: &[&str]) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(
        (output.status.code(), output.stdout.len(), message.lines().count()),
        (Some(2), 0, 1),
        "{output:?}"
    );
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

/// Keeps the dependencies of generated projects between runs.
const PROJECT_TARGET: &str = concat!("--target-dir=", env!("CARGO_TARGET_TMPDIR"), "/projects");

#[track_caller]
fn assert_project_tests_pass(directory: &Path) {
    let mut cargo = Command::new(env!("CARGO"));
    let output = cargo.current_dir(directory).args(["test", PROJECT_TARGET]).output().unwrap();
    assert!(!String::from_utf8_lossy(&output.stderr).contains("warning"), "{output:?}");
    assert!(get_stdout(output.clone()).contains("2 passed"), "{output:?}");
}

/// Runs a HIP program that launches `append_digit` once and `demo::target_kernel` once, on each ROCm.
fn run_under_hip(plugins: &[String], check: impl Fn(&str)) {
    for rocm in get_rocm_installations() {
        let program = rocm.build_program("hip_kernels.hip");
        let run =
            Run::new(AQLHOOK, program).arguments(["target_kernel"]).gpu_options("kernel-time=1ms");
        check(&plugins.iter().fold(run, |run, plugin| run.plugin(plugin)).assert_success().stderr);
    }
}

#[track_caller]
fn assert_has_lines(text: &str, patterns: &[&str]) {
    for pattern in patterns {
        let line = aqlhook::Regex::new(&format!("(?m)^ *{pattern}$")).unwrap();
        assert_eq!(line.find_iter(text).count(), 1, "{pattern} in:\n{text}");
    }
}

/// Returns the concatenated `language` code blocks of `page`.
fn extract_code_blocks(page: &str, language: &str) -> String {
    let text = fs::read_to_string(get_workspace_root().join("docs").join(page)).unwrap();
    text.split("```").filter_map(|block| block.strip_prefix(&format!("{language}\n"))).collect()
}

fn quote_path(path: PathBuf) -> String {
    format!("'{}'", path.display())
}

#[track_caller]
fn assert_exports_one_symbol(library: &Path) {
    let symbols = Command::new("nm")
        .args(["--dynamic", "--defined-only", "--format=just-symbols"])
        .arg(library)
        .output();
    assert_eq!(get_stdout(symbols.unwrap()), "aqlhook_negotiate\n");
}

#[requires(rocm, hipcc)]
#[test]
fn examples_pass_check_and_run_together_under_hip() {
    let c_plugin =
        ["examples/count.c", "examples/grids.cpp"].map(|source| Library::build(source, &[]));
    let rust_plugin = ["slowest", "serialize"].map(get_example_library);
    let plugins = Vec::from_iter(
        rust_plugin
            .into_iter()
            .chain(c_plugin.iter().map(|library| library.path.clone()))
            .map(quote_path),
    );
    for plugin in &plugins {
        get_stdout(run_aqlhook(get_workspace_root(), &["check", plugin]));
    }
    run_under_hip(&plugins, |text| {
        for name in ["append_digit", r"void demo::target_kernel<int>\(int\*\)"] {
            let lines = [r"[1-9][\d.]*m?s  ", r"packet \d+ is ", "1  ", "1  1x1x1  "]
                .map(|prefix| format!("{prefix}{name}"));
            assert_has_lines(text, &lines.each_ref().map(String::as_str));
        }
    });
}

#[requires(rocm, hipcc)]
#[test]
fn new_projects_pass_their_tests_and_run_together_under_hip() {
    let _cpu_lock = lock_cpu();
    let directory = tempfile::Builder::new().prefix("a workspace").tempdir().unwrap();
    fs::write(directory.path().join("Cargo.toml"), "[workspace]\n").unwrap();
    let instructions = get_stdout(run_aqlhook(directory.path(), &["new", "In-Rust"]));
    assert!(instructions.contains("-p target/release/libIn_Rust.so"), "{instructions}");
    assert_project_tests_pass(&directory.path().join("In-Rust"));
    let rust_plugin =
        build_libraries(&directory.path().join("In-Rust"), &[PROJECT_TARGET]).remove(0);

    fs::create_dir(directory.path().join("In-C")).unwrap();
    get_stdout(run_aqlhook(directory.path(), &["new", "In-C/", "--lang", "C"]));
    let make_output = Command::new("make")
        .current_dir(directory.path().join("In-C"))
        .env("PATH", "/usr/bin:/bin")
        .output()
        .unwrap();
    assert!(
        make_output.stderr.is_empty()
            && get_stdout(make_output).contains("plugin In-C follows the queue rules")
    );

    let libraries = [rust_plugin, directory.path().join("In-C/libIn-C.so")];
    for library in &libraries {
        assert_exports_one_symbol(library);
    }
    run_under_hip(
        &libraries.map(|library| quote_path(library) + ":kernel=append_digit|target_kernel"),
        |text| {
            assert_has_lines(
                text,
                &[r"In-Rust: 2 launches took [\d.]+m?s", r"In-C: 2 launches took \d{7,} ns"],
            );
        },
    );
}

#[test]
fn tutorial_builds_on_checkout_by_relative_path() {
    let _cpu_lock = lock_cpu();
    let directory = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(get_workspace_root(), directory.path().join("the framework"))
        .unwrap();
    for (name, language) in [("linked", "rust"), ("copied", "c")] {
        get_stdout(run_aqlhook(
            directory.path(),
            &["new", name, "--lang", language, "--framework-path", "the framework"],
        ));
    }
    assert!(!directory.path().join("linked/vendor").exists());
    for (file, language) in [("linked/src/lib.rs", "rust"), ("copied/plugin.c", "c")] {
        fs::write(
            directory.path().join(file),
            extract_code_blocks("plugin-guide/tutorial.md", language),
        )
        .unwrap();
    }
    assert_project_tests_pass(&directory.path().join("linked"));
    assert_command_succeeds(Command::new("make").current_dir(directory.path().join("copied")));
}

#[test]
fn documented_c_plugins_pass_check() {
    let directory = tempfile::tempdir().unwrap();
    for language in ["c", "cpp"] {
        let source = directory.path().join("plugin").with_extension(language);
        fs::write(&source, extract_code_blocks("plugin-guide/c-plugins.md", language)).unwrap();
        let library = Library::build(source.to_str().unwrap(), &[]);
        get_stdout(run_aqlhook(get_workspace_root(), &["check", &library.with("")]));
    }
}

#[requires(rocm, hipcc)]
#[test]
fn plugin_in_c_calls_and_detours_hsa() {
    for rocm in get_rocm_installations() {
        let program = rocm.build_program("hip_kernels.hip");
        let plugin = quote_path(rocm.build_library("detour_plugin.c"));
        let outcome = Run::new(AQLHOOK, program)
            .arguments(["target_kernel"])
            .plugin(&plugin)
            .assert_success();
        assert_has_lines(&outcome.stderr, &["froze an executable on gfx90a"]);
        let in_process = aqlhook::sim::Gpu::new().load_library(&plugin).err().unwrap();
        assert!(in_process.to_string().contains("no HSA tables"), "{in_process}");
    }
}

#[test]
fn new_rejects_invalid_input_and_writes_nothing() {
    let directory = tempfile::tempdir().unwrap();
    fs::create_dir(directory.path().join("taken")).unwrap();
    fs::write(directory.path().join("taken/Cargo.toml"), "[package]\nname = 'mine'").unwrap();
    fs::write(directory.path().join("file"), "mine").unwrap();
    for name in ["two words", "9lives", ".", "..", "naïve", "a\"b", "$(x)", &"n".repeat(65)] {
        assert_usage_error(
            run_aqlhook(directory.path(), &["new", name]),
            &["is not a valid plugin name"],
        );
    }
    for (arguments, cause) in [
        ("aqlhook", "the framework's name"),
        ("taken", "not an empty directory"),
        ("file --lang c", "not an empty directory"),
        ("nowhere/fresh", "cannot create the directory"),
        (
            "fresh --framework-path nowhere",
            "\"nowhere\" is not a checkout of aqlhook: No such file",
        ),
        ("fresh --framework-path taken", "belongs to another package"),
    ] {
        let arguments = Vec::from_iter(["new"].into_iter().chain(arguments.split(' ')));
        assert_usage_error(run_aqlhook(directory.path(), &arguments), &[cause]);
    }
    let count_entries = |name: &str| fs::read_dir(directory.path().join(name)).unwrap().count();
    assert_eq!((count_entries("."), count_entries("taken")), (2, 1));
    assert_eq!(fs::read_to_string(directory.path().join("file")).unwrap(), "mine");
}

#[test]
fn plugins_lists_and_describes() {
    assert_has_lines(
        &get_stdout(run_aqlhook(get_workspace_root(), &["plugins"])),
        &["log +Writes one line for each packet"],
    );
    assert_has_lines(
        &get_stdout(run_aqlhook(get_workspace_root(), &["plugins", " LOG "])),
        &["log: Writes .*", "out=PATH .*"],
    );
    assert_usage_error(
        run_aqlhook(get_workspace_root(), &["plugins", "lgo"]),
        &["lgo", "the choices are"],
    );

    let library = Library::build("tests/fixtures/plugins/tables.c", &[]);
    let text =
        get_stdout(run_aqlhook(get_workspace_root(), &["plugins", library.path.to_str().unwrap()]));
    assert_has_lines(
        &text,
        &[
            "tables: Uses everything",
            r"width=SIZE +how wide a line is \(default: 2KiB\)",
            "period=TIME +between ticks",
            "open  lets the queue go on",
            "output, kernels, completion",
            "kernel=REGEX .*",
        ],
    );
}

/// Returns each path in `directory` with a part of its expected error message.
fn create_unloadable_libraries(directory: &Path) -> Vec<(PathBuf, &'static str)> {
    let library =
        fs::read(&Library::build("tests/fixtures/plugins/versioned.c", &[]).path).unwrap();
    let write_file = |name: &str, parts: &[&[u8]]| {
        fs::write(directory.join(name), parts.concat()).unwrap();
        directory.join(name)
    };
    // `e_type` is at offset 16 and `e_machine` at 18.
    let patch_header = |name, offset: usize, value: u16| {
        write_file(name, &[&library[..offset], &value.to_le_bytes(), &library[offset + 2..]])
    };
    let fifo = directory.join("fifo.so");
    assert_command_succeeds(Command::new("mkfifo").arg(&fifo));
    let zeros = vec![0; library.len() - 4096];
    vec![
        (write_file("truncated.so", &[&library[..4096]]), "truncated or corrupt"),
        (write_file("preallocated.so", &[&library[..4096], &zeros]), "truncated or corrupt"),
        (patch_header("aarch64.so", 18, libc::EM_AARCH64), "another architecture"),
        (patch_header("fixed-address.so", 16, libc::ET_EXEC), "expected a shared library"),
        (write_file("pie.so", &[&fs::read("/bin/sh").unwrap()]), "executable"),
        (fifo, "not a regular file"),
        (directory.into(), "not a regular file"),
    ]
}

#[requires(rocm)]
#[test]
fn unloadable_library_is_reported_once_inside_program() {
    let directory = tempfile::tempdir().unwrap();
    let program = get_rocm_installations().remove(0).build_program("agents.c");
    for (path, cause) in create_unloadable_libraries(directory.path()) {
        // The launcher does not see this variable, so only the tool library checks the path.
        let plugins = format!("AQLHOOK_PLUGINS={}", quote_path(path));
        let outcome = Run::new(AQLHOOK, &program).wrap_with(["env", &plugins]).assert_success();
        assert_eq!(
            outcome.stderr.lines().filter(|line| line.contains(cause)).count(),
            1,
            "{outcome}"
        );
        assert_eq!(outcome.stdout, "gfx90a\n");
    }
}

#[test]
fn library_that_is_truncated_at_any_length_is_rejected() {
    let library = Library::build("tests/fixtures/plugins/versioned.c", &[]);
    let file = fs::File::options().write(true).open(&library.path).unwrap();
    for length in (0..file.metadata().unwrap().len()).rev() {
        file.set_len(length).unwrap();
        let error = aqlhook::host::Definition::load(&library.path).err().unwrap().to_string();
        let expected = if length < 4 { "invalid ELF header" } else { "truncated" };
        assert!(error.contains(expected), "length {length}: {error}");
    }
}

#[test]
fn invalid_library_is_reported_once_before_program_starts() {
    let assert_rejected = |path: &Path, cause: &str| {
        let plugin = quote_path(path.into());
        for arguments in [
            &["run", "-p", &plugin, "--", "echo", "started"][..],
            &["plugins", &plugin],
            &["check", &plugin],
            &["replay", "-p", &plugin, "examples/demo.aqlcap"],
        ] {
            assert_usage_error(
                run_aqlhook(get_workspace_root(), arguments),
                &[path.to_str().unwrap(), cause],
            );
        }
    };
    assert_rejected(&get_workspace_root().join("libmissing.so"), "No such file");
    assert_rejected(&get_workspace_root().join("README.md"), "invalid ELF header");
    let directory = tempfile::tempdir().unwrap();
    for (path, cause) in create_unloadable_libraries(directory.path()) {
        assert_rejected(&path, cause);
    }
    for (flag, cause) in [
        ("-Daqlhook_negotiate=other", "does not export aqlhook_negotiate"),
        ("-Daqlhook_negotiate=OnLoad", "belongs in HSA_TOOLS_LIB"),
        ("-DUNRESOLVED", "undefined symbol: defined_nowhere"),
        ("-DVERSION=1000", "needs version 1000 of the plugin interface"),
        ("-DRESULT=NULL", "rejected version"),
        ("-DSIZE=8", "`aqlhook_plugin.size` is 8"),
    ] {
        assert_rejected(&Library::build("tests/fixtures/plugins/versioned.c", &[flag]).path, cause);
    }
}
