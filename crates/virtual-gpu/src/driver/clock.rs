//! The GPU clock. Its rate differs from the host clock's, so a tool must convert between them.

use std::time::Duration;

use aqlhook::backend::read_boot_time;

/// The rate of the GPU's clock.
pub const TICKS_PER_SECOND: u64 = 100_000_000;
pub(super) const NANOS_PER_SECOND: u64 = 1_000_000_000;
pub(super) const NANOS_PER_TICK: u64 = NANOS_PER_SECOND / TICKS_PER_SECOND;

pub(super) fn read_ticks() -> u64 {
    read_boot_time() / NANOS_PER_TICK
}

pub(super) fn convert_to_ticks(time: Duration) -> u64 {
    time.as_nanos().div_ceil(NANOS_PER_TICK.into()).try_into().unwrap_or(u64::MAX)
}

pub(super) fn get_time_until(tick: u64) -> Duration {
    Duration::from_nanos(tick.saturating_sub(read_ticks()).saturating_mul(NANOS_PER_TICK))
}
