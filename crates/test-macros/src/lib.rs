//! Exposes the results of `build.rs`, which looks for the tools that tests require.

use proc_macro::{Literal, TokenStream, TokenTree};

/// Marks a test as ignored unless all the named tools are installed: `#[requires(rocm, hipcc)]`.
///
/// It goes above `#[test]`. `build.rs` lists the tools' names.
#[proc_macro_attribute]
pub fn requires(tools: TokenStream, test: TokenStream) -> TokenStream {
    let tools = tools.to_string();
    let missing: Vec<&str> =
        tools.split(',').map(str::trim).filter(|tool| !is_installed(tool)).collect();
    if missing.is_empty() {
        return test;
    }
    let attribute = format!("#[ignore = \"requires {}\"]", missing.join(", "));
    let attribute: TokenStream = attribute.parse().expect("tool names are identifiers");
    attribute.into_iter().chain(test).collect()
}

/// A string literal with the prefixes of the ROCm installations to test, separated by colons.
#[proc_macro]
pub fn rocm_prefixes(_: TokenStream) -> TokenStream {
    TokenTree::from(Literal::string(env!("ROCM_PREFIXES"))).into()
}

fn is_installed(tool: &str) -> bool {
    let mut states = env!("TOOLS").split(' ');
    let state = states.find_map(|state| state.strip_prefix(tool)?.strip_prefix('='));
    state.unwrap_or_else(|| panic!("build.rs has no tool named {tool:?}")) == "true"
}
