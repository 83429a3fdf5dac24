//! The kernels that are exempt from serialization.

use std::collections::HashMap;

use aqlhook::{Kernel, Regex};

/// HIP's own kernels that spin until another stream has written a value.
const SPIN_WAIT_KERNELS: [&str; 2] = ["__amd_rocclr_streamOpsWait", "__amd_rocclr_batchMemOp"];

/// The prefixes of RCCL's kernels in ROCm 6.1 and 7.0, and of MSCCL's.
const RCCL_PREFIXES: [&str; 3] = ["rccl_main_kernel", "rcclGenericKernel", "mscclKernel_"];

/// Bounds `match_cache` in a program that keeps compiling new kernels.
const MAX_CACHED_MATCHES: usize = 1 << 16;

pub struct Exemptions {
    pattern: Option<Regex>,
    /// By the kernel's id.
    match_cache: HashMap<u64, bool>,
}

impl Exemptions {
    pub fn new(pattern: Option<Regex>) -> Self {
        Self { pattern, match_cache: HashMap::new() }
    }

    pub fn is_exempt(&mut self, kernel: &Kernel) -> bool {
        if self.match_cache.len() > MAX_CACHED_MATCHES {
            self.match_cache.clear();
        }
        *self.match_cache.entry(kernel.id()).or_insert_with(|| {
            let matches =
                |name| self.pattern.as_ref().is_some_and(|pattern| pattern.is_match(name));
            SPIN_WAIT_KERNELS.contains(&kernel.mangled_name())
                || is_rccl_kernel(kernel.mangled_name())
                || matches(kernel.name())
                || matches(kernel.mangled_name())
        })
    }
}

/// RCCL's collectives spin until their peers run.
fn is_rccl_kernel(mangled_name: &str) -> bool {
    let encoding = mangled_name.strip_prefix("_Z");
    let name =
        encoding.map_or(mangled_name, |encoding| encoding.trim_start_matches(char::is_numeric));
    let first_word = name.split(|character: char| !character.is_ascii_alphabetic()).next();
    // Such as ncclAllReduceKernel_, ncclKernel_, ncclDevKernel_ and ncclSymDevKernel_.
    first_word.is_some_and(|word| word.starts_with("nccl") && word.contains("Kernel"))
        || RCCL_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        // MSCCL++ has no prefix, but its kernels take types of this namespace.
        || encoding.is_some_and(|encoding| encoding.contains("7mscclpp"))
}
