//! The random, valid application that `check` runs, and the results that it expects.

use std::time::Duration;

use super::rng::SplitMix64;
use super::{Gpu, LoadedKernel, Parameter, Queue, QueueOptions, Switch, marker};
use crate::aql::{
    Barrier, BarrierValue, Condition, ExtendedDispatch, FenceScope, KernelDispatch, Packet, Signal,
};

const STEP_COUNT: usize = 150;
/// How long a plugin may block a queue, on the simulator's clock.
const PLUGIN_TIMEOUT_SECONDS: u32 = 60;

/// An error is the number of the violated rule and a description.
type RuleCheckResult = Result<(), (u8, String)>;

pub(super) struct Workload<'a> {
    gpu: &'a Gpu,
    rng: SplitMix64,
    queues: Vec<WorkloadQueue>,
    kernels: [LoadedKernel; 3],
    /// The signal of each packet that has one, with that packet.
    completion_signals: Vec<(Signal, Packet)>,
    /// The address of each dispatch's arguments, with the bytes that must stay there.
    expected_kernargs: Vec<(u64, Vec<u8>)>,
}

struct WorkloadQueue {
    queue: Queue,
    marker_count: u64,
}

impl<'a> Workload<'a> {
    pub fn new(gpu: &'a Gpu, seed: u64) -> Self {
        let parameters = [Parameter::pointer("data"), Parameter::value::<u32>("count")];
        let kernels = ["scale", "_Z4gemmIfEvPT_j", "_ZN4demo6reduceEPfj"]
            .map(|name| gpu.define(name, &parameters));
        let mut workload = Self {
            gpu,
            rng: SplitMix64::new(seed),
            queues: Vec::new(),
            kernels,
            completion_signals: Vec::new(),
            expected_kernargs: Vec::new(),
        };
        workload.queues = [0, 0, 1]
            .map(|agent| WorkloadQueue { queue: workload.create_queue(agent), marker_count: 0 })
            .into();
        workload
    }

    fn create_queue(&mut self, agent: u32) -> Queue {
        let (slots, unruly) = (4 << self.rng.next_below(5), Some(self.rng.next_below(u64::MAX)));
        self.gpu.queue_with(QueueOptions { slots, agent, unruly, ..QueueOptions::default() })
    }

    pub fn run(mut self, plugin: &Switch) -> RuleCheckResult {
        for _ in 0..STEP_COUNT {
            let queue_index = self.rng.next_below(self.queues.len() as u64) as usize;
            match self.rng.next_below(32) {
                0 => self.queues[queue_index].queue.stall(),
                1 | 2 => self.queues[queue_index].queue.resume(),
                3 => plugin.set_enabled(!self.rng.next_bool_one_in(3)),
                4 => self.gpu.advance(Duration::from_millis(self.rng.next_below(50))),
                5..16 => {
                    for _ in 0..self.rng.next_below(20) {
                        self.gpu.step();
                    }
                }
                _ => self.submit_batch(queue_index)?,
            }
        }
        plugin.set_enabled(true);
        self.destroy_busy_queue();
        self.submit_unknown_packet()?;
        self.drain_and_verify()
    }

    fn submit_batch(&mut self, queue_index: usize) -> RuleCheckResult {
        let mut batch = Vec::new();
        for _ in 0..=self.rng.next_below(2) {
            // A marker and its packet fit the smallest ring twice.
            if self.rng.next_bool_one_in(4) {
                batch.push(marker(self.queues[queue_index].marker_count));
                self.queues[queue_index].marker_count += 1;
            }
            batch.push(self.generate_packet());
        }
        self.submit_with_retry(queue_index, &batch)
    }

    fn submit_with_retry(&self, queue_index: usize, batch: &[Packet]) -> RuleCheckResult {
        self.wait_until(
            || self.queues[queue_index].queue.try_submit(batch).is_ok(),
            || "a queue has stopped taking packets".into(),
        )
    }

    fn generate_packet(&mut self) -> Packet {
        // Depend only on submitted packets, so that the workload cannot deadlock itself.
        let earlier = self
            .completion_signals
            .iter()
            .rev()
            .nth(2 + self.rng.next_below(8) as usize)
            .map_or(Signal::NONE, |(signal, _)| *signal);
        let packet: Packet = match self.rng.next_below(10) {
            0 => Barrier::all([earlier]).into(),
            1 if earlier.is_some() => Barrier::any([earlier]).into(),
            2 => BarrierValue::new(earlier, Condition::LT, 1).into(),
            3 => self.assign_random_kernel(
                ExtendedDispatch { dependency_signal: earlier, ..ExtendedDispatch::new(0) }.into(),
            ),
            _ => {
                let grid_size = [64 * (1 + self.rng.next_below(100) as u32), 1, 1];
                self.assign_random_kernel(
                    KernelDispatch {
                        grid_size,
                        workgroup_size: [64, 1, 1],
                        ..KernelDispatch::new(0)
                    }
                    .into(),
                )
            }
        };
        let mut scope = || {
            [FenceScope::None, FenceScope::Agent, FenceScope::System]
                [self.rng.next_below(3) as usize]
        };
        let header = packet
            .header()
            .with_acquire(scope())
            .with_release(scope())
            .with_barrier(self.rng.next_bool_one_in(2));
        let mut packet = packet.with_header(header);
        if self.rng.next_bool_one_in(3) {
            let signal = self.gpu.signal(1);
            packet = packet.with_completion_signal(signal);
            self.completion_signals.push((signal, packet));
        }
        packet
    }

    fn assign_random_kernel(&mut self, packet: Packet) -> Packet {
        let kernel = &self.kernels[self.rng.next_below(self.kernels.len() as u64) as usize];
        let dispatch =
            kernel.dispatch((self.gpu.allocate(&[0f32; 4]), self.rng.next_below(100) as u32));
        // The pointer and the count.
        self.expected_kernargs
            .push((dispatch.kernarg_address, self.gpu.read(dispatch.kernarg_address, 12)));
        // Occasionally use a kernel object that belongs to no code object.
        let kernel_object =
            if self.rng.next_bool_one_in(16) { 0x1000 } else { dispatch.kernel_object };
        let launch = packet.launch().expect("`packet` is a dispatch");
        launch
            .with_kernel_object(kernel_object)
            .with_kernarg_address(dispatch.kernarg_address)
            .into()
    }

    /// Packets that the plugin delays on a destroyed queue must not block the other queues.
    fn destroy_busy_queue(&mut self) {
        let queue = self.create_queue(0);
        let launches = [(); 4].map(|()| self.assign_random_kernel(KernelDispatch::new(0).into()));
        queue.submit(launches);
        for _ in 0..self.rng.next_below(8) {
            self.gpu.step();
        }
    }

    fn submit_unknown_packet(&mut self) -> RuleCheckResult {
        let queue = self.create_queue(1);
        queue.submit([Packet::from_bytes([0x42; 64])]);
        self.wait_until(
            || queue.fault().is_some(),
            || "an unknown packet has not reached hardware".into(),
        )
    }

    fn drain_and_verify(&mut self) -> RuleCheckResult {
        for queue_index in 0..self.queues.len() {
            let done = self.gpu.signal(1);
            let last =
                Barrier { completion_signal: done, ..Barrier::after_earlier_packets() }.into();
            self.completion_signals.push((done, last));
            self.submit_with_retry(queue_index, &[last])?;
        }
        let unfinished =
            || self.completion_signals.iter().find(|(signal, _)| self.gpu.value(*signal) > 0);
        self.wait_until(
            || unfinished().is_none(),
            || {
                unfinished()
                    .map_or(String::new(), |(_, packet)| format!("`{packet}` has not completed"))
            },
        )?;
        self.gpu.run();

        if let Some((_, packet)) =
            self.completion_signals.iter().find(|(signal, _)| self.gpu.value(*signal) != 0)
        {
            return Err((11, format!("the signal of `{packet}` was completed more than once")));
        }
        if self
            .expected_kernargs
            .iter()
            .any(|(address, bytes)| self.gpu.read::<u8>(*address, bytes.len()) != *bytes)
        {
            return Err((
                10,
                "the application's kernel arguments were changed in place; graphs use them again"
                    .into(),
            ));
        }
        let has_fired_all = |entry: &WorkloadQueue| {
            entry.queue.fired_markers().iter().map(|fired| fired.tag).eq(0..entry.marker_count)
        };
        self.queues
            .iter()
            .all(has_fired_all)
            .ok_or((3, "a marker did not fire exactly once".into()))
    }

    /// Runs the GPU and advances the clock until `condition` is true or the timeout expires.
    fn wait_until(
        &self,
        mut condition: impl FnMut() -> bool,
        describe_timeout: impl FnOnce() -> String,
    ) -> RuleCheckResult {
        for attempt in 0..=10 * PLUGIN_TIMEOUT_SECONDS {
            if condition() {
                return Ok(());
            }
            for entry in &self.queues {
                entry.queue.resume();
            }
            self.gpu.advance(Duration::from_millis(if attempt == 0 { 0 } else { 100 }));
            if let Some((id, fault)) = self.queues.iter().find_map(|entry| entry.queue.fault()) {
                return Err((
                    2,
                    format!("hardware rejects packet {id}, which the plugin wrote: {fault}"),
                ));
            }
        }
        Err((
            2,
            format!(
                "{} after {PLUGIN_TIMEOUT_SECONDS} s; is a gate never opened, or a barrier never met?",
                describe_timeout()
            ),
        ))
    }
}
