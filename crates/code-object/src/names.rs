//! Demangles C++ kernel names.

mod declarations;
mod spelling;

use std::fmt;
use std::sync::Mutex;

use corosensei::stack::DefaultStack;
use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};

/// Substitutions can expand a name exponentially. A name that exceeds this size stays mangled.
const MAX_DEMANGLED_BYTES: usize = 1 << 18;
/// The demangler recurses about ten times for each level of template arguments.
const MAX_DEMANGLING_DEPTH: u32 = 2048;
/// Enough for `MAX_DEMANGLING_DEPTH` in an unoptimized build. Only the pages in use are resident.
const STACK_BYTES: usize = 64 << 20;

/// The stack of the last call, so that the next one needs no system call.
static CACHED_STACK: Mutex<Option<DefaultStack>> = Mutex::new(None);

/// Demangles `name` in the spelling of `llvm-cxxfilt`. Returns `None` if it is not a valid C++
/// name.
pub fn demangle(name: &str) -> Option<String> {
    demangle_with_options(name, DemangleOptions::new())
}

/// Demangles `name` on a separate stack, since the caller's may be small.
pub fn demangle_with_options(name: &str, options: DemangleOptions) -> Option<String> {
    // The demangler also accepts bare types, and would turn a kernel called `f` into `float`.
    if !name.starts_with("_Z") || name.len() > MAX_DEMANGLED_BYTES {
        return None;
    }
    let cached_stack = CACHED_STACK.try_lock().ok().and_then(|mut stack| stack.take());
    let mut stack = cached_stack.or_else(|| DefaultStack::new(STACK_BYTES).ok())?;
    let demangled = corosensei::on_stack(&mut stack, || demangle_with_suffix(name, options));
    if let Ok(mut cached_stack) = CACHED_STACK.try_lock() {
        *cached_stack = Some(stack);
    }
    demangled
}

/// Compilers and JITs append suffixes such as `.intern.HASH`, which follow in parentheses.
fn demangle_with_suffix(name: &str, options: DemangleOptions) -> Option<String> {
    let with_suffix = name.split_once('.').and_then(|(encoding, suffix)| {
        Some(format!("{} (.{suffix})", demangle_encoding(encoding, options)?))
    });
    // An identifier may contain a dot too.
    with_suffix.or_else(|| demangle_encoding(name, options))
}

fn demangle_encoding(name: &str, options: DemangleOptions) -> Option<String> {
    let text = run_demangler(name, options)
        .or_else(|| run_demangler(&declarations::rewrite_declarations(name)?, options))?;
    Some(spelling::convert_to_llvm_spelling(&text))
}

fn run_demangler(name: &str, options: DemangleOptions) -> Option<String> {
    struct BoundedString(String);

    impl fmt::Write for BoundedString {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            self.0.push_str(text);
            if self.0.len() <= MAX_DEMANGLED_BYTES { Ok(()) } else { Err(fmt::Error) }
        }
    }

    let parse_options = ParseOptions::default().recursion_limit(MAX_DEMANGLING_DEPTH);
    let print_options = options.recursion_limit(MAX_DEMANGLING_DEPTH);
    let mut text = BoundedString(String::new());
    Symbol::new_with_options(name, &parse_options)
        .ok()?
        .structured_demangle(&mut text, &print_options)
        .ok()?;
    Some(text.0)
}

/// Returns the types in a demangled name's parameter list. HIP's metadata omits them.
pub fn parse_parameter_types(name: &str) -> Option<Vec<&str>> {
    let list = match name.split_once(") (.") {
        Some((list, _suffix)) => list,
        None => name.strip_suffix(')')?,
    };
    let (mut types, mut end, mut depth) = (Vec::new(), list.len(), 0usize);
    for (index, byte) in list.bytes().enumerate().rev() {
        match byte {
            b',' | b'(' if depth == 0 => {
                types.push(list[index + 1..end].trim());
                end = index;
                if byte == b'(' {
                    types.reverse();
                    return Some(types);
                }
            }
            b')' | b'>' | b'}' => depth += 1,
            b'(' | b'<' | b'{' => depth = depth.checked_sub(1)?,
            _ => {}
        }
    }
    None
}
