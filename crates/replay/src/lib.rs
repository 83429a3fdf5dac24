//! Replays a capture on the simulator.
//!
//! Packets are submitted in file order, and each stays in the hardware ring until its completion
//! record has been read. Plugins therefore see the backlog that the program had, and memory use is
//! proportional to that backlog. Every packet address that the GPU would dereference is replaced.
#![forbid(unsafe_code)]

mod code_objects;
mod kernarg_arena;
mod player;
mod queue;
mod signals;
mod timeline;

use std::io::Read;
use std::time::Duration;

use aqlhook::sim::{AgentOptions, Gpu};
use aqlhook_capture_format::format::Event;
use aqlhook_capture_format::{Error, Reader, Record};
use rustc_hash::FxHashMap;

use crate::code_objects::ReplayCodeObjects;
use crate::player::Player;

/// The limit on the slots of all open queues together, which is 256 queues of HIP's size.
const MAX_TOTAL_SLOTS: u64 = 1 << 22;

/// A validated capture, and a simulator with the GPUs that the capture declares.
///
/// ```no_run
/// # fn main() -> aqlhook::Result {
/// use std::fs::File;
///
/// let replay = aqlhook_replay::Replay::prepare(File::open("aqlhook.aqlcap")?)?;
/// let plugin = replay.gpu().load_library("./libmine.so")?;
/// replay.play(File::open("aqlhook.aqlcap")?)?.finish();
/// assert_eq!(plugin.failure(), None);
/// # Ok(()) }
/// ```
pub struct Replay {
    gpu: Gpu,
    code_objects: ReplayCodeObjects,
    /// The size at the first pass. A capture that is still being written may grow before the
    /// second.
    capture_bytes: u64,
    is_cut_off: bool,
}

/// The result of a replay.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// The number of packets in the capture.
    pub packets: u64,
    /// The number of those packets that are dispatches.
    pub dispatches: u64,
    /// The number of dispatches without a completion record, which ran for a default duration.
    pub unfinished: u64,
    /// One message for each queue that stopped before its last packet.
    pub stopped: Vec<String>,
}

impl Replay {
    /// Validates the whole capture and collects its kernels, whose records follow the load record
    /// of their code object.
    pub fn prepare(input: impl Read) -> Result<Self, Error> {
        let mut reader = Reader::new(input)?;
        let (mut agents, mut code_objects, mut start_time) =
            (Vec::new(), ReplayCodeObjects::default(), 0);
        let (mut slot_counts, mut total_slots) = (FxHashMap::default(), 0);
        while let Some(record) = reader.read()? {
            let Record::Event(event) = record else { continue };
            match *event {
                Event::Start(event) => start_time = event.time,
                Event::Agent(agent) => agents.push(AgentOptions {
                    node: agent.node,
                    name: agent.name,
                    product: agent.product,
                    compute_units: agent.compute_units,
                    wavefront_size: agent.wavefront_size,
                    max_workgroup_size: agent.max_workgroup_size,
                    max_group_segment_size: agent.max_group_segment_size,
                }),
                Event::Kernel(kernel) => code_objects.add_kernel(kernel),
                Event::Queue(queue) => {
                    total_slots += u64::from(queue.slots);
                    slot_counts.insert(queue.number, u64::from(queue.slots));
                    if total_slots > MAX_TOTAL_SLOTS {
                        let cause =
                            format!("its queues have more than {MAX_TOTAL_SLOTS} slots at once");
                        return Err(Error::TooLarge(cause));
                    }
                }
                Event::QueueDestroyed(event) => {
                    total_slots -= slot_counts.remove(&event.queue).unwrap_or(0)
                }
                _ => {}
            }
        }
        let gpu = Gpu::with_agents(&agents);
        gpu.advance(Duration::from_nanos(start_time));
        Ok(Self {
            gpu,
            code_objects,
            capture_bytes: reader.offset(),
            is_cut_off: reader.is_cut_off(),
        })
    }

    /// Returns the simulator, into which the caller loads plugins before [`Self::play`].
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// See [`Reader::is_cut_off`].
    pub fn is_cut_off(&self) -> bool {
        self.is_cut_off
    }

    /// Replays `input`, which must be the capture given to [`Self::prepare`], from its start.
    pub fn play(self, input: impl Read) -> Result<Played, Error> {
        let mut reader = Reader::new(input.take(self.capture_bytes))?;
        let mut player = Player::new(self.gpu, self.code_objects);
        while let Some(record) = reader.read()? {
            player.play_record(record);
        }
        Ok(Played(player))
    }
}

/// A replay that has read its last record.
#[must_use = "the last packets have not run"]
pub struct Played(Player);

impl Played {
    /// Runs the remaining packets, and finishes the plugins.
    pub fn finish(self) -> Outcome {
        self.0.finish()
    }
}
