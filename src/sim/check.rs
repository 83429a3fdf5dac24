//! Checks any plugin against the rules of the queue, under seeded random load.

use std::fmt;

use super::Gpu;
use super::workload::Workload;
use crate::Plugin;
use crate::host::{self, Configuration, Definition};

/// The seeds that [`check`] tries.
pub const CHECK_SEEDS: std::ops::Range<u64> = 0..24;

/// A plugin's violation of a queue rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// The rule's number in `docs/plugin-guide/rules.md`.
    pub rule: u8,
    /// The seed with which [`check_seed`] reproduces the violation.
    pub seed: u64,
    /// A description of the violation.
    pub detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rule {} is broken with seed {}: {}", self.rule, self.seed, self.detail)
    }
}

impl std::error::Error for Violation {}

/// Starts a plugin with its output discarded, to check that it accepts its options.
pub fn check_start(plugin: &Configuration) -> Result<(), host::Error> {
    Gpu::new().start(plugin.clone().with_output_discarded()).map(drop)
}

/// Runs a plugin with these `options` under random load, for each of [`CHECK_SEEDS`].
///
/// The workload has several queues with [`unruly`](super::QueueOptions::unruly) scheduling, all
/// packet types, the kernels `scale`, `gemm<float>` and `demo::reduce` and an unnamed one, markers,
/// barriers between queues, stalls, pauses of the plugin, and a queue that is destroyed with work
/// pending. The plugin's output is discarded.
///
/// # Panics
/// If the plugin does not start, or breaks a rule; the message names the rule.
#[track_caller]
pub fn check<P: Plugin>(options: &str) {
    let plugin = Configuration::parse(Definition::of::<P>(), options)
        .unwrap_or_else(|error| panic!("{error}"));
    if let Err(violation) = CHECK_SEEDS.into_iter().try_for_each(|seed| check_seed(&plugin, seed)) {
        panic!("plugin {}: {violation}", plugin.definition().name());
    }
}

/// Runs the workload of [`check`] for one `seed`.
pub fn check_seed(plugin: &Configuration, seed: u64) -> Result<(), Violation> {
    let violation = |(rule, detail)| Violation { rule, seed, detail };
    let gpu = Gpu::new();
    let switch = gpu
        .start(plugin.clone().with_output_discarded())
        .map_err(|error| violation((11, error.to_string())))?;
    let outcome = Workload::new(&gpu, seed).run(&switch);
    gpu.finish();
    // Report the plugin's error first: it usually causes any other violation.
    match switch.failure() {
        Some(cause) => Err(violation((
            parse_rule_number(cause).unwrap_or(11),
            format!("the plugin was disabled after an error: {cause}"),
        ))),
        None => outcome.map_err(violation),
    }
}

fn parse_rule_number(cause: &str) -> Option<u8> {
    cause.strip_suffix(')')?.rsplit_once("(rule ")?.1.parse().ok()
}
