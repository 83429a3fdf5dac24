//! The seeded random scheduling of a packet processor, for the `unruly` option.
//!
//! HSA orders launches, makes a packet with the barrier bit wait for all earlier packets, and makes
//! a barrier packet block all later ones. It does not order completions, tie the read index to
//! them, or bound any latency.

use super::rng::SplitMix64;

#[derive(Clone, Copy)]
pub(super) enum ProcessorAction {
    Launch,
    Complete,
    /// Moves the read index.
    Release,
}

pub(super) struct RandomScheduler {
    rng: SplitMix64,
    /// The action priorities. They change rarely, so that one action can get far ahead of the
    /// others.
    priority_order: [ProcessorAction; 3],
}

impl RandomScheduler {
    pub fn new(seed: u64) -> Self {
        let mut scheduler = Self {
            rng: SplitMix64::new(seed),
            priority_order: [
                ProcessorAction::Launch,
                ProcessorAction::Complete,
                ProcessorAction::Release,
            ],
        };
        scheduler.priority_order = scheduler.shuffle_actions();
        scheduler
    }

    fn shuffle_actions(&mut self) -> [ProcessorAction; 3] {
        let mut actions = self.priority_order;
        actions.swap(2, self.rng.next_below(3) as usize);
        actions.swap(1, self.rng.next_below(2) as usize);
        actions
    }

    /// Returns the actions in the order in which the processor tries them.
    pub fn choose_action_order(&mut self) -> [ProcessorAction; 3] {
        let mut order = self.priority_order;
        if self.rng.next_bool_one_in(4) {
            order = self.shuffle_actions();
            if self.rng.next_bool_one_in(8) {
                self.priority_order = order;
            }
        }
        order
    }

    /// Returns each index below `count`, from a random start.
    pub fn choose_rotation(&mut self, count: usize) -> impl Iterator<Item = usize> + use<> {
        let first = self.rng.next_below(count as u64) as usize;
        (first..count).chain(0..first)
    }

    /// A read index above `released`, and no higher than `launched`.
    pub fn choose_read_index(&mut self, released: u64, launched: u64) -> u64 {
        launched - self.rng.next_below(launched - released)
    }

    /// How much longer than its duration a kernel takes.
    pub fn choose_overrun_micros(&mut self) -> u64 {
        if self.rng.next_bool_one_in(4) { self.rng.next_below(20) } else { 0 }
    }

    /// The duration of a stall that starts now, if any.
    pub fn choose_stall_micros(&mut self) -> Option<u64> {
        let max_micros = if self.rng.next_bool_one_in(64) { 1000 } else { 20 };
        self.rng.next_bool_one_in(8).then(|| self.rng.next_below(max_micros))
    }
}
