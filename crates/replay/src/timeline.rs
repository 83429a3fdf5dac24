//! Computes the start and end time of each packet of a replayed queue.

use std::collections::VecDeque;
use std::ops::Range;

use aqlhook::aql::{Launch, Packet};

use crate::queue::ReplayContext;

/// The duration of a dispatch that has no recorded times, or that a plugin has added.
const DEFAULT_DISPATCH_NANOS: u64 = 1000;

/// The packets that have left the chain and have not run.
#[derive(Default)]
pub(crate) struct EmittedPackets {
    /// For each emitted packet, the number of the recorded packet that it derives from.
    pub packet_numbers: VecDeque<u64>,
    /// The hardware ids of the emitted non-dispatch packets. They distinguish those packets from
    /// the barriers that the framework adds (rule 1).
    pub non_dispatch_ids: VecDeque<u64>,
}

#[derive(Default)]
pub(crate) struct Timeline {
    /// Consecutive packets, starting at number `first_number`.
    pub in_flight: VecDeque<InFlightPacket>,
    pub first_number: u64,
    /// Packets numbered below this value run without waiting for their completion records.
    pub skip_completions_below: u64,
    /// The number of the last packet that has run.
    pub last_run_number: u64,
    /// The end time of the last barrier.
    barrier_end_time: u64,
    /// The latest end time of all packets so far.
    end_time: u64,
}

pub(crate) struct InFlightPacket {
    pub launch_time: u64,
    pub is_timed: bool,
    pub recorded_times: Option<Range<u64>>,
    /// A dispatch's kernel object and grid size. A rewritten dispatch keeps at least one of them.
    pub kernel_and_grid: Option<(u64, [u64; 3])>,
}

impl Timeline {
    #[inline]
    pub fn packet_count(&self) -> u64 {
        self.first_number + self.in_flight.len() as u64
    }

    #[inline]
    pub fn get_in_flight_mut(&mut self, number: u64) -> Option<&mut InFlightPacket> {
        self.in_flight.get_mut(number.checked_sub(self.first_number)? as usize)
    }

    /// Returns the times of `packet`: the recorded ones, delayed if a dependency ends later.
    /// Returns `None` if the packet must wait for its completion record.
    #[inline]
    pub fn schedule_packet(
        &mut self,
        context: &mut ReplayContext,
        emitted: &mut EmittedPackets,
        id: u64,
        packet: &Packet,
    ) -> Option<Range<u64>> {
        let launch = packet.launch();
        let is_emitted = launch.is_some() || emitted.non_dispatch_ids.front() == Some(&id);
        let number = emitted.packet_numbers.front().copied().filter(|_| is_emitted);
        let (skip_completions_below, queue_end_time) = (self.skip_completions_below, self.end_time);
        let earliest_start =
            if packet.header().barrier() { queue_end_time } else { self.barrier_end_time };
        // The framework's barriers wait for a plugin callback, which may depend on any packet.
        let get_signal_time =
            |signal| if is_emitted { context.gpu.times(signal).end } else { context.end_time };
        let ready_time = packet.dependencies().map(get_signal_time).fold(earliest_start, u64::max);
        let in_flight = number.and_then(|number| self.get_in_flight_mut(number));
        let launch_time = in_flight.as_ref().map_or(0, |in_flight| in_flight.launch_time);
        let (start, duration) = match in_flight.filter(|in_flight| in_flight.matches_launch(launch))
        {
            Some(InFlightPacket { recorded_times: Some(times), .. }) => {
                (ready_time.max(times.start), times.end.saturating_sub(times.start))
            }
            _ if launch.is_none() => (ready_time.max(launch_time), 0),
            Some(in_flight) if in_flight.is_timed && number >= Some(skip_completions_below) => {
                return None;
            }
            in_flight => {
                context.unfinished_count +=
                    u64::from(in_flight.is_some_and(|in_flight| in_flight.is_timed));
                (ready_time.max(queue_end_time).max(launch_time), DEFAULT_DISPATCH_NANOS)
            }
        };
        let times = start..start.saturating_add(duration);
        (self.end_time, context.end_time) =
            (queue_end_time.max(times.end), context.end_time.max(times.end));
        if launch.is_none() {
            self.barrier_end_time = times.end;
        }
        if let Some(number) = number {
            emitted.packet_numbers.pop_front();
            emitted.non_dispatch_ids.pop_front_if(|first| *first == id);
            self.last_run_number = number;
        }
        Some(times)
    }
}

impl InFlightPacket {
    #[inline]
    fn matches_launch(&self, launch: Option<Launch>) -> bool {
        match (self.kernel_and_grid, launch) {
            (Some((object, grid)), Some(launch)) => {
                launch.kernel_object() == object || launch.grid_size() == grid
            }
            (kernel_and_grid, launch) => kernel_and_grid.is_none() && launch.is_none(),
        }
    }
}
