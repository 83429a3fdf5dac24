//! The top-level modules of `src` import only from lower layers, so they form no cycle.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use aqlhook::Regex;
use aqlhook_test_support::get_workspace_root;

/// Lowest layer first. A module may import only the modules before it.
const LAYERS: [&str; 11] = [
    "sync",
    "backend",
    "registry",
    "executor",
    "completion",
    "shared_state",
    "swap",
    "chain",
    "queue",
    "host",
    "sim",
];

fn list_source_files(path: &Path) -> Vec<PathBuf> {
    if !path.is_dir() {
        return vec![path.to_owned()];
    }
    fs::read_dir(path)
        .unwrap()
        .flat_map(|entry| list_source_files(&entry.unwrap().path()))
        .collect()
}

/// Returns the first segment of each `crate::` path in `source`, outside comments and test modules.
///
/// `source` must be formatted by rustfmt, so that a top-level module ends with `}` in column 0.
fn find_imports(source: &str) -> BTreeSet<String> {
    let ignored = r"(?ms)//[^\n]*|^#\[cfg\((?:all\()?test\b[^\n]*\nmod \w+ \{$.*?^\}";
    let code = Regex::new(ignored).unwrap().replace_all(source, "");
    let token_pattern = Regex::new(r"\w+|[{},]").unwrap();
    let mut imports = BTreeSet::new();
    for prefix in Regex::new(r"\bcrate::").unwrap().find_iter(&code) {
        let (mut depth, mut is_first_segment) = (0, true);
        for token in token_pattern.find_iter(&code[prefix.end()..]) {
            match token.as_str() {
                "{" => depth += 1,
                "}" => depth -= 1,
                "," => is_first_segment = depth == 1,
                segment if is_first_segment => {
                    imports.insert(segment.to_owned());
                    is_first_segment = false;
                }
                _ => {}
            }
            if depth == 0 {
                break;
            }
        }
    }
    imports
}

#[test]
fn modules_import_only_lower_layers() {
    let source_directory = get_workspace_root().join("src");
    let mut violations = Vec::new();
    for path in list_source_files(&source_directory) {
        let relative_path = path.strip_prefix(&source_directory).unwrap();
        let module = relative_path.iter().next().unwrap().to_str().unwrap().trim_suffix(".rs");
        // A `tests.rs` is the body of a `#[cfg(test)] mod tests;`.
        if module == "lib" || path.ends_with("tests.rs") {
            continue;
        }
        let Some(layer_index) = LAYERS.iter().position(|&layer| layer == module) else {
            panic!("module `{module}` is missing from LAYERS");
        };
        for import in find_imports(&fs::read_to_string(&path).unwrap()) {
            if LAYERS[layer_index + 1..].contains(&import.as_str()) {
                violations.push(format!("src/{} imports `{import}`", relative_path.display()));
            }
        }
    }
    assert!(violations.is_empty(), "imports from higher layers:\n{}", violations.join("\n"));
}

#[test]
fn import_scan_expands_groups_and_skips_comments_and_test_modules() {
    let source = "use crate::{host::{a, b}, sync};\n// crate::queue\n\
                  #[cfg(test)]\nmod tests {\n    use crate::sim;\n}\nfn f() { crate::chain::g() }\n";
    assert_eq!(Vec::from_iter(find_imports(source)), ["chain", "host", "sync"]);
}
