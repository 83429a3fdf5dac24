//! `aqlhook new`.

mod framework_source;

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, bail, ensure};
use toml::{Table, Value};

const MAX_NAME_LENGTH: usize = 64;
/// The directory of a project's copy of the framework, which is not published to a registry.
const VENDOR_DIRECTORY: &str = "vendor/aqlhook";

#[derive(clap::Args)]
pub struct Arguments {
    /// The plugin's name, which is also the name of the new directory
    #[arg(value_name = "NAME")]
    directory: PathBuf,
    /// The plugin's language
    #[arg(long, value_enum, ignore_case = true, default_value = "rust")]
    lang: Language,
    /// Depend on this checkout of aqlhook, instead of copying the framework into the project
    #[arg(long, value_name = "DIRECTORY")]
    framework_path: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Language {
    Rust,
    C,
}

struct Project {
    files: Vec<(PathBuf, Vec<u8>)>,
    /// The shell commands that test the project and build `library_path`.
    build_commands: &'static str,
    library_path: String,
}

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let (directory, name) = (&arguments.directory, parse_plugin_name(&arguments.directory)?);
    let framework = arguments.framework_path.as_deref().map(resolve_checkout).transpose()?;
    let Project { files, build_commands, library_path } = match arguments.lang {
        Language::Rust => generate_rust_project(name, framework.as_deref())?,
        Language::C => generate_c_project(name, framework.as_deref())?,
    };
    ensure_empty_directory(directory)?;
    for (path, bytes) in files {
        let path = directory.join(path);
        fs::create_dir_all(path.parent().expect("`path` is inside `directory`"))
            .and_then(|()| fs::File::create_new(&path)?.write_all(&bytes))
            .with_context(|| format!("cannot write {path:?}"))?;
    }
    println!(
        "Wrote {directory:?}. In that directory:\n\n    {build_commands}\n    aqlhook run -p {library_path} -- PROGRAM"
    );
    Ok(ExitCode::SUCCESS)
}

fn parse_plugin_name(directory: &Path) -> anyhow::Result<&str> {
    let name = directory.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    ensure!(
        name.starts_with(|character: char| character.is_ascii_alphabetic())
            && name
                .chars()
                .all(|character| character.is_ascii_alphanumeric() || "-_".contains(character))
            && name.len() <= MAX_NAME_LENGTH,
        "{directory:?} is not a valid plugin name: start with a letter, and use up to {MAX_NAME_LENGTH} letters, digits, `-` and `_`"
    );
    ensure!(
        !name.eq_ignore_ascii_case("aqlhook"),
        "{name:?} is the framework's name; choose another"
    );
    Ok(name)
}

/// Validates the checkout at `path`, and returns its absolute path so that the project can be
/// moved.
fn resolve_checkout(path: &Path) -> anyhow::Result<PathBuf> {
    let validate = || {
        let directory = path.canonicalize()?;
        let manifest = fs::read_to_string(directory.join("Cargo.toml")).context("Cargo.toml")?;
        let manifest: Table = manifest.parse().context("Cargo.toml")?;
        let package = manifest.get("package").and_then(|package| package.get("name"));
        ensure!(
            package.and_then(Value::as_str) == Some("aqlhook"),
            "its Cargo.toml belongs to another package"
        );
        Ok(directory)
    };
    validate().with_context(|| format!("--framework-path {path:?} is not a checkout of aqlhook"))
}

/// Creates `directory`, or accepts an existing one that is empty.
fn ensure_empty_directory(directory: &Path) -> anyhow::Result<()> {
    match fs::create_dir(directory) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            if !fs::read_dir(directory).is_ok_and(|mut entries| entries.next().is_none()) {
                bail!("{directory:?} exists, and is not an empty directory; nothing was written");
            }
            Ok(())
        }
        result => result.with_context(|| format!("cannot create the directory {directory:?}")),
    }
}

fn generate_rust_project(name: &str, framework: Option<&Path>) -> anyhow::Result<Project> {
    let render = |template: &str| template.replace("PLUGIN_NAME", name);
    let path = framework.unwrap_or(VENDOR_DIRECTORY.as_ref());
    let path = Value::from(
        path.to_str().with_context(|| format!("cargo requires a UTF-8 path, found {path:?}"))?,
    );
    let manifest = render(include_str!("../../../templates/rust/manifest.toml"));
    let mut manifest = manifest.replace("\"FRAMEWORK_PATH\"", &path.to_string());
    if name.contains(char::is_uppercase) {
        manifest += "\n[lints.rust]\nnon_snake_case = \"allow\" # for the library's name\n";
    }
    // Pin the versions that the framework was tested with. Cargo removes unused entries.
    let lock_file = framework.and_then(|directory| fs::read(directory.join("Cargo.lock")).ok());
    let mut files = vec![
        ("Cargo.toml".into(), manifest.into()),
        ("Cargo.lock".into(), lock_file.unwrap_or(framework_source::LOCK_FILE.into())),
        ("src/lib.rs".into(), render(include_str!("../../../templates/rust/lib.rs")).into()),
        (".gitignore".into(), "/target\n".into()),
    ];
    if framework.is_none() {
        let copies = framework_source::list_files().into_iter();
        files.extend(copies.map(|(path, bytes)| (Path::new(VENDOR_DIRECTORY).join(path), bytes)));
    }
    let library_path = format!("target/release/lib{}.so", name.replace('-', "_"));
    Ok(Project { files, build_commands: "cargo test && cargo build --release", library_path })
}

fn generate_c_project(name: &str, framework: Option<&Path>) -> anyhow::Result<Project> {
    let render = |template: &str| template.replace("PLUGIN_NAME", name);
    let header = match framework.map(|directory| directory.join("include/aqlhook.h")) {
        Some(path) => fs::read(&path).with_context(|| format!("cannot read {path:?}"))?,
        None => framework_source::C_HEADER.into(),
    };
    let program = env::current_exe()?.to_string_lossy().into_owned();
    let escaped_program = program.replace('\'', r"'\''").replace('$', "$$").replace('#', r"\#");
    let makefile = render(include_str!("../../../templates/c/Makefile"));
    let files = vec![
        ("Makefile".into(), makefile.replace("PROGRAM_PATH", &escaped_program).into()),
        ("plugin.c".into(), render(include_str!("../../../templates/c/plugin.c")).into()),
        ("aqlhook.h".into(), header),
        (".gitignore".into(), "*.so\n".into()),
    ];
    Ok(Project { files, build_commands: "make", library_path: format!("./lib{name}.so") })
}
