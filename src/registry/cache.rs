//! The kernels that one queue has seen.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustc_hash::FxHashMap;

use super::kernel::get_unnamed_kernel;
use super::{CodeObject, KernelRegistry};
use crate::abi::RawKernel;

/// The most addresses that are remembered as having no kernel.
const MAX_UNKNOWN_ADDRESSES: usize = 1 << 16;

const DIRECT_MAPPED_ENTRY_COUNT: usize = 512;

/// Finds a kernel that it has seen with no lock, atomic write or allocation.
///
/// A load or an unload evicts no kernel of another code object.
pub struct KernelCache {
    registry: Arc<KernelRegistry>,
    change_count: u64,
    unload_count: u64,
    /// A subset of `by_address`. A launch waits for its lookup, and this one takes a third as long.
    direct_mapped: Box<[(u64, *const RawKernel); DIRECT_MAPPED_ENTRY_COUNT]>,
    by_address: FxHashMap<u64, *const RawKernel>,
    /// By id: the owners of the kernels in `by_address`, each with its addresses there.
    retained_code_objects: FxHashMap<u64, (Arc<CodeObject>, Vec<u64>)>,
    /// The other addresses in `by_address`.
    unknown_addresses: Vec<u64>,
}

// SAFETY: the pointers are to immutable kernels, which are static or owned by
// `retained_code_objects`.
unsafe impl Send for KernelCache {}

impl KernelCache {
    /// An empty cache of `kernels`.
    pub fn new(kernels: &Arc<KernelRegistry>) -> Self {
        Self {
            registry: Arc::clone(kernels),
            change_count: 0,
            unload_count: 0,
            direct_mapped: Box::new([(0, get_unnamed_kernel()); _]),
            by_address: FxHashMap::default(),
            retained_code_objects: FxHashMap::default(),
            unknown_addresses: Vec::new(),
        }
    }

    /// Evicts what loads and unloads have made stale. Call it after reading a batch and before its
    /// lookups.
    #[inline]
    pub fn refresh(&mut self) {
        let change_count = self.registry.change_count.load(Ordering::Acquire);
        if change_count != self.change_count {
            self.change_count = change_count;
            self.evict_stale_entries();
        }
    }

    /// Never null, and valid until the next `refresh`.
    #[inline]
    pub fn find_kernel(&mut self, kernel_object: u64) -> *const RawKernel {
        // Descriptors lie 64 bytes apart.
        let index = (kernel_object >> 6) as usize % self.direct_mapped.len();
        if self.direct_mapped[index].0 != kernel_object {
            let cached = self.by_address.get(&kernel_object).copied();
            self.direct_mapped[index] =
                (kernel_object, cached.unwrap_or_else(|| self.resolve_miss(kernel_object)));
        }
        self.direct_mapped[index].1
    }

    #[cold]
    fn resolve_miss(&mut self, address: u64) -> *const RawKernel {
        let found = self.registry.find_by_address(address);
        let kernel = match found
            .and_then(|object| Some((object.find_kernel_by_address(address)?.as_raw(), object)))
        {
            Some((kernel, object)) => {
                self.retained_code_objects
                    .entry(object.id())
                    .or_insert((object, Vec::new()))
                    .1
                    .push(address);
                kernel
            }
            None if self.unknown_addresses.len() == MAX_UNKNOWN_ADDRESSES => {
                return get_unnamed_kernel();
            }
            None => {
                self.unknown_addresses.push(address);
                get_unnamed_kernel()
            }
        };
        self.by_address.insert(address, kernel);
        kernel
    }

    #[cold]
    fn evict_stale_entries(&mut self) {
        self.direct_mapped.fill((0, get_unnamed_kernel()));
        let mut evict = |address| _ = self.by_address.remove(&address);
        self.unknown_addresses.drain(..).for_each(&mut evict);
        let unload_count = self.registry.unload_count.load(Ordering::Acquire);
        if std::mem::replace(&mut self.unload_count, unload_count) != unload_count {
            self.retained_code_objects
                .extract_if(|_, (object, _)| object.is_unloaded.load(Ordering::Relaxed))
                .flat_map(|(_, (_, addresses))| addresses)
                .for_each(evict);
        }
    }
}
