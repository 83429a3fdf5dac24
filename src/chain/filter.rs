//! The one filter that every plugin takes: `kernel`, `skip`, `count` and `every`.

use std::sync::Arc;

use aqlhook_abi::KernelRef;
use regex::Regex;
use rustc_hash::FxHashMap;

use crate::abi::RawKernel;
use crate::sync::atomic::{AtomicBool, AtomicU64, Ordering};

/// A program that compiles kernels indefinitely must not fill memory with match results.
const MAX_CACHED_MATCHES: usize = 1 << 16;

/// Shared by all of a plugin's queues, so the numbers count across them.
pub struct DispatchFilter {
    pub kernel_pattern: Option<Regex>,
    pub skip: u64,
    pub count: u64,
    pub every: u64,
    /// How many dispatches have matched `kernel_pattern`.
    pub match_count: AtomicU64,
    pub has_matched: AtomicBool,
}

/// One queue's use of a filter.
pub struct DispatchSelector {
    filter: Arc<DispatchFilter>,
    /// Whether the pattern matches, by the kernel's id.
    match_cache: FxHashMap<u64, bool>,
}

impl DispatchSelector {
    pub fn new(filter: Arc<DispatchFilter>) -> Self {
        Self { filter, match_cache: FxHashMap::default() }
    }

    /// Counts a dispatch, and says whether the plugin gets it.
    ///
    /// # Safety
    /// `kernel` is valid if the filter has a pattern.
    #[inline]
    pub unsafe fn select_dispatch(&mut self, kernel: *const RawKernel) -> bool {
        let DispatchFilter {
            kernel_pattern: pattern,
            skip,
            count,
            every,
            match_count,
            has_matched,
        } = &*self.filter;
        if let Some(pattern) = pattern {
            if self.match_cache.len() > MAX_CACHED_MATCHES {
                self.match_cache.clear();
            }
            // SAFETY: the filter has a pattern, so `kernel` is valid.
            let matches = unsafe {
                let match_kernel = || {
                    // A name pasted from a report does not match itself as a regular expression,
                    // because of its parentheses.
                    let matches_name =
                        |name: &&str| *name == pattern.as_str() || pattern.is_match(name);
                    let matches = KernelRef::read_names(kernel).iter().any(matches_name);
                    has_matched.fetch_or(matches, Ordering::Relaxed);
                    matches
                };
                *self.match_cache.entry((*kernel).id).or_insert_with(match_kernel)
            };
            if !matches {
                return false;
            }
        }
        if (*skip, *count, *every) == (0, u64::MAX, 1) {
            return true;
        }
        let number = match_count.fetch_add(1, Ordering::Relaxed).checked_sub(*skip);
        number.is_some_and(|number| number.is_multiple_of(*every) && number / every < *count)
    }
}
