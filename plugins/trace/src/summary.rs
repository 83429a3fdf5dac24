//! Call counts, totals and percentiles for each kernel. Memory use does not grow with the call
//! count.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use crate::Dispatch;

/// Durations with this many equal leading bits share a bucket, so the error is at most 0.1%.
const SIGNIFICANT_BITS: u32 = 11;
const MAX_CACHED_KEYS: usize = 1 << 16;

/// The duration statistics of each kernel name.
#[derive(Default)]
pub struct Summary {
    kernels: Vec<DurationHistogram>,
    index_by_name: FxHashMap<String, usize>,
    index_by_key: FxHashMap<u64, usize>,
}

#[derive(Default)]
struct DurationHistogram {
    total_ns: u128,
    min_ns: u64,
    /// The count and the maximum duration of each bucket.
    buckets: FxHashMap<u64, (u64, u64)>,
}

/// One kernel's statistics, with times in nanoseconds.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[allow(missing_docs, reason = "the names are those of the report's columns")]
pub struct KernelRow {
    pub name: String,
    pub calls: u64,
    pub total_ns: u64,
    pub mean_ns: u64,
    pub min_ns: u64,
    pub p50_ns: u64,
    pub p90_ns: u64,
    pub p99_ns: u64,
    pub max_ns: u64,
    /// The fraction of the total time of all kernels, from 0 to 1.
    pub share: f64,
}

impl Summary {
    /// Clears the name key cache. Call this between processes, because keys are per process.
    pub fn forget_keys(&mut self) {
        self.index_by_key.clear();
    }

    /// Counts a dispatch.
    #[inline]
    pub fn add(&mut self, dispatch: &Dispatch<'_>) {
        if self.index_by_key.len() > MAX_CACHED_KEYS {
            self.forget_keys();
        }
        let index = *self.index_by_key.entry(dispatch.name_key).or_insert_with(|| {
            *self.index_by_name.entry(dispatch.name.into()).or_insert_with(|| {
                self.kernels
                    .push(DurationHistogram { min_ns: u64::MAX, ..DurationHistogram::default() });
                self.kernels.len() - 1
            })
        });
        let (kernel, duration) = (&mut self.kernels[index], dispatch.end - dispatch.start);
        kernel.total_ns += u128::from(duration);
        kernel.min_ns = kernel.min_ns.min(duration);
        let dropped_bits = (u64::BITS - duration.leading_zeros()).saturating_sub(SIGNIFICANT_BITS);
        let (count, max_duration) = kernel
            .buckets
            .entry(u64::from(dropped_bits) << SIGNIFICANT_BITS | duration >> dropped_bits)
            .or_default();
        (*count, *max_duration) = (*count + 1, duration.max(*max_duration));
    }

    /// Returns one row for each kernel, in descending order of total time.
    pub fn rows(&self) -> Vec<KernelRow> {
        let total: u128 = self.kernels.iter().map(|kernel| kernel.total_ns).sum();
        let mut rows: Vec<KernelRow> = self
            .index_by_name
            .iter()
            .map(|(name, &index)| self.kernels[index].to_row(name, total))
            .collect();
        rows.sort_by(|left, right| {
            (Reverse(left.total_ns), &left.name).cmp(&(Reverse(right.total_ns), &right.name))
        });
        rows
    }
}

impl DurationHistogram {
    fn to_row(&self, name: &str, grand_total_ns: u128) -> KernelRow {
        let mut buckets: Vec<(u64, u64)> = self.buckets.values().copied().collect();
        buckets.sort_unstable_by_key(|&(_, max_duration)| max_duration);
        let mut calls = 0;
        for (count, _) in &mut buckets {
            calls += *count;
            *count = calls;
        }
        // Nearest-rank percentile.
        let percentile = |percent: u64| {
            buckets[buckets
                .partition_point(|&(cumulative_count, _)| cumulative_count * 100 < calls * percent)]
            .1
        };
        KernelRow {
            name: name.into(),
            calls,
            total_ns: self.total_ns.try_into().unwrap_or(u64::MAX),
            mean_ns: (self.total_ns / u128::from(calls)) as u64,
            min_ns: self.min_ns,
            p50_ns: percentile(50),
            p90_ns: percentile(90),
            p99_ns: percentile(99),
            max_ns: percentile(100),
            share: self.total_ns as f64 / grand_total_ns.max(1) as f64,
        }
    }
}
