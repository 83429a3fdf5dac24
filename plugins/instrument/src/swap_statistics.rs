//! The kernels that have been seen, and why some were not swapped.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, MutexGuard, PoisonError};

use aqlhook::Kernel;
use rustc_hash::FxHashMap;

/// Bounds the cache in a program that keeps loading kernels.
const MAX_CACHED_KERNELS: usize = 1 << 16;

/// All loads of a kernel, on all GPUs.
#[derive(Clone)]
pub struct KernelSwapRow {
    pub name: String,
    /// The number of declined dispatches, by reason.
    pub declined_counts: BTreeMap<String, u64>,
}

#[derive(Default)]
pub struct SwapStatistics(Mutex<SwapStatisticsTable>);

#[derive(Default)]
struct SwapStatisticsTable {
    rows: Vec<KernelSwapRow>,
    index_by_name: HashMap<String, usize>,
}

impl SwapStatistics {
    fn lock_table(&self) -> MutexGuard<'_, SwapStatisticsTable> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn get_or_insert_row(&self, name: &str) -> usize {
        let SwapStatisticsTable { rows, index_by_name } = &mut *self.lock_table();
        *index_by_name.entry(name.into()).or_insert_with(|| {
            rows.push(KernelSwapRow { name: name.into(), declined_counts: BTreeMap::new() });
            rows.len() - 1
        })
    }

    pub fn count_declined(&self, row: usize, reason: &str) {
        let declined = &mut self.lock_table().rows[row].declined_counts;
        match declined.get_mut(reason) {
            Some(count) => *count += 1,
            None => _ = declined.insert(reason.into(), 1),
        }
    }

    pub fn get_kernel_name(&self, row: usize) -> String {
        self.lock_table().rows[row].name.clone()
    }

    /// In the order of their first launches.
    pub fn clone_rows(&self) -> Vec<KernelSwapRow> {
        self.lock_table().rows.clone()
    }
}

/// The rows that one queue has used, by kernel id, so that a swap takes no lock.
#[derive(Default)]
pub struct RowIndexCache(FxHashMap<u64, usize>);

impl RowIndexCache {
    #[inline]
    pub fn get_row_index(&mut self, kernel: &Kernel, statistics: &SwapStatistics) -> usize {
        if self.0.len() > MAX_CACHED_KERNELS {
            self.0.clear();
        }
        *self.0.entry(kernel.id()).or_insert_with(|| statistics.get_or_insert_row(kernel.name()))
    }
}
