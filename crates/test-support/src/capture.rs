//! A plugin that records its packets and events, and a builder of capture files.

use std::cell::RefCell;
use std::ops::Range;

use aqlhook::aql::{KernelDispatch, Packet, Signal};
use aqlhook::sim::Gpu;
use aqlhook::{Event, Host, Info, Needs, Plugin, Queue, Result, Rewriter};
use aqlhook_capture::format::{self, Completion, Submission};
use aqlhook_capture::{Outcome, Replay};

pub const DEMO: &[u8] = include_bytes!("../../../examples/demo.aqlcap");

#[derive(Debug, Default)]
pub struct Observations {
    /// A description of each packet, without addresses.
    pub packets: Vec<String>,
    pub raw: Vec<Packet>,
    pub events: Vec<String>,
    /// The queue's id, the index and the times of each dispatch, in the order of the callbacks.
    pub runs: Vec<(u64, u64, Range<u64>)>,
}

// The simulator runs everything on the test's thread.
thread_local!(pub static OBSERVATIONS: RefCell<Observations> = RefCell::default());

pub struct ObserverPlugin;

impl Plugin for ObserverPlugin {
    const INFO: Info = Info::new("observer", "For tests")
        .needs(Needs::KERNELS)
        .needs(Needs::COMPLETION)
        .needs(Needs::ORIGIN);

    fn new(_: &Host) -> Result<Self> {
        Ok(Self)
    }

    fn rewriter(&mut self, queue: &Queue) -> Rewriter<Self> {
        let (id, slots, agent) = (queue.id(), queue.slots(), queue.agent());
        let queue = format!("{id} {slots} {agent:?} {} {}", agent.product(), agent.compute_units());
        Rewriter::new(move |batch, out| {
            for input in batch {
                let (index, header, origin) = (input.index(), input.header(), input.origin());
                let mut text = format!("{queue} {index}/{} {header} {origin:?}", batch.len());
                if let Some(launch) = input.dispatch() {
                    let (kernel, grid) = (launch.kernel(), launch.grid_size());
                    let values =
                        kernel.read_arguments(launch.kernargs()).map(|value| value.to_string());
                    let (values, descriptor) = (Vec::from_iter(values), kernel.descriptor());
                    let target = kernel.code_object().map(|code| (code.target(), code.version()));
                    text += &format!(" {kernel} {values:?} {grid:?} {target:?} {descriptor:?}");
                    out.forward(launch).on_complete(move |_, done| {
                        let run = (id, index, done.start()..done.end());
                        OBSERVATIONS.with_borrow_mut(|observed| observed.runs.push(run));
                    });
                }
                OBSERVATIONS.with_borrow_mut(|observed| {
                    (observed.packets.push(text), observed.raw.push(*input))
                });
            }
        })
    }

    fn event(&mut self, event: Event<'_>) -> Result {
        let text = match event {
            Event::QueueCreated(queue) => format!("created {}", queue.id()),
            Event::QueueDestroyed(queue) => format!("destroyed {}", queue.id()),
            Event::QueueError { queue, status } => format!("error {} {status}", queue.id()),
            Event::CodeObjectLoaded(code) => format!("loaded {}", code.agent()),
            Event::CodeObjectUnloaded(code) => format!("unloaded {}", code.agent()),
            other => format!("{other:?}"),
        };
        OBSERVATIONS.with_borrow_mut(|observed| observed.events.push(text));
        Ok(())
    }
}

/// Replays under a [`ObserverPlugin`].
pub fn replay(file: &[u8]) -> (Observations, Outcome) {
    replay_after(file, |_| {})
}

/// Loads the [`ObserverPlugin`] after the plugins that `load` starts.
pub fn replay_after(file: &[u8], load: impl FnOnce(&Gpu)) -> (Observations, Outcome) {
    let replay = Replay::prepare(file).unwrap();
    load(replay.gpu());
    let observer = replay.gpu().load::<ObserverPlugin>("").unwrap();
    OBSERVATIONS.take();
    let outcome = replay.play(file).unwrap().finish();
    assert_eq!(observer.failure(), None);
    (OBSERVATIONS.take(), outcome)
}

pub fn create_dispatch(completion_signal: Signal) -> KernelDispatch {
    KernelDispatch { completion_signal, ..KernelDispatch::new(0x1000) }
}

/// A capture whose queues' ids are their numbers.
pub struct CaptureBuilder {
    pub bytes: Vec<u8>,
    /// The time of the next packets.
    pub time: u64,
}

impl CaptureBuilder {
    pub fn new(queues: u32, slots: u32) -> Self {
        let mut bytes = Vec::new();
        format::write_header(&mut bytes);
        let agent = format::Agent {
            index: 0,
            node: 1,
            name: "gfx950".into(),
            product: String::new(),
            compute_units: 256,
            wavefront_size: 64,
            max_workgroup_size: 1024,
            max_group_segment_size: 160 << 10,
        };
        agent.write(&mut bytes);
        for number in 0..queues {
            format::Queue { number, id: number.into(), agent: 0, slots }.write(&mut bytes);
        }
        Self { bytes, time: 0 }
    }

    /// A packet whose completion is to follow.
    pub fn submit_timed(&mut self, queue: u32, packet: impl Into<Packet>) {
        self.submit(queue, Submission::IS_TIMED, packet.into());
    }

    pub fn submit_untimed(&mut self, queue: u32, packet: impl Into<Packet>) {
        self.submit(queue, 0, packet.into());
    }

    fn submit(&mut self, queue: u32, flags: u32, packet: Packet) {
        let (flags, time) = (flags | Submission::STARTS_BATCH, self.time);
        Submission { queue, flags, thread: 7, argument_size: 0, index: 0, time, kernel: 0, packet }
            .write(&[], &mut self.bytes);
    }

    pub fn complete(&mut self, queue: u32, packet: u64, Range { start, end }: Range<u64>) {
        Completion { queue, reserved: 0, packet, start, end }.write(&mut self.bytes);
    }
}
