//! Resolves a kernel object to its effect: a built-in kernel, a test's callback, a fault or none.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, RwLock};

use aqlhook::aql::KernelDescriptor;
use aqlhook::host::virtual_gpu::{KernelFault, print_diagnostic};
use aqlhook::sync::{Mutex, ignore_poison};
use cpp_demangle::DemangleOptions;

use super::builtin::{self, BuiltinKernel};
use super::control::{PacketCallback, PacketInfo};
use super::{Driver, symbols};

#[derive(Clone)]
pub(super) struct ResolvedKernel {
    pub name: Option<Arc<CStr>>,
    pub implementation: KernelImplementation,
    pub fault: Option<KernelFault>,
}

impl ResolvedKernel {
    pub fn symbol(&self) -> &CStr {
        self.name.as_deref().unwrap_or_default()
    }
}

#[derive(Clone, Copy)]
pub(super) enum KernelImplementation {
    /// An application kernel, with the callback that a test has bound to it, if any.
    Application(Option<PacketCallback>),
    Builtin(BuiltinKernel),
    /// A built-in HIP kernel that has no host implementation and cannot be skipped.
    Unsupported,
}

/// The injected faults and the callbacks, by kernel name.
pub(super) struct KernelResolver {
    /// The kernel name, its fault, and whether a launched kernel has matched the name.
    faults: Vec<(String, KernelFault, AtomicBool)>,
    bindings: Mutex<Vec<(String, PacketCallback)>>,
    observer: RwLock<Option<PacketCallback>>,
    /// Incremented whenever a kernel object may resolve differently, to invalidate the caches.
    generation: AtomicU64,
}

impl KernelResolver {
    pub fn new(faults: &[(String, KernelFault)]) -> Self {
        Self {
            faults: faults
                .iter()
                .map(|(name, fault)| (name.clone(), *fault, false.into()))
                .collect(),
            bindings: Mutex::default(),
            observer: RwLock::default(),
            generation: AtomicU64::new(0),
        }
    }

    pub fn invalidate_caches(&self) {
        self.generation.fetch_add(1, Ordering::Release);
    }

    pub fn bind_callback(&self, name: &str, callback: Option<PacketCallback>) {
        let mut bindings = self.bindings.lock();
        bindings.retain(|(bound_name, _)| bound_name != name);
        if let Some(callback) = callback {
            bindings.push((name.to_owned(), callback));
        }
        self.invalidate_caches();
    }

    pub fn set_observer(&self, observer: Option<PacketCallback>) {
        *ignore_poison(self.observer.write()) = observer;
    }

    pub fn notify_observer(&self, build_packet_info: impl FnOnce() -> PacketInfo) {
        let observer = *ignore_poison(self.observer.read());
        if let Some(observer) = observer {
            observer.call(&build_packet_info());
        }
    }

    pub fn report_unused_faults(&self) {
        for (name, ..) in
            self.faults.iter().filter(|(.., is_used)| !is_used.load(Ordering::Relaxed))
        {
            print_diagnostic(format_args!(
                "this process launched no kernel {name:?}, so its fault never happened"
            ));
        }
    }

    fn resolve_symbol(&self, symbol: &str, kernarg_bytes: u32) -> ResolvedKernel {
        let mut names = None;
        let mut matches_name =
            |name: &String| names.get_or_insert_with(|| list_symbol_aliases(symbol)).contains(name);
        let fault =
            self.faults.iter().find(|(name, ..)| matches_name(name)).map(|(_, fault, is_used)| {
                is_used.store(true, Ordering::Relaxed);
                *fault
            });
        let callback = self
            .bindings
            .lock()
            .iter()
            .rfind(|(name, _)| matches_name(name))
            .map(|(_, callback)| *callback);
        let implementation = match symbol.strip_prefix(builtin::HIP_BUILTIN_KERNEL_PREFIX) {
            Some(name) if callback.is_none() => BuiltinKernel::from_hip_name(name, kernarg_bytes)
                .map_or(KernelImplementation::Unsupported, KernelImplementation::Builtin),
            _ => KernelImplementation::Application(callback),
        };
        ResolvedKernel { name: CString::new(symbol).ok().map(Arc::from), implementation, fault }
    }
}

/// Returns `symbol` and, for C++, its name without parameters, with and without template arguments.
fn list_symbol_aliases(symbol: &str) -> Vec<String> {
    let options = DemangleOptions::new().no_params().no_return_type();
    let without_suffix = symbol.split_once('.').map_or(symbol, |(encoding, _)| encoding);
    let name = aqlhook_code_object::names::demangle_with_options(without_suffix, options);
    let name = name.map(|name| name.replace("(anonymous namespace)::", ""));
    let template = name.as_ref().and_then(|name| Some(name.split_once('<')?.0.to_owned()));
    [Some(symbol.to_owned()), name, template].into_iter().flatten().collect()
}

/// The resolved kernels of one queue.
#[derive(Default)]
pub(super) struct ResolvedKernelCache {
    generation: u64,
    by_object: HashMap<u64, ResolvedKernel>,
}

impl ResolvedKernelCache {
    /// Accepts any `kernel_object`. One that is not the address of a descriptor has no name.
    pub fn resolve_kernel(&mut self, driver: &Driver, kernel_object: u64) -> ResolvedKernel {
        let make_unnamed =
            |implementation| ResolvedKernel { name: None, implementation, fault: None };
        let generation = driver.kernels.generation.load(Ordering::Acquire);
        if std::mem::replace(&mut self.generation, generation) != generation {
            self.by_object.clear();
        }
        if let Some(kernel) = self.by_object.get(&kernel_object) {
            return kernel.clone();
        }
        let Ok(descriptor) = driver.memory.read::<KernelDescriptor>(kernel_object) else {
            return make_unnamed(KernelImplementation::Application(None));
        };
        let kernel = match BuiltinKernel::from_rocr_descriptor(kernel_object, &descriptor) {
            Some(builtin) => make_unnamed(KernelImplementation::Builtin(builtin)),
            None => symbols::find_kernel_symbol(&driver.memory, kernel_object)
                .map_or(make_unnamed(KernelImplementation::Application(None)), |symbol| {
                    driver.kernels.resolve_symbol(&symbol, descriptor.kernarg_size)
                }),
        };
        self.by_object.entry(kernel_object).or_insert(kernel).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::list_symbol_aliases;

    #[test]
    fn aliases_include_the_symbol_and_the_demangled_names() {
        assert_eq!(list_symbol_aliases("f"), ["f"]);
        assert_eq!(list_symbol_aliases("_Z5scalePf"), ["_Z5scalePf", "scale"]);
        assert_eq!(
            list_symbol_aliases("_ZN4blas4gemmIfEEvPT_")[1..],
            ["blas::gemm<float>", "blas::gemm"]
        );
    }
}
